"""Whether a runner can load models, and whether it is past mending."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from serve_apps.calls import ApiError
from serve_apps.ray.controller_client import ControllerClient
from serve_apps.runner.node_runner import NodeRunner
from serve_apps.sockets import restore_folder
from serve_apps.tasks import Tasks

CHECK_S = 1.0
SILENCE_S = 8.0
"""The controller takes a report each second, so this is many missed."""


class RunnerHealth:
    def __init__(
        self, link: ControllerClient, agent: NodeRunner, tasks: Tasks, sockets: Path
    ) -> None:
        self._link = link
        self._agent = agent
        self._tasks = tasks
        self._sockets = sockets
        self._raylet = os.getppid()

    def fault(self) -> str | None:
        """What only a new runner mends."""
        if os.getppid() != self._raylet:
            return "Ray has stopped on this node"
        return self._tasks.fault or self._agent.fault or restore_folder(self._sockets)

    def trouble(self) -> ApiError | None:
        """Why no model could be loaded now."""
        if fault := self.fault():
            return ApiError("node_lost", f"The runner has to start again: {fault}.")
        if (silent_s := self._link.silent_s()) > SILENCE_S:
            message = f"The placement controller has not answered for {silent_s:.0f} s."
            return ApiError("controller_unavailable", message)
        sample = self._agent.node.memory.sample
        if all(pool.free_bytes is None for pool in sample.gpus or (sample.ram,)):
            return ApiError("does_not_fit", "Free memory cannot be read; see `roost doctor`.")
        return None

    async def watch(self, give_up: Callable[[str], None]) -> None:
        while not (fault := self.fault()):  # noqa: ASYNC110
            await asyncio.sleep(CHECK_S)
        give_up(fault)
