"""Controls a running vLLM: readiness, sleep and wake, progress, and adapting requests to it."""

import asyncio
import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

import msgspec

from fit.launch import Measured
from fit.units import MiB
from placement.protocol.failures import Cause
from serve_apps.apis import APIS, CHAT, COUNT_TOKENS, MESSAGES, TOKENIZE, at
from serve_apps.engines.interface import EngineFailed, EngineOrder, Progress, Unsupported
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guarded import GuardedProcess
from serve_apps.engines.request_checks import (
    VARIANT,
    check_media,
    refuse_other_task,
    refuse_tools,
    task_of,
    variant_of,
)
from serve_apps.engines.vllm.command import sleeps
from serve_apps.engines.vllm.log_patterns import TORCH_ADVICE, VLLM_LOG_PATTERNS, stated_need
from serve_apps.engines.vllm.monitoring import (
    KnownAnswer,
    ProgressReader,
    known_answer,
    shared_segments,
)
from serve_apps.engines.vllm.parsers import Parsers

_COUNT_ROUTES = {
    "/v1/chat/completions": ("/tokenize", "count"),
    "/v1/completions": ("/tokenize", "count"),
    "/v1/messages": ("/v1/messages/count_tokens", "input_tokens"),
}
_GREETING = {"messages": [{"role": "user", "content": "Hi"}]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
_SLOWEST_COPY_BYTES_S = 100 * MiB
_RELOAD = (
    ("/wake_up?tags=weights", b""),
    ("/collective_rpc", b'{"method": "reload_weights"}'),
    # Last, because the loader uses the KV cache's memory as scratch space.
    ("/wake_up?tags=kv_cache", b""),
)
"""The calls that wake vLLM from sleep level 2."""
_NO_MORE_RELOADS = "It is started afresh, and will no longer be parked without its weights."
_BUDGET_PARSERS = ("qwen3", "deepseek_r1")
"""Reasoning parsers that can enforce a thinking budget. With others, vLLM may refuse one."""


class VllmServer(GuardedProcess):
    order: EngineOrder
    log_patterns = VLLM_LOG_PATTERNS
    shared_pool = False  # When the pool is full it sets a request aside, and resumes it later.

    def __init__(
        self,
        order: EngineOrder,
        group: ProcessGroup,
        socket: Path,
        log: Path,
        parsers: Parsers,
        scratch: Path,
        cores: int,
    ) -> None:
        super().__init__(order, group, socket, log)
        launch = order.placement.launch
        self.threads = 0 if launch.gpu_layers else cores
        self._parsers = parsers
        self._scratch = scratch
        self._segments: set[Path] = set()
        self._progress = ProgressReader(launch.context)
        self._about_to_listen = asyncio.Event()
        self._first_error = ""
        self._drops_tools = False
        self._first_answer: KnownAnswer | None = None
        self._without_weights = False
        self.run_while_alive(self._wait_until_ready())
        group.ended.add_done_callback(lambda _: self._clean_up())

    def on_log_line(self, line: str) -> None:
        self.learned = self.learned or stated_need(line, self.order)
        if "Application startup complete" in line:
            self._about_to_listen.set()
        elif self.order.rank and "Model loading took" in line:
            self._about_to_listen.set()  # A headless rank prints nothing later.
        elif error := re.search(r"\bERROR .*?\] ([\w.]+Error: .*)", line):
            self._first_error = self._first_error or error[1]
        elif "Engine core initialization failed" in line and self._first_error:
            # Repeat the cause, which later tracebacks have pushed out of the log's tail.
            self.log.feed(f"The first error was {self._first_error}\n".encode())
        elif self.order.part.gpus and "device_config=cpu" in line:
            self.fail(
                Cause.CPU_ONLY_BUILD, "was planned for a GPU, but chose the CPU", TORCH_ADVICE
            )

    async def park(self) -> None:
        await self._switch_sleep("sleep", ("/sleep?level=1&mode=wait", b""), asleep=True)

    async def drop_weights(self) -> None:
        await self._switch_sleep("sleep", ("/sleep?level=2&mode=wait", b""), asleep=True)
        self._without_weights = True

    async def wake(self) -> None:
        if not self._without_weights:
            await self._switch_sleep("wake", ("/wake_up", b""), asleep=False)
            return
        await self._switch_sleep("wake", *_RELOAD, asleep=False)
        # A reload can miss weights that vLLM derives from the files, and still report success.
        first, answer = self._first_answer, await known_answer(self, task_of(self.order))
        if not (first and answer and first.matches(answer)):
            self.learned = Measured(reload_fails=True)
            meaning = "answered differently once its weights had been read again"
            self.fail(Cause.CRASHED, meaning, _NO_MORE_RELOADS)
            raise EngineFailed(await self.exited())
        self._without_weights = False

    async def progress(self) -> Progress | None:
        metrics = await self.ask("/metrics", timeout_s=1.0, text=True)
        if metrics is None:
            return None
        return self._progress.read(metrics, None if self.order.part.gpus else self._workers_cpu_s())

    async def count_tokens(self, route: str, body: bytes) -> int | None:
        if route not in _COUNT_ROUTES:
            return None
        path, key = _COUNT_ROUTES[route]
        reply = await self.ask(path, body, timeout_s=30.0)
        return reply.get(key) if reply else None

    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        variant = variant_of(self.order, request)
        adapted = self._adapted(route, request)
        if not self.order.files.loras:
            return adapted
        # vLLM would take an alias for the base model, so the request gets the entry's own name.
        named = (adapted or request) | {"model": variant or self.order.placement.model}
        named.pop(VARIANT, None)
        return named

    def _adapted(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        refuse_other_task(self.order, route)
        if self.order.files.shape.projector:
            check_media(request)
        choice = request.get("tool_choice")
        if request.get("tools") and "none" not in (choice, at(choice, "type")):
            self._refuse_unusable_tools()
        if route == TOKENIZE.path and "content" in request:
            special = request.get("add_special", False)
            return {"prompt": request["content"], "add_special_tokens": special}
        context = self.order.placement.launch.context
        changes = changes_to(route, request, context, self._parsers.reasoning)
        return request | changes if changes else None

    def _refuse_unusable_tools(self) -> None:
        if self._drops_tools:
            refuse_tools(self.order)
        if not self._parsers.tools:
            raise Unsupported(
                f"Roost does not recognise how {self.order.placement.model} writes its calls of "
                "`tools`. Name vLLM's parser in models.yaml, as `args: {tool-call-parser: NAME}`."
            )

    async def _wait_until_ready(self) -> None:
        while True:
            healthy = await self._healthy()
            self._segments |= await asyncio.to_thread(shared_segments, self.tree.members())
            self.group.register_temp_files((self._scratch, *self._segments))
            if healthy:
                break
            if self._about_to_listen.is_set():
                await asyncio.sleep(0.01)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._about_to_listen.wait(), 1.0)
        task = task_of(self.order)
        if not self.order.rank and task == "generate":
            self._drops_tools = await self._tools_add_nothing()
        if any(tier.drops_weights for tier in self.order.placement.tiers):
            self._first_answer = await known_answer(self, task)
        self.group.read_output()
        self.mark_loaded()

    async def _tools_add_nothing(self) -> bool:
        bodies = map(msgspec.json.encode, (_GREETING, _GREETING | {"tools": [_TOOL]}))
        bare, offered = [await self.count_tokens(CHAT.path, body) for body in bodies]
        return bare is not None and bare == offered

    async def _healthy(self) -> bool:
        if self.order.rank:
            return self._about_to_listen.is_set()
        return await self.ask("/health", timeout_s=5.0, text=True) is not None

    async def _switch_sleep(self, verb: str, *calls: tuple[str, bytes], asleep: bool) -> None:
        """Make the calls of a sleep or wake. vLLM cannot undo half of one, so failure kills it."""
        if not sleeps(self.order):
            raise self.fail(Cause.CRASHED, "was started without sleep mode, and cannot park")
        timeout_s = 60 + self.order.files.shape.weight_bytes / _SLOWEST_COPY_BYTES_S
        try:
            for path, body in calls:
                if await self.ask(path, body, timeout_s=timeout_s, text=True) is None:
                    break
            else:
                if await self.ask("/is_sleeping", timeout_s=10.0) == {"is_sleeping": asleep}:
                    return
        except asyncio.CancelledError:
            self.kill()
            raise
        self.group.read_output()
        full = "out of memory" in self.log.tail
        advice = "If this recurs, set `policy.parking: false` in models.yaml."
        if (path, body) == _RELOAD[1] and not self.group.ended.done():
            self.learned = Measured(reload_fails=True)
            advice = _NO_MORE_RELOADS
        meaning = f"failed to {verb}" + (" for lack of memory" if full else "")
        self.fail(Cause.OUT_OF_MEMORY if full else Cause.CRASHED, meaning, advice)
        raise EngineFailed(await self.exited())

    def _workers_cpu_s(self) -> float:
        """CPU time without the API server's, which grows just by answering progress polls."""
        times = self.of_each_process(lambda process: (process.pid, process.cpu_times().user))
        return sum(cpu_s for pid, cpu_s in times if pid != self.pid)

    def _clean_up(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        for segment in self._segments:
            segment.unlink(missing_ok=True)


def changes_to(
    route: str, request: dict[str, Any], context: int, reasoning_parser: str | None
) -> dict[str, Any]:
    """The fields to change in a request so that vLLM answers it as the other engines do."""
    # vLLM refuses an output limit above its context, where other engines stop with `length`.
    changes: dict[str, Any] = {
        name: context
        for name in APIS[route].output_limits
        if isinstance(limit := request.get(name), int) and limit > context
    }
    if route in (MESSAGES.path, COUNT_TOKENS.path) and (kind := at(request, "thinking", "type")):
        # vLLM does not pass `thinking` to the template, so a model would not think on request.
        if isinstance(given := request.get("chat_template_kwargs", {}), dict):
            changes["chat_template_kwargs"] = {"enable_thinking": kind != "disabled"} | given
        budget = at(request, "thinking", "budget_tokens")
        if isinstance(budget, int) and (
            budget >= context or reasoning_parser not in _BUDGET_PARSERS
        ):
            changes["thinking"] = {"type": "adaptive" if kind == "enabled" else kind}
    return changes
