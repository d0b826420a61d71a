"""Tracks a node's requests, and tells the state machine of them and of engines' progress."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec

from fit.units import format_duration
from placement.node import commands as do
from placement.node import events as on
from placement.node.machine import Node
from placement.protocol.failures import Cause, Failure
from placement.scheduler.commands import Route
from serve_apps.calls import ApiError, Call, Reply, RetryableError, RouteMissed
from serve_apps.engines.interface import Outdated, Progress, Unsupported
from serve_apps.runner.admission import SequentialReply, pool_needs
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.engine_request import EngineRequest
from serve_apps.tasks import Tasks

NOTICE_S = 0.03
"""How soon to poll after a cancel. llama.cpp notices one when it next has a token to send."""
QUIET_S = 1.1
"""The same during a prefill. llama.cpp then needs a second with no output, and a poll resets it."""


@dataclass
class RequestTracker:
    node: Node
    handles: Mapping[str, EngineHandle]
    step: Callable[[on.NodeEvent], None]
    tasks: Tasks
    _requests: dict[int, EngineRequest] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    async def open(self, route: Route, call: Call) -> Reply:
        instance, launch = route.instance, route.placement.launch
        if (handle := self.handles.get(instance)) is None:
            raise RouteMissed
        self._check_files(instance, handle)
        try:
            adapted = handle.process.adapt(call.path, call.request)
        except Outdated:
            raise RouteMissed from None
        except Unsupported as error:
            if handle.files.changed():  # The next instance may have what this one lacks.
                raise RouteMissed from None
            raise ApiError("unsupported", str(error)) from None
        body = call.body if adapted is None else msgspec.json.encode(adapted)
        request, number = adapted or call.request, next(self._numbers)
        needs = pool_needs(call, request, len(body), handle, launch)
        if needs.singles:
            body = msgspec.json.encode(next(needs.singles))
        arrival = on.RequestArrived(
            instance=instance,
            request=number,
            prompt_tokens=needs.prompt_tokens,
            output_tokens=call.output_tokens,
            resumable=needs.resumable,
            sequences=needs.sequences,
            key=call.key,
        )
        set_aside = on.RequestSetAside(instance=instance, request=number, overflowed=True)
        tracked = self._requests[number] = EngineRequest(
            handle,
            call,
            body,
            launch.context,
            continuation=needs.continuation,
            overflowed=partial(self.step, set_aside) if arrival.resumable else None,
            ended=partial(self._ended, instance, number),
        )
        # Counting the first of several prompts would say nothing about the rest.
        tracked.countable = needs.singles is None
        try:
            self.step(arrival)
            await tracked.start()
        except BaseException:
            tracked.close()
            raise
        return SequentialReply(tracked, needs.singles, request) if needs.singles else tracked

    def perform(self, command: do.RequestCommand) -> None:
        tracked = self._requests[command.request]
        match command:
            case do.Admit():
                tracked.end_wait(None)
            case do.Redirect():
                tracked.end_wait(RouteMissed())
            case do.Refuse():
                tracked.end_wait(ApiError(command.code, command.message, retry_after_s=1.0))
            case do.Abort():
                tracked.abort(RetryableError(command.code, command.message))
            case do.SetAside() if tracked.set_aside():
                self._await_drop(command.instance, command.request, tracked.handle)
            case do.CountPrompt():
                self.tasks.spawn(self._count(command.instance, command.request))

    def check_engine(self, instance: str, busy: bool, overslept: bool) -> None:
        """Each tick: look for changed files, suspension and progress. Polls cover long prefills."""
        handle, timeout_s = self.handles[instance], self.node.policy.stall_timeout
        self._check_files(instance, handle)
        before = handle.pause
        if handle.frozen_s(busy or overslept) > timeout_s - 2 * self.node.tick_s:
            message = f"the engine's process was suspended for {format_duration(timeout_s)}"
            failure = Failure(cause=Cause.STALLED, message=message)
            self.step(on.EngineFaulted(instance=instance, failure=failure))
        if handle.pause != before:
            self.step(on.EnginePauseChanged(instance=instance, pause=handle.pause))
        produced, handle.produced = handle.produced, False
        if produced or (busy and overslept):
            self.step(on.EngineProgressed(instance=instance, stage="decode" if produced else ""))
        if busy and not (handle.polling or handle.abandoned):
            self.tasks.spawn(self._poll(instance, handle))

    def _check_files(self, instance: str, handle: EngineHandle) -> None:
        if handle.files.changed():
            self.step(on.FilesChanged(instance=instance, overwritten=handle.files.overwritten()))

    def _ended(self, instance: str, number: int, tracked: EngineRequest) -> None:
        handle = tracked.handle
        if number in handle.abandoned:
            return
        if tracked.in_engine and handle.process.shared_pool:
            self._await_drop(instance, number, handle)
        else:
            self._release(instance, number)

    def _await_drop(self, instance: str, number: int, handle: EngineHandle) -> None:
        handle.abandoned.append(number)
        if len(handle.abandoned) == 1:
            self.tasks.spawn(self._reap(instance, handle))

    async def _reap(self, instance: str, handle: EngineHandle) -> None:
        """Release each cancelled request's slot and KV tokens once the engine has dropped it."""
        abandoned, pause_s = handle.abandoned, NOTICE_S
        while abandoned:
            await asyncio.sleep(pause_s)
            polled, progress = len(abandoned), await self._poll(instance, handle)
            running = self._running(instance)
            gone = polled if not running else 0
            if running and progress:
                gone = min(polled, len(running) - len(progress.decoded_tokens))
            # Those that were streaming are the first to be dropped.
            abandoned.sort(key=lambda number: not self._requests[number].prefill_s)
            for _ in range(gone):
                self._release(instance, abandoned.pop(0))
            silent = any(not self._requests[number].prefill_s for number in abandoned)
            pause_s = QUIET_S if silent else NOTICE_S

    def _running(self, instance: str) -> dict[int, EngineRequest]:
        known = self.node.instances.get(instance)
        return {n: self._requests[n] for n in known.requests.running} if known else {}

    def _release(self, instance: str, number: int) -> None:
        if not self._requests[number].closed:
            self.step(on.RequestSetAside(instance=instance, request=number))
            return
        prefill_s = self._requests.pop(number).prefill_s
        self.step(on.RequestEnded(instance=instance, request=number, prefill_s=prefill_s))

    async def _poll(self, instance: str, handle: EngineHandle) -> Progress | None:
        polled, handle.polling = self._running(instance), True
        try:
            progress = await handle.process.progress()
        finally:
            handle.polling = False
        if progress is None or progress.counter == handle.counter:
            return progress
        handle.counter, total_tokens = progress.counter, None
        if progress.stage == "decode":
            for tracked in polled.values():
                tracked.decoding = True
        elif progress.stage == "prefill":
            total_tokens = self._prefill_tokens(instance, polled)
        self.step(
            on.EngineProgressed(
                instance=instance,
                stage=progress.stage,
                done_tokens=progress.done_tokens,
                total_tokens=total_tokens and max(total_tokens, progress.done_tokens or 0),
                decoded_tokens=progress.decoded_tokens,
                tokens_per_s=progress.tokens_per_s,
                pool_is_short=progress.pool_is_short,
            )
        )
        return progress

    def _prefill_tokens(self, instance: str, running: dict[int, EngineRequest]) -> int | None:
        """The total length of the prompts in prefill. Each is counted when a poll first sees it."""
        reading = {number: each for number, each in running.items() if not each.decoding}
        for number, tracked in reading.items():
            if not tracked.counted:
                self.tasks.spawn(self._count(instance, number))
        return sum(tracked.prompt_tokens or 0 for tracked in reading.values()) or None

    async def _count(self, instance: str, number: int) -> None:
        """Count a prompt's tokens once, and step `PromptCounted`, even if the count is unknown."""
        tracked = self._requests.get(number)
        if tracked is None or tracked.counted:
            return
        tracked.counted = True
        if tracked.countable:
            count = tracked.handle.process.count_tokens
            tracked.prompt_tokens = await count(tracked.call.path, tracked.body)
        tokens = tracked.prompt_tokens
        self.step(on.PromptCounted(instance=instance, request=number, prompt_tokens=tokens))
