"""The requests on a node: from their arrival to their end, and their engines' progress."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from fit.units import format_duration
from placement.node import commands as do
from placement.node import events as on
from placement.node.machine import Node
from placement.protocol.failures import Cause, Failure
from placement.scheduler.commands import Route
from serve_apps.calls import ApiError, Broken, Call, Missed, Reply
from serve_apps.engines import Unsupported
from serve_apps.engines.interface import Outdated, Progress
from serve_apps.runner.admission import OneByOne, terms_for
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.engine_request import EngineRequest
from serve_apps.tasks import Tasks

NOTICE_S = 0.03
"""llama.cpp notices a lost client when it has a token to send."""
QUIET_S = 1.1
"""Otherwise it looks only after a second in which it has sent nothing to anyone, polls included."""


class RequestTracker:
    def __init__(
        self,
        node: Node,
        served: Mapping[str, EngineHandle],
        step: Callable[[on.NodeEvent], None],
        tasks: Tasks,
    ) -> None:
        self._node = node
        self._served = served
        self._step = step
        self._tasks = tasks
        self._exchanges: dict[int, EngineRequest] = {}
        self._numbers = itertools.count()

    async def open(self, route: Route, call: Call) -> Reply:
        instance, launch = route.instance, route.placement.launch
        if (served := self._served.get(instance)) is None:
            raise Missed
        self._check_files(instance, served)
        try:
            adapted = served.process.adapt(call.path, call.request)
        except Outdated:
            raise Missed from None
        except Unsupported as error:
            if served.files.changed():  # The next instance may have what this one lacks.
                raise Missed from None
            raise ApiError("unsupported", str(error)) from None
        body = call.body if adapted is None else msgspec.json.encode(adapted)
        request, number = adapted or call.request, next(self._numbers)
        terms = terms_for(call, request, len(body), served, launch)
        if terms.singles:
            body = msgspec.json.encode(next(terms.singles))
        arrival = on.RequestArrived(
            instance=instance,
            request=number,
            prompt_tokens=terms.prompt_tokens,
            output_tokens=call.output_tokens,
            resumable=terms.resumable,
            sequences=terms.sequences,
            key=call.key,
        )
        set_aside = on.RequestSetAside(instance=instance, request=number, overflowed=True)
        exchange = self._exchanges[number] = EngineRequest(
            served,
            call,
            body,
            launch.context,
            continuation=terms.continuation,
            overflowed=partial(self._step, set_aside) if arrival.resumable else None,
            ended=partial(self._ended, instance, number),
        )
        # Its first prompt says nothing of the later ones.
        exchange.countable = terms.singles is None
        try:
            self._step(arrival)
            await exchange.start()
        except BaseException:
            exchange.close()
            raise
        return OneByOne(exchange, terms.singles, request) if terms.singles else exchange

    def obey(self, command: do.RequestCommand) -> None:
        exchange = self._exchanges[command.request]
        match command:
            case do.Admit():
                exchange.decide(None)
            case do.Redirect():
                exchange.decide(Missed())
            case do.Refuse():
                exchange.decide(ApiError(command.code, command.message, retry_after_s=1.0))
            case do.Abort():
                exchange.abort(Broken(command.code, command.message))
            case do.SetAside() if exchange.set_aside():
                self._await_drop(command.instance, command.request, exchange.served)
            case do.CountPrompt():
                self._tasks.spawn(self._count(command.instance, command.request))

    def watch(self, instance: str, busy: bool, overslept: bool) -> None:
        """Progress is bytes relayed, or the engine's own word, which covers a long prefill."""
        served, timeout_s = self._served[instance], self._node.policy.stall_timeout
        self._check_files(instance, served)
        before = served.pause
        if served.frozen_s(busy or overslept) > timeout_s - 2 * self._node.tick_s:
            message = f"the engine's process was suspended for {format_duration(timeout_s)}"
            failure = Failure(cause=Cause.STALLED, message=message)
            self._step(on.EngineFaulted(instance=instance, failure=failure))
        if served.pause != before:
            self._step(on.EnginePauseChanged(instance=instance, pause=served.pause))
        produced, served.produced = served.produced, False
        if produced or (busy and overslept):
            self._step(on.EngineProgressed(instance=instance, stage="decode" if produced else ""))
        if busy and not (served.polling or served.abandoned):
            self._tasks.spawn(self._poll(instance, served))

    def _check_files(self, instance: str, served: EngineHandle) -> None:
        if served.files.changed():
            self._step(on.FilesChanged(instance=instance, overwritten=served.files.overwritten()))

    def _ended(self, instance: str, number: int, exchange: EngineRequest) -> None:
        served = exchange.served
        if number in served.abandoned:
            return
        if exchange.at_work and served.process.shared_pool:
            self._await_drop(instance, number, served)
        else:
            self._release(instance, number)

    def _await_drop(self, instance: str, number: int, served: EngineHandle) -> None:
        served.abandoned.append(number)
        if len(served.abandoned) == 1:
            self._tasks.spawn(self._reap(instance, served))

    async def _reap(self, instance: str, served: EngineHandle) -> None:
        """An abandoned request keeps its slot and its tokens until the engine has dropped it."""
        abandoned, pause_s = served.abandoned, NOTICE_S
        while abandoned:
            await asyncio.sleep(pause_s)
            asked, progress = len(abandoned), await self._poll(instance, served)
            running = self._running(instance)
            gone = asked if not running else 0
            if running and progress:
                gone = min(asked, len(running) - len(progress.decoded_tokens))
            # Those that were streaming are the first to be dropped.
            abandoned.sort(key=lambda number: not self._exchanges[number].prefill_s)
            for _ in range(gone):
                self._release(instance, abandoned.pop(0))
            silent = any(not self._exchanges[number].prefill_s for number in abandoned)
            pause_s = QUIET_S if silent else NOTICE_S

    def _running(self, instance: str) -> dict[int, EngineRequest]:
        known = self._node.instances.get(instance)
        return {n: self._exchanges[n] for n in known.requests.running} if known else {}

    def _release(self, instance: str, number: int) -> None:
        if not self._exchanges[number].closed:
            self._step(on.RequestSetAside(instance=instance, request=number))
            return
        prefill_s = self._exchanges.pop(number).prefill_s
        self._step(on.RequestEnded(instance=instance, request=number, prefill_s=prefill_s))

    async def _poll(self, instance: str, served: EngineHandle) -> Progress | None:
        asked, served.polling = self._running(instance), True
        try:
            progress = await served.process.progress()
        finally:
            served.polling = False
        if progress is None or progress.counter == served.counter:
            return progress
        served.counter, total_tokens = progress.counter, progress.total_tokens
        if progress.stage == "decode":
            for exchange in asked.values():
                exchange.decoding = True
        elif progress.stage == "prefill" and total_tokens is None:
            total_tokens = self._prefill_tokens(instance, asked)
        self._step(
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
        """The length of the prompts being read. Only a prefill that a poll meets is counted."""
        reading = {number: each for number, each in running.items() if not each.decoding}
        for number, exchange in reading.items():
            if not exchange.counted:
                self._tasks.spawn(self._count(instance, number))
        return sum(exchange.prompt_tokens or 0 for exchange in reading.values()) or None

    async def _count(self, instance: str, number: int) -> None:
        """The node is always answered, by this count or by the one that is under way."""
        exchange = self._exchanges.get(number)
        if exchange is None or exchange.counted:
            return
        exchange.counted = True
        if exchange.countable:
            count = exchange.served.process.count_tokens
            exchange.prompt_tokens = await count(exchange.call.path, exchange.body)
        tokens = exchange.prompt_tokens
        self._step(on.PromptCounted(instance=instance, request=number, prompt_tokens=tokens))
