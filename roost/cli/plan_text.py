"""Renders the JSON of a plan or a refusal as the text of `roost plan`."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from fit.units import format_duration, format_size, place

Json = Mapping[str, Any]

BAR_WIDTH = 40
TEXT_WIDTH = 100
NEW_MODEL, OTHER_PROGRAMS, HELD_BACK, FREE = "#", "x", "-", "."
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVW"
_COST_LABELS = {
    "fetch": "fetch",
    "drain": "drain",
    "load": "load",
    "slowdown": "slower answers",
    "context": "smaller context",
    "victims": "victims' reloads",
}


def render(answer: Json) -> str:
    blocks = [
        textwrap.wrap(answer["message"], TEXT_WIDTH, break_on_hyphens=False),
        list(_memory(answer)),
        list(_cost(answer) if answer["outcome"] == "plan" else _candidates(answer)),
        list(_runners_up(answer.get("runners_up", ()))),
        [f"Planned on {answer['planned_on']}."] if "planned_on" in answer else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _memory(answer: Json) -> Iterator[str]:
    """Bars for the pools that a plan changes. A refusal shows the node that came closest."""
    pools = [pool for pool in answer["memory"] if pool["before"] != pool["after"]]
    models = dict.fromkeys(share["model"] for pool in pools for share in pool["before"])
    running = answer["model"] in models
    models.pop(answer["model"], None)
    marks = dict(zip(models, cycle(_LETTERS))) | {answer["model"]: NEW_MODEL}
    for pool in pools:
        name = f" ({pool['name']})" if pool["name"] else ""
        cap = f", of which models may use {format_size(pool['usable'])}" if _capped(pool) else ""
        yield f"{place([pool])}{name}, {format_size(pool['total'])}{cap}"
        if pool["usable"] is None:
            yield "  free memory unknown"
        elif pool["after"] is None:
            yield _bar("now", pool, pool["before"], marks)
        else:
            yield _bar("before", pool, pool["before"], marks)
            yield _bar("after", pool, pool["after"], marks)
    if pools:
        if answer["outcome"] != "plan" and not running:
            del marks[answer["model"]]
        legend = [f"{mark} {model}" for model, mark in marks.items()]
        if any(share["parked"] for p in pools for share in p["before"] + (p["after"] or [])):
            legend.append("(lower case: parked)")
        legend += [f"{FREE} room", f"{HELD_BACK} held back", f"{OTHER_PROGRAMS} other programs"]
        yield from textwrap.wrap("  ".join(legend), TEXT_WIDTH)


def _capped(pool: Json) -> bool:
    """Whether models may use under half of the pool. Its bar then spans only their part."""
    usable = pool["usable"]
    return bool(usable) and 2 * usable < pool["total"] - pool["other_programs"]


def _bar(label: str, pool: Json, shares: Sequence[Json], marks: Mapping[str, str]) -> str:
    used = sum(share["bytes"] for share in shares)
    room = max(0, pool["usable"] - used)
    segments = []
    for share in shares:
        mark = marks[share["model"]]
        segments.append((mark.lower() if share["parked"] else mark, share["bytes"]))
    held_back = max(0, pool["total"] - pool["other_programs"] - used - room)
    segments.append((FREE, room))
    if not _capped(pool):
        segments += [(HELD_BACK, held_back), (OTHER_PROGRAMS, pool["other_programs"])]
    whole = max(1, sum(size for _, size in segments))
    bar, so_far = "", 0
    for mark, size in segments:
        so_far += size
        bar += mark * (round(BAR_WIDTH * so_far / whole) - len(bar))
    return f"  {label:<6} [{bar}] {format_size(used)} in models, {format_size(room)} room"


def _cost(plan: Json) -> Iterator[str]:
    cost = plan["cost"]
    terms = [
        f"{label} {format_duration(cost[key])}"
        for key, label in _COST_LABELS.items()
        if cost[key] >= 0.0005
    ]
    if terms:
        yield f"Cost: {format_duration(cost['total'])} of expected waiting ({', '.join(terms)})"


def _runners_up(plans: Sequence[Json]) -> Iterator[str]:
    if plans:
        yield "Runners-up"
    for plan in plans:
        devices = [device for device in plan["devices"] if device["gpu"] is not None]
        shape = "woken" if plan["wakes"] else plan["shape"]
        moves = f", moving {', '.join(plan['victims'])}" if plan["victims"] else ""
        where = place(devices or plan["devices"])
        yield f"  {where}: {shape}, context {plan['context']}{moves}"
        yield f"    costs {format_duration(plan['cost']['total'])}: {plan['lost_by']}"


def _candidates(refusal: Json) -> Iterator[str]:
    if refusal["candidates"] and not refusal.get("obstacle"):
        yield "Need against room"
        for miss in refusal["candidates"]:
            yield (
                f"  {format_size(miss['need']):>11} against {format_size(miss['room']):>11}  "
                f"{place(miss['devices'])}: {miss['shape']}, context {miss['context']}"
            )
