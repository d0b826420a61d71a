"""Finds the cheapest candidate that meets the target in every repeat, with few whole runs.

Every candidate first runs a sample of the traffic. Then, cheapest first, those that the sample
does not rule out run all of it, until one passes every repeat. A run is given up as soon as it has
missed the target too often to pass. Last, the winner runs the sample again with one thing changed
at a time, which shows what limits it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from fit.cards import card_of
from fit.snapshot import GpuSpeed, NodeView, Pool
from placement.simulator.requests import Arrival
from placement.simulator.setting import DISK_BYTES_S, Setting
from placement.sizing.candidates import HardwareCandidate
from placement.sizing.runs import LatencyTarget, SizingJob, SizingRun
from placement.sizing.traffic import sample

LEAST_GAIN = 0.1
"""A change that cuts the latency by less is not called a limit."""
SAMPLE_MARGIN = 2
"""The sample rules out a candidate that misses the target this many times as often as it may."""

RunAll = Callable[[Sequence[SizingJob]], list[SizingRun]]
"""Runs jobs side by side, and returns their results in order."""


def _grown(factor: int, pool: Pool) -> Pool:
    free_bytes = pool.free_bytes and pool.free_bytes + (factor - 1) * pool.total_bytes
    return replace(pool, total_bytes=factor * pool.total_bytes, free_bytes=free_bytes)


def _more_ram(node: NodeView) -> NodeView:
    return replace(_more_vram(node, 4) if node.unified else node, ram=_grown(4, node.ram))


def _more_vram(node: NodeView, factor: int = 2) -> NodeView:
    return replace(node, gpus=tuple(_grown(factor, gpu) for gpu in node.gpus))


def _faster_gpus(factor: float, node: NodeView) -> NodeView:
    def faster(gpu: Pool) -> Pool:
        card = card_of(gpu)
        bytes_s, flops = card.bandwidth_bytes_s * factor, card.flops * factor
        return replace(gpu, bandwidth_bytes_s=bytes_s, flops=flops)

    def scaled(gpu: GpuSpeed) -> GpuSpeed:
        prefill, decode = gpu.prefill_bytes_s * factor, gpu.decode_bytes_s * factor
        return replace(gpu, prefill_bytes_s=prefill, decode_bytes_s=decode)

    engines = dict(node.engines)
    for engine, capabilities in node.engines.items():
        if measured := capabilities.speeds:
            speeds = replace(measured, gpus=tuple(map(scaled, measured.gpus)))
            engines[engine] = replace(capabilities, speeds=speeds)
    return replace(node, gpus=tuple(map(faster, node.gpus)), engines=engines)


def _faster_disk(node: NodeView) -> NodeView:
    return replace(node, disk_bytes_s=2 * (node.disk_bytes_s or DISK_BYTES_S))


UPGRADES: Mapping[str, tuple[str, Callable[[NodeView], NodeView]]] = {
    "four times the RAM": ("host RAM", _more_ram),
    "twice the GPU memory": ("GPU memory", _more_vram),
    "GPUs twice as fast": ("GPU speed", partial(_faster_gpus, 2.0)),
    "a disk twice as fast": ("disk speed", _faster_disk),
}
"""For each upgrade: the limit that it lifts, and a function that applies it to a node."""


def changed_jobs(job: SizingJob) -> dict[str, SizingJob]:
    """The job with each upgrade, and in two cases where reality is worse than the simulation."""

    def on_nodes(change: Callable[[NodeView], NodeView]) -> SizingJob:
        return job._replace(setting=replace(job.setting, nodes=[*map(change, job.setting.nodes)]))

    jobs = {name: on_nodes(change) for name, (_, change) in UPGRADES.items()}
    jobs["GPUs a quarter slower"] = on_nodes(partial(_faster_gpus, 0.75))
    busier = [row._replace(time_s=row.time_s / 1.5) for row in job.rows]
    jobs["half as much traffic again"] = job._replace(rows=busier)
    return {name: changed for name, changed in jobs.items() if changed != job}


def limit_of(latency_s: float, changed_s: Mapping[str, float]) -> str | None:
    """The limit that the best upgrade lifts, or None if no upgrade gains `LEAST_GAIN`."""
    best = min((name for name in changed_s if name in UPGRADES), key=changed_s.__getitem__)
    return UPGRADES[best][0] if changed_s[best] < latency_s * (1 - LEAST_GAIN) else None


@dataclass
class CandidateTrial:
    candidate: HardwareCandidate
    sampled: SizingRun
    runs: list[SizingRun] = field(default_factory=list)
    """The runs of the whole traffic, one for each repeat."""


@dataclass(frozen=True)
class Search:
    trials: Sequence[CandidateTrial]
    """Cheapest first."""
    winner: CandidateTrial | None
    explained: CandidateTrial
    """The winner, or else the candidate that came nearest."""
    changes: Mapping[str, SizingRun]
    """The sample on that candidate, with one thing changed."""


def search(
    candidates: Sequence[HardwareCandidate],
    settings: Mapping[str, Setting],
    repeats: Sequence[Sequence[Arrival]],
    target: LatencyTarget,
    run_all: RunAll,
    workers: int,
    thorough: bool,
) -> Search:
    """`settings` is keyed by weights. The result does not depend on the number of `workers`."""
    sampled_rows = sample(repeats[0])
    allowed = SAMPLE_MARGIN * target.allowed_misses(target.judged(sampled_rows))

    def job(candidate: HardwareCandidate, rows: Sequence[Arrival], most_misses: float) -> SizingJob:
        setting = replace(settings[candidate.weights], nodes=candidate.nodes)
        return SizingJob(setting, rows, target, inf if thorough else most_misses)

    def whole(trial: CandidateTrial, rows: Sequence[Arrival]) -> SizingJob:
        return job(trial.candidate, rows, target.allowed_misses(target.judged(rows)))

    def passes(trial: CandidateTrial) -> bool:
        return all(run.meets(target) for run in trial.runs)

    # A short trace is run to its end, so that every candidate gets a true figure.
    is_whole = sampled_rows is repeats[0]
    sampled = run_all(
        [job(each, sampled_rows, inf if is_whole else allowed) for each in candidates]
    )
    trials = [
        CandidateTrial(c, run, [run] * is_whole) for c, run in zip(candidates, sampled, strict=True)
    ]
    shortlist = [
        t for t in trials if thorough or (t.sampled.misses <= allowed and not t.sampled.unplaced)
    ]
    winner, ahead = None, {}
    for index, trial in enumerate(shortlist):
        if not is_whole:
            # The next candidates' first repeats run beside this one's, to keep the workers busy.
            if index not in ahead:
                wave = shortlist[index : index + workers]
                ahead = dict(enumerate(run_all([whole(t, repeats[0]) for t in wave]), index))
            trial.runs.append(ahead[index])
        while len(trial.runs) < len(repeats) and (thorough or passes(trial)):
            next_repeats = repeats[len(trial.runs) :][:workers]
            for run in run_all([whole(trial, rows) for rows in next_repeats]):
                if thorough or passes(trial):
                    trial.runs.append(run)
        if winner is None and passes(trial):
            winner = trial
        if winner and not thorough:
            break
    explained = winner or min(trials, key=lambda t: (len(t.sampled.unplaced), t.sampled.misses))
    jobs = changed_jobs(job(explained.candidate, sampled_rows, inf))
    changes = dict(zip(jobs, run_all(list(jobs.values())), strict=True))
    return Search(trials, winner, explained, changes)
