"""Reserving a node's GPUs from Ray, so that Roost and other Ray work never share one.

Each GPU is held by a small actor that ends with the runner. If the runner asked for them itself,
it could not start while a job held one, nor take that one up afterwards.
"""

import asyncio
import os
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError

from serve_apps.ray.node_registry import RayNode

GRANT_TIMEOUT_S = 30.0
CHECK_S = 2.0
FREE_CHECKS = 10
"""In a row, before a GPU is taken. A job that runs task after task frees its GPU in between."""


class GpuHolder:
    def gpu(self) -> str:
        """As `CUDA_VISIBLE_DEVICES` names it."""
        return str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])


class ReservedGpus:
    """Sets this process's `CUDA_VISIBLE_DEVICES` to the GPUs that it has been granted."""

    def __init__(self, member: RayNode, limit: int | None) -> None:
        self._member = member
        self._total = int(member.resources.get("GPU", 0))
        self._limited = limit is not None
        self._wanted = self._total if limit is None else min(limit, self._total)
        self._holders: dict[str, Any] = {}

    @property
    def any(self) -> bool:
        return bool(self._holders)

    def held_back(self) -> str | None:
        reasons = {
            "by the label roost/gpus": self._total - self._wanted,
            "by other Ray work": self._wanted - len(self._holders),
        }
        held = ", ".join(f"{count} {why}" for why, count in reasons.items() if count)
        used = f"Roost uses {len(self._holders)} of {self._total} GPUs"
        return f"{used}; held back: {held}" if held else None

    async def take_free(self) -> None:
        # Where Ray counts no GPU, as when its driver is broken, the prober says what is there.
        if not self._total and not self._limited:
            return
        await asyncio.gather(*(self._take_one() for _ in range(await self._free())))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(self._holders))

    async def take_the_rest(self) -> None:
        """Returns once other work has let go of all that Roost may use."""
        checks = 0
        while len(self._holders) < self._wanted:
            await asyncio.sleep(CHECK_S)
            checks = checks + 1 if await self._free() else 0
            if checks >= FREE_CHECKS:
                checks = 0
                await self.take_free()

    async def _free(self) -> int:
        available = await asyncio.to_thread(available_resources_per_node)
        free = int(available.get(self._member.id, {}).get("GPU", 0))
        return min(free, self._wanted - len(self._holders))

    async def _take_one(self) -> None:
        holder: Any = (
            ray.remote(GpuHolder)
            .options(
                num_cpus=0,
                num_gpus=1,
                max_restarts=-1,
                label_selector={"ray.io/node-id": self._member.id},
            )
            .remote()
        )
        try:
            async with asyncio.timeout(GRANT_TIMEOUT_S):
                self._holders[await holder.gpu.remote()] = holder
        except (TimeoutError, RayError):  # Another job came first, or the GPU is partly taken.
            await asyncio.to_thread(ray.kill, holder)
