"""A runner's own Ray node: the GPUs that it reserves, and how it is described to the scheduler."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

import serve_apps
from placement.controller.messages import ToController
from placement.controller.ray_store import controller_process
from placement.scheduler.events import NodeDescribed
from serve_apps.ray.internals import free_gpus, kill_replicas
from serve_apps.ray.node_registry import HEAD, RayNode
from serve_apps.settings import NodeSettings

DESCRIBE_S = 1.0
GRANT_TIMEOUT_S = 30.0
GPU_CHECK_S = 2.0
FREE_CHECKS = 10
"""A GPU is taken once it is free this many times in a row, as a job frees it between tasks."""


class GpuReservation:
    def gpu(self) -> str:
        """The reserved GPU, as `CUDA_VISIBLE_DEVICES` names it."""
        return str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])


class ReservedGpus:
    """Reserves GPUs from Ray, so that Roost never shares one with other Ray work.

    Each is held by a small actor that ends with the runner. If the runner asked for them itself, it
    could not start while a job held one, nor take that one later. This process's
    `CUDA_VISIBLE_DEVICES` is set to the GPUs that are held.
    """

    def __init__(self, node: RayNode, limit: int | None) -> None:
        self._node = node
        self._total = int(node.resources.get("GPU", 0))
        self._limited = limit is not None
        self._wanted = self._total if limit is None else min(limit, self._total)
        self._reservations: dict[str, Any] = {}

    @property
    def any(self) -> bool:
        return bool(self._reservations)

    def held_back(self) -> str | None:
        reasons = {
            "by the label roost/gpus": self._total - self._wanted,
            "by other Ray work": self._wanted - len(self._reservations),
        }
        held = ", ".join(f"{count} {why}" for why, count in reasons.items() if count)
        used = f"Roost uses {len(self._reservations)} of {self._total} GPUs"
        return f"{used}; held back: {held}" if held else None

    async def take_free(self) -> None:
        # Ray counts no GPU if the driver is broken. Hide none, so that the probe reports that.
        if not self._total and not self._limited:
            return
        await asyncio.gather(*(self._take_one() for _ in range(await self._free())))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(self._reservations))

    async def take_the_rest(self) -> None:
        """Takes GPUs as other work releases them, until Roost has all that it may use."""
        checks = 0
        while len(self._reservations) < self._wanted:
            await asyncio.sleep(GPU_CHECK_S)
            checks = checks + 1 if await self._free() else 0
            if checks >= FREE_CHECKS:
                checks = 0
                await self.take_free()

    async def _free(self) -> int:
        free = await asyncio.to_thread(free_gpus, self._node.id)
        return min(free, self._wanted - len(self._reservations))

    async def _take_one(self) -> None:
        reservation: Any = (
            ray.remote(GpuReservation)
            .options(
                num_cpus=0,
                num_gpus=1,
                max_restarts=-1,
                label_selector={"ray.io/node-id": self._node.id},
            )
            .remote()
        )
        try:
            async with asyncio.timeout(GRANT_TIMEOUT_S):
                self._reservations[await reservation.gpu.remote()] = reservation
        except (TimeoutError, RayError):  # Another job came first, or the GPU is partly taken.
            await asyncio.to_thread(ray.kill, reservation)


class LocalNode:
    def __init__(
        self,
        name: str,
        node: RayNode,
        settings: NodeSettings,
        send: Callable[[ToController], None],
    ) -> None:
        self.gpus = ReservedGpus(node, settings.gpu_limit)
        self._name = name
        self._node = node
        self._application = settings.owner
        self._send = send
        self._installed_at = _installed_at()
        self._told: NodeDescribed | None = None

    def introduce(self) -> None:
        self._told = self._description()
        self._send(self._told)

    async def keep_described(self) -> None:
        while True:
            await asyncio.sleep(DESCRIBE_S)
            if self._description() != self._told:
                self.introduce()

    def restart_head_processes(self) -> None:
        """On the head, kills the controller, reconciler and ingress, so they load the new code."""
        if HEAD not in self._node.resources:
            return
        if process := controller_process():
            process.kill()
        kill_replicas(str(self._application))

    def _description(self) -> NodeDescribed:
        return NodeDescribed(
            node=self._name,
            address=self._node.ip,
            labels=self._node.labels,
            has_gpus=self.gpus.any,
            gpus_held_back=self.gpus.held_back(),
            outdated=_installed_at() != self._installed_at,
        )


def _installed_at() -> float | None:
    """When Roost was last installed. An install rewrites every file, so any one tells."""
    try:
        return Path(serve_apps.__file__).stat().st_mtime
    except OSError:
        return None
