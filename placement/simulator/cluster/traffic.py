"""The requests on one simulated node, which pass between its state machine and its engines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fit.engines import DESCRIPTIONS
from placement.node import commands as do
from placement.node import events as on
from placement.simulator.cluster.engine import Process
from placement.simulator.cluster.environment import Environment
from placement.simulator.cluster.gateway import SimulatedGateway
from placement.simulator.requests import Attempt, SimulatedRequest


@dataclass(eq=False)
class SimulatedTraffic:
    """Each request is a stream with no `max_tokens`, as clients send by default."""

    env: Environment
    gateway: SimulatedGateway
    processes: Mapping[str, Process]
    step: Callable[[on.NodeEvent], None]
    attempts: dict[int, Attempt] = field(default_factory=dict)

    def arrive(self, request: SimulatedRequest, instance: str) -> None:
        number, arrival = self.env.next_number(), request.arrival
        self.attempts[number] = Attempt(
            number=number,
            request=request,
            instance=instance,
            prompt_tokens=arrival.input_tokens,
            output_tokens=arrival.output_tokens,
        )
        self.step(
            on.RequestArrived(
                instance=instance,
                request=number,
                prompt_tokens=arrival.input_tokens,
                output_tokens=None,
                resumable=True,
            )
        )

    def perform(self, command: do.RequestCommand) -> None:
        attempt, gateway = self.attempts[command.request], self.gateway
        match command:
            case do.Admit():
                self._admit(attempt)
            case do.CountPrompt():
                exact = on.PromptCounted(
                    instance=attempt.instance, request=attempt.number, prompt_tokens=None
                )
                self.env.clock.after(0.0, self.step, exact)
            case do.SetAside():
                self._take_from_engine(attempt)
                self.env.clock.after(0.0, self._set_aside, attempt, False)
            case do.Redirect():
                del self.attempts[attempt.number]
                gateway.redirected(attempt.request, attempt.instance)
            case do.Refuse():
                del self.attempts[attempt.number]
                gateway.finished(attempt.request, attempt.instance, command.code)
            case do.Abort():
                del self.attempts[attempt.number]
                self._take_from_engine(attempt)
                gateway.failed(attempt.request, attempt.instance, command.code, command.message)

    def poll_engines(self) -> None:
        """Tell the state machine of each busy engine's progress, as a real runner's poll does."""
        for process in self.processes.values():
            if (batch := process.batch).busy and not batch.frozen:
                counts = DESCRIPTIONS[process.placement.launch.engine].shared_pool
                self.step(
                    on.EngineProgressed(
                        instance=process.instance,
                        decoded_tokens=batch.decoded_tokens() if counts else (),
                        tokens_per_s=batch.tokens_per_s,
                        pool_is_short=bool(batch.waiting),
                    )
                )

    def cancel(self, number: int, code: str, message: str) -> None:
        """End an attempt early, as when its client leaves."""
        if attempt := self.attempts.pop(number, None):
            self._take_from_engine(attempt)
            self.step(on.RequestEnded(instance=attempt.instance, request=number))
            self.gateway.failed(attempt.request, attempt.instance, code, message)

    def finished(self, attempt: Attempt) -> None:
        del self.attempts[attempt.number]
        self.gateway.finished(attempt.request, attempt.instance)
        self.step(
            on.RequestEnded(
                instance=attempt.instance, request=attempt.number, prefill_s=attempt.prefill_s
            )
        )

    def overflowed(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            self._set_aside(attempt, True)

    def _admit(self, attempt: Attempt) -> None:
        process = self.processes[attempt.instance]
        attempt.request.node = process.part.node
        if not process.dying:
            room_tokens = process.placement.launch.context - attempt.prompt_tokens
            attempt.output_tokens = min(attempt.output_tokens, room_tokens)
            process.batch.add(attempt)

    def _take_from_engine(self, attempt: Attempt) -> None:
        if process := self.processes.get(attempt.instance):
            process.batch.drop(attempt)

    def _set_aside(self, attempt: Attempt, overflowed: bool) -> None:
        self.step(
            on.RequestSetAside(
                instance=attempt.instance, request=attempt.number, overflowed=overflowed
            )
        )
