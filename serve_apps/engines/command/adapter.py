"""Runs a user-supplied server, which Roost knows only by its port, health route and processes."""

import asyncio
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from fit.engines.command import Command
from fit.snapshot import Capabilities
from placement.config.catalogue import EngineSettings
from placement.config.catalogue.commands import filled
from placement.errors import InputError
from placement.models.store.disk import short_key
from placement.protocol.failures import Cause
from serve_apps.addresses import LOOPBACK, free_port, is_loopback
from serve_apps.apis import APIS
from serve_apps.engines.adapter import Adapter, HostContext
from serve_apps.engines.interface import EngineFailed, EngineOrder, Progress
from serve_apps.engines.process.environment import check_environment, engine_environment
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guarded import IDLE_CORE_SHARE, GuardedProcess
from serve_apps.engines.request_checks import check_media, refuse_other_task

_POLL_S = 0.05


class CommandAdapter(Adapter):
    _commands: Mapping[str, EngineSettings]

    @classmethod
    def configured(cls, name: str, engines: Mapping[str, EngineSettings]) -> Self:
        """One adapter serves every entry under `engines` that has a `command`."""
        adapter = cls(EngineSettings())
        adapter._commands = {key: each for key, each in engines.items() if each.command}
        return adapter

    def capabilities(self) -> Capabilities | None:
        """The build is a digest of the commands, so editing one discards old measurements."""
        if not self._commands:
            return None
        return replace(Command.capabilities, build=short_key(repr(self._commands))[:8])

    async def start(self, order: EngineOrder, host: HostContext) -> GuardedProcess:
        settings, launch = self._commands[order.spec.engine], order.placement.launch
        if problem := problem_with(order.spec.engine, settings):
            raise EngineFailed.because(Cause.MISSING_ENGINE, problem)
        port = free_port(LOOPBACK)
        values = {
            "model": order.files.path,
            "name": order.placement.model,
            "port": port,
            "context": launch.context,
            "slots": launch.slots,
        }
        env = engine_environment(order.part.gpus) | settings.env
        group = await host.spawn(filled(settings.command or (), values), env)
        log = host.log_path(order)
        return CommandServer(order, group, host.new_socket(), log, port, settings.health)


def problem_with(name: str, settings: EngineSettings) -> str | None:
    """Why the command cannot be started on this machine."""
    try:
        check_environment(settings.env)
    except InputError as error:
        return f"engines.{name}.{error}"
    program, *_ = settings.command or ("",)
    if shutil.which(program, path=settings.env.get("PATH")) is None:
        return f"{program} is missing or not executable. Correct `engines.{name}.command`."
    return None


class CommandServer(GuardedProcess):
    order: EngineOrder
    shared_pool = False

    def __init__(
        self,
        order: EngineOrder,
        group: ProcessGroup,
        socket: Path,
        log: Path,
        port: int,
        health: str,
    ) -> None:
        super().__init__(order, group, socket, log)
        self.port = port
        self._cpu = (time.monotonic(), 0.0)
        self._busy_polls = 0
        self.run_while_alive(self._wait_until_ready(health))

    async def progress(self) -> Progress:
        """Count the polls in which the server used the CPU. Driving a GPU uses a core too."""
        now = time.monotonic()
        cpu_s = sum(self.of_each_process(lambda process: sum(process.cpu_times()[:4])))
        (since, before_s), self._cpu = self._cpu, (now, cpu_s)
        self._busy_polls += cpu_s - before_s > IDLE_CORE_SHARE * max(1.0, now - since)
        return Progress(counter=self._busy_polls)

    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """Replace an alias with the model's name, which is the only one the server knows."""
        if self.order.spec.task != "auto":
            refuse_other_task(self.order, route)
        check_media(request)
        name = self.order.placement.model
        unchanged = APIS[route].form or request.get("model") == name
        return None if unchanged else request | {"model": name}

    async def _wait_until_ready(self, health: str) -> None:
        addresses = await self.wait_until_listening(self.port)
        if exposed := next((each for each in addresses if not is_loopback(each)), None):
            meaning = f"listens on {exposed}, where it would answer anyone without a key"
            advice = f"Have `engines.{self.order.spec.engine}.command` listen on {LOOPBACK}."
            self.fail(Cause.BAD_ARGUMENT, meaning, advice)
            return
        while not await self._is_healthy(health):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self.group.read_output()
        self.mark_loaded()

    async def _is_healthy(self, health: str) -> bool:
        """Servers answer 503 while they load. One without the route is ready once it listens."""
        import aiohttp  # Slow to import, and commands that only discover engines never ask.

        try:
            async with (
                aiohttp.ClientSession() as session,
                session.get(
                    f"http://{LOOPBACK}:{self.port}{health}", allow_redirects=False
                ) as reply,
            ):
                return reply.status < 500
        except (aiohttp.ClientError, OSError):
            return False
