"""Leaving the terminal, for `roost serve --detach`."""

import os
import sys
import time

from placement.errors import RoostError
from placement.home import roost_home
from roost.listener import Listener


def detach(listener: Listener) -> bool:
    """Fork. True in the child, which is to serve; False in the parent, once the child does."""
    path = roost_home() / "logs" / f"serve-{listener.port}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    with path.open("wb") as log:
        if (pid := os.fork()) == 0:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            return True
    client = listener.client()
    while not client.healthy():
        if os.waitpid(pid, os.WNOHANG)[0]:
            raise RoostError(f"it did not start:\n{path.read_text(errors='replace')[-2000:]}")
        time.sleep(0.05)
    print(f"Roost is serving at {listener.url}/v1 (pid {pid}). Its log is {path}")
    return False
