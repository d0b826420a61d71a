"""The server from the xllamacpp wheel, which takes commands through Roost's launcher."""

from serve_apps.engines.commands import Commands
from serve_apps.engines.interface import Pausable
from serve_apps.engines.llama_server.server import LlamaServer


class EmbeddedServer(LlamaServer):
    fixed_threads = False

    def load(self, settings: object, threads: int) -> None:
        self._commands = Commands(self, settings, threads)

    def saw(self, line: str) -> None:
        self._check_placement(line)

    def use_threads(self, batch: int, single: int) -> None:
        self._commands.use_threads(batch, single)

    @property
    def timeshared(self) -> Pausable | None:
        on_cpu = not self.order.placement.launch.gpu_layers
        return self if on_cpu and self._commands.pausable else None

    def pause(self) -> None:
        self._commands.send("pause")

    def resume(self) -> None:
        self._commands.send("resume")

    async def unmap(self) -> None:
        await self._commands.run("unmap")

    async def park(self) -> None:
        await self._commands.run("park")

    async def wake(self) -> None:
        await self._commands.run("wake")
