"""Controls a running llama-server: warm-up, progress, token counts and saved conversations."""

import asyncio
import base64
import contextlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from fit.estimate import estimate
from placement.probes.processes import resident_bytes
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineOrder, Progress, Scales
from serve_apps.engines.llama_cpp.dialect import Dialect
from serve_apps.engines.llama_cpp.lora import DEFAULT_SCALE_ROUTES, LoraScales, as_field
from serve_apps.engines.llama_cpp.rpc import LOST_PART
from serve_apps.engines.process.diagnosis import DRIVER_ADVICE, LogPattern
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guarded import IDLE_CORE_SHARE, GuardedProcess
from serve_apps.engines.process.page_cache import read_ahead
from serve_apps.engines.request_checks import task_of, variant_of

_COUNT_ROUTES = {
    "/v1/chat/completions": "/v1/chat/completions/input_tokens",
    "/v1/responses": "/v1/responses/input_tokens",
    "/v1/messages": "/v1/messages/count_tokens",
}
_COUNT_TIMEOUT_S = 30.0
_SLOWEST_PREFILL_S = 2.0
"""Seconds per token. A batch that takes longer counts as hung, however busy the CPU is."""
_RESIDENT_SHARE = 0.75
_SPEED_WINDOW_S = 0.5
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
_IMAGE_SIDE = 2048
"""The side of the warm-up image in pixels. The projector scales it down to its own maximum."""


class LlamaServer(GuardedProcess):
    order: EngineOrder
    shared_pool = True
    runs_full_batch = False
    """Whether to warm up with `full_batch_requests` before counting as loaded."""

    def __init__(
        self, order: EngineOrder, group: ProcessGroup, socket: Path, log: Path, threads: int
    ) -> None:
        launch = order.placement.launch
        # Use _NO_GPU only if a GPU is planned: with none visible, a CUDA build prints it too.
        if launch.gpu_layers and not launch.cpu_devices:
            self.log_patterns = (*_NO_GPU, *self.log_patterns)
        if order.wiring:
            self.log_patterns = (*self.log_patterns, LOST_PART)
        super().__init__(order, group, socket, log)
        if launch.cpu_moe or sum(launch.gpu_layers) <= order.files.shape.layers:
            self.threads = threads
        self.measurable = not launch.gpu_layers
        self._dialect = Dialect(order)
        self._loras = (
            LoraScales(order, partial(self.ask, timeout_s=None)) if order.files.loras else None
        )
        self._slot_scales: dict[int, Scales] = {}
        self._placement_checked = False
        self._reading: tuple[float, dict[int, int]] = (time.monotonic(), {})
        """When the speed was last read, and the tokens that each task had decoded by then."""
        self._batch_work, self._batch_deadline = -1, 0.0
        self._cpu_read_at, self._cpu_s = time.monotonic(), 0.0

    def on_log_line(self, line: str) -> None:
        self._check_placement(line)
        if line.endswith(": model loaded"):
            self.run_while_alive(self._prepare())

    async def park(self) -> None:
        """Do nothing: the kernel can reclaim the mapped weights of an idle process by itself."""

    async def wake(self) -> None:
        """Read back weights that the kernel reclaimed; one large read beats many page faults."""
        private_bytes, all_bytes = resident_bytes([self.pid])
        if all_bytes - private_bytes < self.order.files.shape.weight_bytes * _RESIDENT_SHARE:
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
        """Run a one-token request, since a restored slot keeps its previous request's scales."""
        if not scales:
            return True
        request = {"prompt": [1], "n_predict": 1, "id_slot": slot, "lora": as_field(scales)}
        return bool(await self.ask("/completion", json.dumps(request).encode(), timeout_s=None))

    def applying(self, route: str, request: Mapping[str, Any]) -> AbstractAsyncContextManager[None]:
        if self._loras and route in DEFAULT_SCALE_ROUTES:
            return self._loras.as_default(request)
        return super().applying(route, request)

    async def save(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        return await self._slot_action("save", slot, descriptor, timeout_s)

    async def restore(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        return await self._slot_action("restore", slot, descriptor, timeout_s)

    async def count_tokens(self, route: str, body: bytes) -> int | None:
        if path := _COUNT_ROUTES.get(route):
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
        """Save or restore through a file descriptor; `--slot-save-path` is Roost's /proc/PID/fd."""
        body = json.dumps({"filename": str(descriptor)}).encode()
        if await self.ask(f"/slots/{slot}?action={action}", body, timeout_s=timeout_s):
            return True
        # A late engine could open the descriptor after it is reused for another file, so kill it.
        if await self.ask("/slots", timeout_s=timeout_s) is None:
            self.fail(Cause.STALLED, f"did not {action} a conversation in time")
            await self.exited()
        return False

    def _speed(self, decoded: dict[int, int]) -> float:
        """Tokens a second, of the task that has decoded most since the last reading."""
        (then, before), now = self._reading, time.monotonic()
        if now - then < _SPEED_WINDOW_S:
            return 0.0
        self._reading = (now, decoded)
        gained = max((n - before.get(task, 0) for task, n in decoded.items()), default=0)
        return gained / (now - then)

    async def _prepare(self) -> None:
        """Read the template's capabilities and warm up. The load's timeout covers this."""
        self._dialect.learn(await self.ask("/props", timeout_s=None))
        if self.runs_full_batch:
            for route, request in full_batch_requests(self.order):
                # Explicit scales, so that the slot is never mistaken for one with the default.
                every = {"lora": as_field((1.0,) * len(self.order.files.loras))}
                body = json.dumps(request | every if self._loras else request).encode()
                reply = await self.ask(route, body, timeout_s=None)
            # The last request is one that every model takes.
            self.measurable = reply is not None
            if not self.measurable:  # If the warm-up killed it, wait to see the exit.
                await asyncio.wait([self.settled], timeout=1.0)
        self.mark_loaded()

    def _check_placement(self, line: str) -> None:
        """Fail if too few layers reach the GPU. Only the first report counts; a draft's follows."""
        planned = sum(self.order.placement.launch.gpu_layers)
        found = planned and re.search(r"offloaded (\d+)/(\d+) layers to GPU", line)
        if found and not self._placement_checked:
            self._placement_checked = True
            done, total = int(found[1]), int(found[2])
            if done < min(planned, total):
                meaning = f"put {done} of {total} layers on the GPU, where {planned} were planned"
                self.fail(Cause.MISPLACED, meaning, DRIVER_ADVICE)

    def _cpu_s_in_batch(self, work: int) -> float:
        """CPU seconds used, as progress within a batch, when token counters do not move."""
        now = time.monotonic()
        if work != self._batch_work:
            self._batch_work, self._cpu_read_at = work, now
            self._batch_deadline = now + self.order.placement.launch.ubatch * _SLOWEST_PREFILL_S
        if self.threads and now < self._batch_deadline:
            with contextlib.suppress(psutil.Error):
                cpu_s = psutil.Process(self.pid).cpu_times().user
                if cpu_s - self._cpu_s > IDLE_CORE_SHARE * max(1.0, now - self._cpu_read_at):
                    self._cpu_read_at, self._cpu_s = now, cpu_s
        return self._cpu_s


def full_batch_requests(order: EngineOrder) -> Iterator[tuple[str, dict[str, Any]]]:
    """Warm-up requests that make llama.cpp allocate the GPU memory that it takes on first use.

    That is its scratch pool, cuBLAS's workspace and a projector's scratch. The driver may also
    compile kernels at this point, which can take a minute.
    """
    launch = order.placement.launch
    tokens = [1] * max(1, min(launch.ubatch, launch.context - 8))
    if task_of(order) != "generate":
        yield "/embeddings", {"input": tokens}
        return
    brief = {"max_tokens": 2, "ignore_eos": True, "cache_prompt": False, "id_slot": 0}
    if order.files.projector:
        black = b"P5 %d %d 255\n" % (_IMAGE_SIDE, _IMAGE_SIDE) + bytes(_IMAGE_SIDE**2)
        url = f"data:image/x-portable-graymap;base64,{base64.b64encode(black).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        yield "/v1/chat/completions", brief | {"messages": [{"role": "user", "content": content}]}
    yield "/completion", brief | {"prompt": tokens}
