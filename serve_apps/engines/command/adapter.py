"""Starts the command that a model names as its engine."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from fit.engines.command import Command
from fit.snapshot import Capabilities
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.config.catalogue.commands import filled
from placement.errors import InputError
from placement.models.store.disk import short_key
from placement.protocol.failures import Cause, Failure
from serve_apps.addresses import LOOPBACK, free_port
from serve_apps.engines.adapter import Adapter, HostContext
from serve_apps.engines.command.server import CommandServer
from serve_apps.engines.interface import EngineFailed, EngineOrder
from serve_apps.engines.process.environment import check_environment, engine_environment


class CommandAdapter(Adapter):
    _commands: Mapping[str, EngineSettings]

    @classmethod
    def configured(cls, name: str, engines: Mapping[str, EngineSettings]) -> Self:
        """Its settings are all the entries that have a command, each under a name of its own."""
        adapter = cls(EngineSettings())
        adapter._commands = {key: each for key, each in engines.items() if each.command}
        return adapter

    def abilities(self) -> Capabilities | None:
        """Measurements are kept under the build, so they lapse when a command is edited."""
        if not self._commands:
            return None
        return replace(Command.capabilities, build=short_key(repr(self._commands))[:8])

    def check(self, spec: ModelSpec) -> None:
        """The catalogue has refused the keys that a command does not take."""

    async def start(self, order: EngineOrder, site: HostContext) -> CommandServer:
        settings, launch = self._commands[order.spec.engine], order.placement.launch
        if problem := problem_with(order.spec.engine, settings):
            raise EngineFailed(Failure(cause=Cause.MISSING_ENGINE, message=problem))
        port = free_port(LOOPBACK)
        values = {
            "model": order.files.path,
            "name": order.placement.model,
            "port": port,
            "context": launch.context,
            "slots": launch.slots,
        }
        env = engine_environment(order.part.gpus) | settings.env
        group = await site.spawn(filled(settings.command or (), values), env)
        log = site.log_path(order)
        return CommandServer(order, group, site.new_socket(), log, port, settings.health)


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
