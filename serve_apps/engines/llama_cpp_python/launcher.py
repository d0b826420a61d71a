"""The engine's process: HTTP on one thread, the model on another, commands on the main one."""

import asyncio
import os
import sys
import threading

from serve_apps.engines.inside.obeying import Obedient, obey
from serve_apps.engines.llama_cpp_python.server import Server
from serve_apps.engines.llama_cpp_python.settings import Settings


class Engine(Obedient):
    def load(self, settings: object) -> None:
        assert isinstance(settings, dict)
        self._server = Server(Settings(**settings))
        loop = asyncio.new_event_loop()
        loop.run_until_complete(self._server.listen())
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def use_threads(self, batch: int, single: int) -> None:
        self._server.model.use_threads(batch, single)

    def settle(self) -> None:
        self._server.finish_work()


def main() -> None:
    try:
        obey(Engine())
    except (Exception, SystemExit) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(1)  # A clean exit would wait for the model's thread.
