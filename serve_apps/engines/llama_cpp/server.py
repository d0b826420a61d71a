"""A running llama.cpp server."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from fit.estimate import estimate
from placement.probes.family import resident_bytes
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineOrder, Progress, Scales
from serve_apps.engines.llama_cpp.dialect import Dialect
from serve_apps.engines.llama_cpp.full_batch import full_batch_requests
from serve_apps.engines.llama_cpp.lora import TAKES_THE_DEFAULT, Loras, as_field
from serve_apps.engines.llama_cpp.rpc import LOST_PART
from serve_apps.engines.lora import variant_of
from serve_apps.engines.process.diagnosis import DRIVER_ADVICE, SIGNS, LogPattern
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guarded import GuardedProcess
from serve_apps.engines.process.page_cache import read_ahead

_COUNTERS = {
    "/v1/chat/completions": "/v1/chat/completions/input_tokens",
    "/v1/responses": "/v1/responses/input_tokens",
    "/v1/messages": "/v1/messages/count_tokens",
}
_COUNT_TIMEOUT_S = 30.0
_SLOWEST_PREFILL_S = 2.0
"""For each token. A batch that takes longer is a hang, however busy the CPU is."""
_LEAST_WORK = 0.03
"""The part of a core below which an engine may only be answering questions about its progress."""
_STILL_MAPPED = 0.75
_SPEED_OVER_S = 0.5
_NO_GPU = (
    LogPattern(
        Cause.MISPLACED,
        r"failed to initialize CUDA",
        "was planned for a GPU, but CUDA did not start",
        DRIVER_ADVICE,
    ),
    LogPattern(
        Cause.CPU_ONLY_BUILD,
        r"invalid device: CUDA0",
        "was planned for a GPU, but this build has no CUDA",
        "Run `roost doctor --fix` to build one that has, or set `device: cpu`.",
    ),
    LogPattern(
        Cause.MISPLACED,
        r"invalid device: CUDA\d+",
        "sees fewer GPUs than were planned",
        DRIVER_ADVICE,
    ),
)


class LlamaServer(GuardedProcess):
    order: EngineOrder
    shared_pool = True
    runs_full_batch = False
    """Before it counts as loaded."""

    def __init__(
        self, order: EngineOrder, group: ProcessGroup, socket: Path, log: Path, threads: int
    ) -> None:
        launch = order.placement.launch
        # A CUDA build that was shown no GPU also reports that CUDA did not start.
        self.signs = (*_NO_GPU, *SIGNS) if launch.gpu_layers and not launch.cpu_devices else SIGNS
        if order.wiring:
            self.signs = (*self.signs, LOST_PART)
        super().__init__(order, group, socket, log)
        self.concurrency = launch.slots
        if launch.cpu_moe or sum(launch.gpu_layers) <= order.files.shape.layers:
            self.threads = threads
        self.measurable = not launch.gpu_layers
        self._dialect = Dialect(order)
        self._loras = Loras(order, partial(self.ask, timeout_s=None)) if order.files.loras else None
        self._slot_scales: dict[int, Scales] = {}
        self._offloaded: tuple[int, int] | None = None
        self._reading: tuple[float, dict[int, int]] = (time.monotonic(), {})
        self._batch: tuple[int, float] = (-1, 0.0)
        self._cpu = (time.monotonic(), 0.0)

    def saw(self, line: str) -> None:
        self._check_placement(line)
        if line.endswith(": model loaded"):
            self._preparing = asyncio.create_task(self._prepare())

    async def park(self) -> None:
        """There is nothing to do: the kernel may take an idle process's mapped weights."""

    async def wake(self) -> None:
        """Weights that the kernel took come back sooner in one read than page by page."""
        private_bytes, all_bytes = resident_bytes([self.pid])
        if all_bytes - private_bytes < self.order.files.shape.weight_bytes * _STILL_MAPPED:
            read_ahead(self.order.files)

    async def progress(self) -> Progress | None:
        slots = await self.ask("/slots", timeout_s=1.0)
        if slots is None:
            return None
        work = prefilled = 0
        decoded: dict[int, int] = {}
        for slot in slots:
            read = slot.get("n_prompt_tokens_processed", 0)
            written = sum(token["n_decoded"] for token in slot.get("next_token", ()))
            work = hash((work, slot.get("id_task", 0), read, written)) % 2**32
            if slot["is_processing"]:
                decoded[slot.get("id_task", 0)] = written
                prefilled += 0 if written else read + slot.get("n_prompt_tokens_cache", 0)
        counts = tuple(decoded.values())
        found = Progress(counter=work, decoded_tokens=counts, tokens_per_s=self._speed(decoded))
        if 0 in counts:
            counter = work + self._cpu_s_in_batch(work)
            return replace(found, counter=counter, stage="prefill", done_tokens=prefilled)
        return replace(found, stage="decode", done_tokens=sum(counts)) if counts else found

    async def used_slots(self, least_tokens: int) -> dict[int, int]:
        shape, launch = self.order.files.shape, self.order.placement.launch
        sizes = {}
        for slot in await self.ask("/slots", timeout_s=2.0) or ():
            scales = self._loras.of_slot(slot) if self._loras else ()
            if (tokens := slot.get("n_prompt_tokens", 0)) >= least_tokens and scales is not None:
                self._slot_scales[slot["id"]] = scales
                alone = estimate(shape, replace(launch, context=tokens, pool=0, slots=1))
                sizes[slot["id"]] = alone.kv_bytes
        return sizes

    def scales_in(self, slot: int) -> Scales:
        return self._slot_scales[slot]

    async def set_scales(self, slot: int, scales: Scales) -> bool:
        """Its files hold no scales. A restored slot keeps those of the request before."""
        if not scales:
            return True
        request = {"prompt": [1], "n_predict": 1, "id_slot": slot, "lora": as_field(scales)}
        return bool(await self.ask("/completion", json.dumps(request).encode(), timeout_s=None))

    def applying(self, route: str, request: Mapping[str, Any]) -> AbstractAsyncContextManager[None]:
        if self._loras and route in TAKES_THE_DEFAULT:
            return self._loras.as_default(request)
        return super().applying(route, request)

    async def save(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        return await self._slot_action("save", slot, descriptor, timeout_s)

    async def restore(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        return await self._slot_action("restore", slot, descriptor, timeout_s)

    async def count_tokens(self, route: str, body: bytes) -> int | None:
        if path := _COUNTERS.get(route):
            reply = await self.ask(path, body, timeout_s=_COUNT_TIMEOUT_S)
            return int(reply["input_tokens"]) if reply else None
        if route not in ("/v1/completions", "/completion"):
            return None
        try:
            content = json.loads(body)["prompt"]
        except (ValueError, KeyError, TypeError):
            return None
        if isinstance(content, list) and not all(isinstance(token, int) for token in content):
            return None  # Several prompts, which need not be in the pool together.
        question = json.dumps({"content": content, "add_special": True}).encode()
        reply = await self.ask("/tokenize", question, timeout_s=_COUNT_TIMEOUT_S)
        return len(reply["tokens"]) if reply else None

    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        adapted = self._dialect.adapt(route, request)
        if self._loras:
            return self._loras.adapt(route, adapted or request)
        variant_of(self.order, request)
        return adapted

    async def _slot_action(self, action: str, slot: int, descriptor: int, timeout_s: float) -> bool:
        """Its folder for these files is the one in /proc that lists this process's descriptors."""
        body = json.dumps({"filename": str(descriptor)}).encode()
        if await self.ask(f"/slots/{slot}?action={action}", body, timeout_s=timeout_s):
            return True
        # If it has yet to open the file, that number may by then be another file's.
        if await self.ask("/slots", timeout_s=timeout_s) is None:
            self.fail(Cause.STALLED, f"did not {action} a conversation in time")
            await self.exited()
        return False

    def _speed(self, decoded: dict[int, int]) -> float:
        """Tokens a second, of the task that has decoded most since the last reading."""
        (then, before), now = self._reading, time.monotonic()
        if now - then < _SPEED_OVER_S:
            return 0.0
        self._reading = (now, decoded)
        return max((n - before.get(task, 0) for task, n in decoded.items()), default=0) / (
            now - then
        )

    async def _prepare(self) -> None:
        """The load's deadline covers this."""
        self._dialect.learn(await self.ask("/props", timeout_s=None))
        if self.runs_full_batch:
            for route, request in full_batch_requests(self.order):
                # Named, so that its slot is never taken for one that had the default scales.
                every = {"lora": as_field((1.0,) * len(self.order.files.loras))}
                body = json.dumps(request | every if self._loras else request).encode()
                reply = await self.ask(route, body, timeout_s=None)
            # The last request is one that every model takes.
            self.measurable = reply is not None
            if not self.measurable:  # If it died of this, its end is about to be noticed.
                await asyncio.wait([self.settled], timeout=1.0)
        self.mark_loaded()

    def _check_placement(self, line: str) -> None:
        """llama.cpp reports the model's layers first, and any draft model's after them."""
        planned = sum(self.order.placement.launch.gpu_layers)
        found = planned and re.search(r"offloaded (\d+)/(\d+) layers to GPU", line)
        if found and not self._offloaded:
            done, total = self._offloaded = int(found[1]), int(found[2])
            if done < min(planned, total):
                meaning = f"put {done} of {total} layers on the GPU, where {planned} were planned"
                self.fail(Cause.MISPLACED, meaning, DRIVER_ADVICE)

    def _cpu_s_in_batch(self, work: int) -> float:
        """Counters stand still within a batch, which can take minutes on a CPU."""
        now = time.monotonic()
        if work != self._batch[0]:
            self._batch = (work, now + self.order.placement.launch.ubatch * _SLOWEST_PREFILL_S)
            self._cpu = (now, self._cpu[1])
        if self.threads and now < self._batch[1]:
            with contextlib.suppress(psutil.Error):
                cpu_s = psutil.Process(self.pid).cpu_times().user
                since, before_s = self._cpu
                if cpu_s - before_s > _LEAST_WORK * max(1.0, now - since):
                    self._cpu = (now, cpu_s)
        return self._cpu[1]
