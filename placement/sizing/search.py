"""Finds the cheapest candidate that meets the target in every repeat, with few whole runs.

Every candidate first runs a sample of the traffic. Then, cheapest first, those that the sample
does not rule out run all of it, until one passes every repeat. A run is given up as soon as it has
missed the target too often to pass.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from placement.simulator.cluster.world import Setting
from placement.simulator.requests import Arrival
from placement.sizing.candidates import HardwareCandidate
from placement.sizing.limits import changed_jobs
from placement.sizing.runs import LatencyTarget, SizingJob, SizingRun
from placement.sizing.traffic import sample

SAMPLE_MARGIN = 2
"""The sample rules out a candidate that misses the target this many times as often as it may."""

RunAll = Callable[[Sequence[SizingJob]], list[SizingRun]]
"""Runs jobs side by side, and returns their results in order."""


@dataclass
class CandidateTrial:
    candidate: HardwareCandidate
    sampled: SizingRun
    runs: list[SizingRun] = field(default_factory=list)
    """Of the whole traffic, one for each repeat that was run."""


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
    """`settings` is by weights. The result does not depend on the number of `workers`."""
    brief = sample(repeats[0])
    allowed = SAMPLE_MARGIN * target.allowed_misses(target.judged(brief))

    def job(candidate: HardwareCandidate, rows: Sequence[Arrival], most_misses: float) -> SizingJob:
        setting = replace(settings[candidate.weights], nodes=candidate.nodes)
        return SizingJob(setting, rows, target, inf if thorough else most_misses)

    def whole(trial: CandidateTrial, rows: Sequence[Arrival]) -> SizingJob:
        return job(trial.candidate, rows, target.allowed_misses(target.judged(rows)))

    def passes(trial: CandidateTrial) -> bool:
        return all(run.meets(target) for run in trial.runs)

    # A short trace is run to its end, so that every candidate gets a true figure.
    is_whole = brief is repeats[0]
    sampled = run_all([job(each, brief, inf if is_whole else allowed) for each in candidates])
    trials = [
        CandidateTrial(c, run, [run] * is_whole) for c, run in zip(candidates, sampled, strict=True)
    ]
    hopeful = [
        t for t in trials if thorough or (t.sampled.misses <= allowed and not t.sampled.unplaced)
    ]
    winner, ahead = None, {}
    for index, trial in enumerate(hopeful):
        if not is_whole:
            if index not in ahead:
                wave = hopeful[index : index + workers]
                ahead = dict(enumerate(run_all([whole(t, repeats[0]) for t in wave]), index))
            trial.runs.append(ahead[index])
        while len(trial.runs) < len(repeats) and (thorough or passes(trial)):
            for run in run_all(
                [whole(trial, rows) for rows in repeats[len(trial.runs) :][:workers]]
            ):
                trial.runs += [run] * (thorough or passes(trial))
        if winner is None and passes(trial):
            winner = trial
        if winner and not thorough:
            break
    explained = winner or min(trials, key=lambda t: (len(t.sampled.unplaced), t.sampled.misses))
    jobs = changed_jobs(job(explained.candidate, brief, inf))
    changes = dict(zip(jobs, run_all(list(jobs.values())), strict=True))
    return Search(trials, winner, explained, changes)
