"""One simulated run of one candidate, reduced to the figures that `roost size` needs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from placement.simulator.cluster.world import World
from placement.simulator.requests import Arrival, SimulatedRequest
from placement.simulator.setting import Setting

NO_ROOM = "does_not_fit"


class LatencyTarget(NamedTuple):
    seconds: float
    percentile: float
    whole_answer: bool
    """True to time the last token instead of the first."""
    warm_up_s: float
    """A run starts with nothing loaded, so the requests of its first seconds are not judged."""

    def allowed_misses(self, requests: int) -> int:
        return requests - ceil(requests * self.percentile / 100 - 1e-9)

    def of(self, latencies: Sequence[float]) -> float:
        return sorted(latencies)[len(latencies) - self.allowed_misses(len(latencies)) - 1]

    def judged(self, rows: Sequence[Arrival]) -> int:
        """The number of requests that come after the warm-up."""
        return sum(row.time_s >= rows[0].time_s + self.warm_up_s for row in rows) or len(rows)


class SizingJob(NamedTuple):
    setting: Setting
    rows: Sequence[Arrival]
    target: LatencyTarget
    most_misses: float = inf
    """The run is given up once more requests than this have missed the target."""


class ModelResult(NamedTuple):
    requests: int
    failures: int
    cold_share: float
    """The share of its requests that found no ready instance."""
    median_s: float
    latency_s: float
    """At the target's percentile. A failed request counts as infinite."""
    tokens_per_s: float | None
    """The speed of its answers after their first token."""


class SizingRun(NamedTuple):
    latency_s: float
    misses: int
    given_up: bool
    unplaced: dict[str, str]
    """The models for which there is never room, each with the planner's reason."""
    errors: dict[str, int]
    models: dict[str, ModelResult]
    slowest: dict[str, float]
    """The shares of the slowest requests' time: loading, queueing, reading and writing."""

    def meets(self, target: LatencyTarget) -> bool:
        return self.latency_s <= target.seconds and not (self.given_up or self.unplaced)


def run(job: SizingJob) -> SizingRun:
    world, target, rows = World(job.setting), job.target, job.rows
    first = len(rows) - target.judged(rows)
    at, misses = first, 0

    def latency_s(request: SimulatedRequest) -> float:
        """For a request that is still open, the time so far."""
        ended_at = request.ended_at if target.whole_answer else request.first_token_at
        if request.error:
            return inf
        return (world.clock.now if ended_at is None else ended_at) - request.arrival.time_s

    def hopeless() -> bool:
        nonlocal at, misses
        while at < len(rows):
            request = world.requests[at]
            missed = latency_s(request) > target.seconds
            if request.ended_at is None and not missed:
                break
            at, misses = at + 1, misses + missed
        return misses > job.most_misses

    requests = world.play(rows, hopeless)
    arrived = [r for r in requests[first:] if r.arrival.time_s <= world.clock.now]
    latencies = list(map(latency_s, arrived))
    by_model: defaultdict[str, list[SimulatedRequest]] = defaultdict(list)
    for request in arrived:
        by_model[request.arrival.model].append(request)
    served = {r.arrival.model for r in requests if r.first_token_at is not None}
    slowest = sorted((r for r in arrived if r.ended_at and not r.error), key=latency_s)
    return SizingRun(
        latency_s=target.of(latencies),
        misses=sum(seconds > target.seconds for seconds in latencies),
        given_up=any(request.ended_at is None for request in requests),
        unplaced={
            r.arrival.model: r.message
            for r in requests
            if r.error == NO_ROOM and r.arrival.model not in served
            if r.arrival.input_tokens < world.env.least_context(r.arrival.model)
        },
        errors=dict(Counter(r.error for r in arrived if r.error)),
        models={
            model: _model_result(own, list(map(latency_s, own)), target)
            for model, own in sorted(by_model.items(), key=lambda item: -len(item[1]))
        },
        slowest=_shares(slowest[-1 - target.allowed_misses(len(slowest)) :], target),
    )


def _model_result(
    requests: Sequence[SimulatedRequest], latencies: list[float], target: LatencyTarget
) -> ModelResult:
    answers = [
        (r.arrival.output_tokens - 1, r.ended_at - r.first_token_at)
        for r in requests
        if r.ended_at and r.first_token_at and r.arrival.output_tokens > 1 and not r.error
    ]
    writing_s = sum(seconds for _, seconds in answers)
    return ModelResult(
        requests=len(requests),
        failures=sum(request.error is not None for request in requests),
        cold_share=sum(request.cold for request in requests) / len(requests),
        median_s=target._replace(percentile=50).of(latencies),
        latency_s=target.of(latencies),
        tokens_per_s=sum(tokens for tokens, _ in answers) / writing_s if writing_s else None,
    )


def _shares(requests: Sequence[SimulatedRequest], target: LatencyTarget) -> dict[str, float]:
    spent = dict.fromkeys(("loading", "queueing", "reading", "writing"), 0.0)
    for request in requests:
        began_at = request.first_token_at or request.ended_at or 0.0
        admitted_at = min(began_at, request.admitted_at or began_at)
        spent["loading" if request.cold else "queueing"] += admitted_at - request.arrival.time_s
        spent["reading"] += began_at - admitted_at
        spent["writing"] += ((request.ended_at or began_at) - began_at) * target.whole_answer
    total_s = sum(spent.values())
    return {part: seconds / total_s for part, seconds in spent.items() if seconds > 0}
