"""The requests on one imagined node, between its machine and its engines."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fit.engines import DESCRIPTIONS
from placement.node import commands as do
from placement.node import events as on
from placement.simulator.requests import Attempt, SimulatedRequest

if TYPE_CHECKING:
    from placement.simulator.cluster.node import SimulatedNode
    from placement.simulator.cluster.world import World


class SimulatedTraffic:
    """Each request is a stream with no `max_tokens`, as clients send by default."""

    def __init__(self, world: "World", host: "SimulatedNode") -> None:
        self.jobs: dict[int, Attempt] = {}
        self._world = world
        self._host = host

    def arrive(self, request: SimulatedRequest, instance: str) -> None:
        if self._host.node is None:
            self._world.gateway.missed(request, instance)
            return
        number, arrival = self._world.next_number(), request.arrival
        self.jobs[number] = Attempt(
            number=number,
            request=request,
            instance=instance,
            prompt_tokens=arrival.input_tokens,
            output_tokens=arrival.output_tokens,
        )
        self._host.step(
            on.RequestArrived(
                instance=instance,
                request=number,
                prompt_tokens=arrival.input_tokens,
                output_tokens=None,
                resumable=True,
            )
        )

    def obey(self, command: do.RequestCommand) -> None:
        job, gateway = self.jobs[command.request], self._world.gateway
        match command:
            case do.Admit():
                self._admit(job)
            case do.CountPrompt():
                exact = on.PromptCounted(
                    instance=job.instance, request=job.number, prompt_tokens=None
                )
                self._world.clock.after(0.0, self._host.step, exact)
            case do.SetAside():
                self._take_from_engine(job)
                self._world.clock.after(0.0, self._set_aside, job, False)
            case do.Redirect():
                del self.jobs[job.number]
                gateway.missed(job.request, job.instance)
            case do.Refuse():
                del self.jobs[job.number]
                gateway.finished(job.request, job.instance, command.code)
            case do.Abort():
                del self.jobs[job.number]
                self._take_from_engine(job)
                gateway.broke(job.request, job.instance, command.code, command.message)

    def watch(self) -> None:
        """Tell the node what polling its busy engines would show."""
        for process in self._host.processes.values():
            if (batch := process.batch).busy and not batch.frozen:
                counts = DESCRIPTIONS[process.placement.launch.engine].shared_pool
                self._host.step(
                    on.EngineProgressed(
                        instance=process.instance,
                        decoded_tokens=batch.decoded_tokens() if counts else (),
                        tokens_per_s=batch.tokens_per_s,
                        pool_is_short=bool(batch.waiting),
                    )
                )

    def cut(self, number: int, code: str, message: str) -> None:
        """End a job from outside, as when its client leaves."""
        if job := self.jobs.pop(number, None):
            self._take_from_engine(job)
            self._host.step(on.RequestEnded(instance=job.instance, request=number))
            self._world.gateway.broke(job.request, job.instance, code, message)

    def finished(self, job: Attempt) -> None:
        del self.jobs[job.number]
        self._world.gateway.finished(job.request, job.instance)
        self._host.step(
            on.RequestEnded(instance=job.instance, request=job.number, prefill_s=job.prefill_s)
        )

    def overflowed(self, jobs: Sequence[Attempt]) -> None:
        for job in jobs:
            self._set_aside(job, True)

    def _admit(self, job: Attempt) -> None:
        process = self._host.processes[job.instance]
        job.request.node = self._host.name
        if not process.dying:
            room_tokens = process.placement.launch.context - job.prompt_tokens
            job.output_tokens = min(job.output_tokens, room_tokens)
            process.batch.add(job)

    def _take_from_engine(self, job: Attempt) -> None:
        if process := self._host.processes.get(job.instance):
            process.batch.drop(job)

    def _set_aside(self, job: Attempt, overflowed: bool) -> None:
        self._host.step(
            on.RequestSetAside(instance=job.instance, request=job.number, overflowed=overflowed)
        )
