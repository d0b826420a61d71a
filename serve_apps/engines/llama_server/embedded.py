"""The server from the xllamacpp wheel, which takes commands through Roost's launcher."""

from serve_apps.engines.commands import Commands
from serve_apps.engines.llama_server.server import LlamaServer


class EmbeddedServer(LlamaServer):
    fixed_threads = False

    def load(self, settings: object, threads: int) -> None:
        self._commands = Commands(self, settings, threads)

    def saw(self, line: str) -> None:
        self._check_placement(line)

    def use_threads(self, batch: int, single: int) -> None:
        self._commands.use_threads(batch, single)

    async def park(self) -> None:
        await self._commands.run("park")

    async def wake(self) -> None:
        await self._commands.run("wake")
