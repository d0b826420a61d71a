"""Renders a search's result as the JSON of `roost size`, and that JSON as sentences and tables."""

from collections.abc import Sequence
from math import isfinite
from statistics import median_low
from typing import Any

from fit.units import format_duration
from placement.sizing.runs import LatencyTarget
from placement.sizing.search import CandidateTrial, Search, limit_of

SPENT_ON = {
    "loading": "waiting for their model to load",
    "queueing": "waiting for a slot",
    "reading": "reading their prompts",
    "writing": "writing their answers",
}


def as_json(found: Search, target: LatencyTarget, repeats: int) -> dict[str, Any]:
    """A latency is None where so many requests failed that the percentile falls on one."""
    trial = found.explained
    run = trial.runs[0] if found.winner else trial.sampled
    changed_s = {name: changed.latency_s for name, changed in found.changes.items()}
    return {
        "simulated": True,
        "target": {
            "seconds": target.seconds,
            "percentile": target.percentile,
            "to": "last token" if target.whole_answer else "first token",
            "warm_up": target.warm_up_s,
            "repeats": repeats,
        },
        "winner": _candidate(found.winner, target, repeats) if found.winner else None,
        "candidates": [_candidate(each, target, repeats) for each in found.trials],
        "explained": trial.candidate.label,
        "models": [
            {"model": name, **{key: _finite(value) for key, value in result._asdict().items()}}
            for name, result in run.models.items()
        ],
        "errors": run.errors,
        "unplaced": run.unplaced,
        "slowest": run.slowest,
        "limit": limit_of(trial.sampled.latency_s, changed_s),
        "changes": {
            name: _finite(seconds)
            for name, seconds in {"as it is": trial.sampled.latency_s, **changed_s}.items()
        },
    }


def _candidate(trial: CandidateTrial, target: LatencyTarget, repeats: int) -> dict[str, Any]:
    candidate, runs = trial.candidate, trial.runs or [trial.sampled]
    latencies, met = [run.latency_s for run in runs], sum(run.meets(target) for run in runs)
    if unplaced := sorted({model for run in runs for model in run.unplaced}):
        verdict = f"no room for {', '.join(unplaced[:3])}{', ...' * (len(unplaced) > 3)}"
    elif met == len(runs):
        verdict = "meets" if len(trial.runs) == repeats else "likely meets"
    elif met:
        verdict = "meets only sometimes"
    else:
        verdict = "misses" if trial.runs else "likely misses"
    return {
        "label": candidate.label,
        "price": candidate.price,
        "gpu": candidate.gpu,
        "gpus": candidate.gpus,
        "nodes": len(candidate.nodes),
        "ram_bytes": candidate.ram_bytes,
        "weights": candidate.weights,
        "verdict": verdict,
        "latency_s": _finite(median_low(latencies)),
        "least_s": _finite(min(latencies)),
        "most_s": _finite(max(latencies)),
        "runs": len(trial.runs),
        "partial": not trial.runs or any(run.given_up for run in runs),
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None


def duration(seconds: float | None) -> str:
    return "never" if seconds is None else format_duration(seconds)


def measure(answer: dict[str, Any]) -> str:
    return "p{percentile:g} to the {to}".format(**answer["target"])


def headline(answer: dict[str, Any]) -> str:
    goal = f"{measure(answer)} within {duration(answer['target']['seconds'])}"
    if (winner := answer["winner"]) is None:
        return f"No candidate keeps {goal}. The nearest is {answer['explained']}."
    return (
        f"The cheapest that keeps {goal} is {winner['label']}, at {winner['price']:,g}: "
        f"{_spread(winner)} over {winner['runs']} simulated run{'s' * (winner['runs'] > 1)}."
    )


def _spread(candidate: dict[str, Any]) -> str:
    least, most = duration(candidate["least_s"]), duration(candidate["most_s"])
    return least if least == most else f"{least} to {most}"


def limits(answer: dict[str, Any]) -> list[str]:
    """What holds the explained candidate back, in sentences."""
    lines = list(answer["unplaced"].values())[:3]
    if errors := ", ".join(f"{count:,} {code}" for code, count in answer["errors"].items()):
        lines.append(f"Requests that failed, and count as missed: {errors}.")
    if slowest := answer["slowest"]:
        part = max(slowest, key=slowest.get)
        lines.append(
            f"Its slowest requests spend {slowest[part]:.0%} of their time {SPENT_ON[part]}."
        )
    limit = answer["limit"]
    lines.append(f"It is limited by {limit}." if limit else "No single upgrade gains it a tenth.")
    return lines


Table = tuple[Sequence[str], Sequence[Sequence[str]]]


def candidates_table(answer: dict[str, Any]) -> Table:
    rows = [
        (
            c["label"],
            f"{c['price']:,g}",
            "~" * c["partial"] + _spread(c),
            str(c["runs"]),
            c["verdict"],
        )
        for c in answer["candidates"]
    ]
    return ("candidate", "price", measure(answer), "runs", "verdict"), rows


def changes_table(answer: dict[str, Any]) -> Table:
    rows = [(name, duration(seconds)) for name, seconds in answer["changes"].items()]
    return ("on a sample of the traffic", measure(answer)), rows


def models_table(answer: dict[str, Any]) -> Table:
    rows = [
        (
            m["model"],
            f"{m['requests']:,}",
            f"{m['failures']:,}",
            f"{m['cold_share']:.0%}",
            duration(m["median_s"]),
            duration(m["latency_s"]),
            f"{m['tokens_per_s']:.0f}" if m["tokens_per_s"] else "-",
        )
        for m in answer["models"]
    ]
    percentile = measure(answer).split()[0]
    return ("model", "requests", "failed", "cold", "median", percentile, "tokens/s"), rows
