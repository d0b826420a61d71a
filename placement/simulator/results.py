"""The result of a simulated run: each request, the timeline, summary figures and assumptions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple

from fit import speed
from fit.engines import DESCRIPTIONS, preferred_engines
from fit.units import GiB, Transfer
from placement.scheduler.commands import Decision
from placement.simulator.requests import SimulatedRequest
from placement.simulator.setting import DISK_BYTES_S

TIMED_OUT = "queue_timeout"


class StateSpan(NamedTuple):
    """A span of time that one part of an instance spent in one state."""

    model: str
    instance: str
    node: str
    gpus: tuple[int, ...]
    """Indices on the node; empty for the CPU."""
    state: str
    """starting, ready, parking, parked or waking."""
    start_s: float
    end_s: float
    gpu_bytes: int
    ram_bytes: int


class Outcome(NamedTuple):
    """What happened to one request. Durations count from its arrival."""

    time_s: float
    model: str
    input_tokens: int
    output_tokens: int
    wait_s: float | None
    """Until the request entered an engine's KV pool."""
    ttft_s: float | None
    total_s: float
    cold: bool
    node: str | None
    error: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    policy: str
    requests: Sequence[Outcome] = field(repr=False)
    timeline: Sequence[StateSpan] = field(repr=False)
    decisions: Sequence[Decision] = field(repr=False)
    problems: dict[str, str] = field(repr=False)
    """By model, the message of its first failed request."""
    assumptions: Sequence[str] = field(repr=False)

    @property
    def failures(self) -> int:
        return sum(request.error is not None for request in self.requests)

    @property
    def loads(self) -> int:
        """The engines that started from time zero on. Wakes are not counted."""
        return len({s.instance for s in self.timeline if s.state == "starting"})

    @property
    def wakes(self) -> int:
        return sum(span.state == "waking" for span in self.timeline)

    @property
    def ttft(self) -> dict[str, float | None]:
        """A request that timed out counts for as long as it waited: failing must not look fast."""
        return _percentiles(r.total_s if r.error == TIMED_OUT else r.ttft_s for r in self.requests)

    @property
    def wait(self) -> dict[str, float | None]:
        """Like `ttft`, but without the time of the prefill."""
        return _percentiles(r.total_s if r.error == TIMED_OUT else r.wait_s for r in self.requests)

    def summary(self) -> dict[str, Any]:
        """The JSON of `roost simulate`."""
        return {
            "simulated": True,
            "policy": self.policy,
            "requests": len(self.requests),
            "failures": self.failures,
            "errors": dict(Counter(r.error for r in self.requests if r.error)),
            "loads": self.loads,
            "wakes": self.wakes,
            "ttft": self.ttft,
            "wait": self.wait,
            "problems": self.problems,
            "assumptions": list(self.assumptions),
        }


def assumptions(measured: Iterable[str] = ()) -> list[str]:
    """What a run assumes, in sentences. `measured` names the models that were given traits."""

    def takes(transfer: Transfer) -> str:
        return f"{transfer.fixed_s:g} s plus its weights at {transfer.bytes_s / GiB:g} GiB/s"

    lines = [
        *(
            f"A {engine} start takes {takes(DESCRIPTIONS[engine].gpu_start)} on a GPU, "
            f"and {takes(DESCRIPTIONS[engine].cpu_start)} on a CPU."
            for engine in preferred_engines(None, gpu=True)
        ),
        f"A wake or a park on a GPU takes {takes(speed.GPU_PARK_OR_WAKE)}.",
        *(
            f"A {name} engine's first park also pins RAM at {engine.pin.bytes_s / GiB:g} GiB/s. "
            f"Without its weights it parks in {takes(engine.drop)}, "
            f"and wakes in {takes(engine.reload)}."
            for name, engine in DESCRIPTIONS.items()
            if engine.drop and engine.reload
        ),
        f"Files that are not in the page cache are read one at a time, at {DISK_BYTES_S / GiB:g} "
        "GiB/s unless a node's `disk` says otherwise. The page cache starts empty.",
        speed.ASSUMED,
        "Engines that are busy on one device share its time.",
        "Every node has the files. Roost itself has not been run on a GPU.",
    ]
    if names := ", ".join(measured):
        lines.append(f"Given figures replace these for {names}.")
    return lines


def outcome_of(request: SimulatedRequest) -> Outcome:
    time_s, model, input_tokens, output_tokens, _ = request.arrival
    admitted_at, first_token_at = request.admitted_at, request.first_token_at
    return Outcome(
        time_s,
        model,
        input_tokens,
        output_tokens,
        None if admitted_at is None else admitted_at - time_s,
        None if first_token_at is None else first_token_at - time_s,
        (request.ended_at or time_s) - time_s,
        request.cold,
        request.node,
        request.error,
    )


def _percentiles(seconds: Iterable[float | None]) -> dict[str, float | None]:
    ordered = sorted(value for value in seconds if value is not None)
    ranks = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
    if not ordered:
        return dict.fromkeys(("mean", *ranks))
    return {
        "mean": sum(ordered) / len(ordered),
        **{name: ordered[ceil(rank * len(ordered)) - 1] for name, rank in ranks.items()},
    }
