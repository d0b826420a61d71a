"""Leaving the terminal, for `roost serve --detach`."""

import os
import sys
from collections.abc import Callable

from placement.errors import RoostError
from placement.storage.home import roost_home
from roost.serving.listener import Listener, addresses


def detach(listener: Listener, serve: Callable[[Callable[[], object]], None]) -> None:
    """Run `serve` in a child, and return once it has called its argument."""
    path = roost_home() / "logs" / f"serve-{listener.port}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    heard, told = os.pipe()
    with path.open("wb") as log:
        if (pid := os.fork()) == 0:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    if pid == 0:
        serve(lambda: os.write(told, b"."))
        return
    os.close(told)
    if not os.read(heard, 1):
        raise RoostError(f"it did not start:\n{path.read_text(errors='replace')[-2000:]}")
    print(addresses(listener.url, f" (pid {pid}). Its log is {path}"))
