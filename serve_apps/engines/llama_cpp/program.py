"""Which llama-server this machine runs, and what that program says about itself."""

import importlib.metadata
import importlib.util
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from placement.config.catalogue import EngineSettings
from serve_apps.engines.adapter import launcher_command
from serve_apps.engines.builds import remembered_output
from serve_apps.engines.llama_cpp.installed import built_server
from serve_apps.engines.llama_cpp.rpc import RPC_PROGRAM
from serve_apps.engines.process.environment import engine_environment


@dataclass(frozen=True)
class Program:
    """Whatever asks the program a question blocks, the first time for each version of its file."""

    path: Path
    """A binary, or the wheel's library."""
    launcher: tuple[str, ...] = ()
    """What runs the wheel's library as a program."""

    @property
    def command(self) -> list[str]:
        return [*self.launcher, str(self.path)]

    @property
    def build(self) -> str:
        if self.launcher:
            return f"xllamacpp {importlib.metadata.version('xllamacpp')}"
        if (output := self._output("--version")) is None:
            return "a llama-server that does not run"
        version = re.search(r"^version: (.+)", output, re.MULTILINE)
        return f"llama-server {version[1] if version else '(version unknown)'}"

    @property
    def has_cuda(self) -> bool:
        """With no GPU in sight, a CUDA build logs that it found none, and any other is silent.

        llama.cpp logs from a thread, and may exit before that has written. So the first option
        here starts the backends, and the second waits until the log has been written.
        """
        output = self._output("--override-tensor", "x=CPU", "--log-disable", "--list-devices")
        return bool(re.search(r"ggml_cuda_init.* CUDA|CUDA0", output or ""))

    @property
    def rpc_server(self) -> Path | None:
        beside = (path.with_name(RPC_PROGRAM) for path in (self.path, self.path.resolve()))
        return next((path for path in beside if path.is_file()), None)

    def knows(self, word: str) -> bool:
        """Whether its help lists this option or value."""
        return word in self._help_words

    @cached_property
    def _help_words(self) -> frozenset[str]:
        return frozenset(re.findall(r"[\w-]+", self._output("--help") or ""))

    def _output(self, *options: str) -> str | None:
        return remembered_output(self.path, [*self.command, *options], engine_environment())


def find_program(settings: EngineSettings) -> Program | None:
    """The binary that the user names, else the one built for this machine, else the wheel."""
    binary = settings.binary or built_server()
    return Program(binary.absolute()) if binary else wheel_program()


def wheel_program() -> Program | None:
    package = importlib.util.find_spec("xllamacpp")
    if package is None or package.origin is None:
        return None
    library = next(Path(package.origin).parent.glob("xllamacpp*.so"), None)
    launcher = tuple(launcher_command(f"{__package__}.launcher"))
    return Program(library, launcher) if library else None
