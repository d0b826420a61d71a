"""Runs the server in the xllamacpp wheel. Its arguments are the wheel's library, then any option
such as `--list-devices` that llama.cpp answers at once. With none it waits for commands."""

import contextlib
import os
import sys
import time
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from serve_apps.engines.inside import pages
from serve_apps.engines.inside.obeying import Obedient, obey
from serve_apps.engines.llama_server.native import Library

_WORK_METRICS = ("n_decode_total", "requests_processing", "requests_deferred")
_NEED_A_TRUE_LOAD = ("--gpu-layers", "--mmproj", "--model-draft", "--spec-", "--control-vector")
"""Options that bring buffers which `clear_cache` does not reach."""


class Embedded(Obedient):
    def __init__(self, path: str) -> None:
        # Loading the library by itself spares the imports of the package around it.
        loader = ExtensionFileLoader("xllamacpp.xllamacpp", path)
        self.wheel = loader.create_module(ModuleSpec(loader.name, loader, origin=path))
        loader.exec_module(self.wheel)
        self.library = Library(path)

    def parse(self, arguments: list[str]) -> object:
        params = self.wheel.CommonParams()
        if not self.library.parse_into(params, arguments):
            raise SystemExit(2)
        return params

    def load(self, settings: object) -> None:
        assert isinstance(settings, list)
        params = self.parse(settings)
        # A load zeroes the KV cache three times and tries two tokens, only to discard them.
        plain = not any(word.startswith(_NEED_A_TRUE_LOAD) for word in settings)
        with self.library.idling() if plain else contextlib.nullcontext():
            self._server = self.wheel.Server(params)
        self._context = self.library.context_of(self._server)
        self.library.log_errors_only()
        self.library.flush_log()
        self.library.clear_cache(self._context)
        self.gate = self.library.gate()

    def use_threads(self, batch: int, single: int) -> None:
        self.library.set_threads(self._context, batch, single)

    def settle(self) -> None:
        # llama.cpp gives no signal when it has noticed that a client has left.
        while any((before := self._work())[1:]):
            time.sleep(0.002)
        if scratch := self.library.scratch(self._context):
            pages.zero(*scratch)
            if self._work() != before:
                raise SystemExit("a request began while parking, and lost its scratch")

    def _work(self) -> list[float]:
        """Steps computed so far, requests running, and requests waiting."""
        lines = self._server.handle_metrics().splitlines()
        values = dict(line.split()[:2] for line in lines if line.startswith("llamacpp:"))
        return [float(values[f"llamacpp:{name}"]) for name in _WORK_METRICS]


def main() -> None:
    engine = Embedded(sys.argv[1])
    status = 0
    try:
        if sys.argv[2:]:
            engine.parse(sys.argv[2:])
        else:
            obey(engine)
    except (Exception, SystemExit) as error:
        engine.library.flush_log()
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        status = 1
    # The server's destructor would wait for its threads.
    os._exit(status)
