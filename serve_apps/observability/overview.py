"""Arranges a cluster's status for display: memory bars, and table rows with their text.

The terminal, the dashboard and notebooks all draw this, so they show the same words and figures.
The command line imports this module, so it must stay light.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, TypedDict

from fit.units import format_duration, format_size
from placement.protocol.status import (
    ClusterStatus,
    InstanceStatus,
    ModelStatus,
    NodeStatus,
    PoolStatus,
    QueueStatus,
    RecentDecision,
)

SegmentKind = Literal["model", "parked", "other", "headroom", "free", "unknown"]
LOADING_CEILING = 0.95
"""A load's progress is only its time so far over the expected time, so it stops short of 100%."""


class Segment(TypedDict):
    kind: SegmentKind
    name: str
    bytes: int
    size: str


class Bar(TypedDict):
    node: str
    device: str
    bytes: int
    summary: str
    segments: list[Segment]


class InstanceRow(InstanceStatus):
    doing: str
    progress: float | None
    memory: str
    pinned: bool


class QueueRow(QueueStatus):
    count: str
    reason: str | None


class DecisionRow(RecentDecision):
    age: str


class Overview(TypedDict):
    bars: list[Bar]
    instances: list[InstanceRow]
    problems: list[dict[str, str]]
    queue: list[QueueRow]
    models: list[ModelStatus]
    decisions: list[DecisionRow]


def overview(status: ClusterStatus) -> Overview:
    instances = status["instances"]
    by_node: defaultdict[str, list[InstanceStatus]] = defaultdict(list)
    for instance in instances:
        by_node[instance["node"]].append(instance)
    nodes = {node["name"]: node for node in status["nodes"]}
    pinned = {model["name"] for model in status["models"] if model["pinned"]}
    return {
        "bars": [bar for name, node in nodes.items() for bar in _bars(node, by_node[name])],
        "instances": [_instance(i, nodes[i["node"]], i["model"] in pinned) for i in instances],
        "problems": list(_problems(status)),
        "queue": [_queued(entry) for entry in status["queue"]],
        "models": status["models"],
        "decisions": [
            {**decision, "age": f"{format_age(decision['age_s'])} ago"}
            for decision in status["decisions"]
        ],
    }


def _problems(status: ClusterStatus) -> Iterator[dict[str, str]]:
    for node in status["lost_nodes"]:
        text = f"This node is lost: it has not reported for {format_age(node['lost_s'])}."
        yield {"name": node["name"], "problem": text}
    for model in status["models"]:
        if problem := model["problem"] or model["warning"]:
            yield {"name": model["name"], "problem": problem}


def _bars(node: NodeStatus, here: list[InstanceStatus]) -> Iterator[Bar]:
    """One bar for each GPU, then one for RAM, whose summary also carries notes on the node."""
    ram_label = "RAM"
    if node["unified"]:
        gpus = "".join(f" + {gpu['name'] or 'GPU'}" for gpu in node["gpus"])
        ram_label = f"RAM{gpus} (unified)"
    for gpu in () if node["unified"] else node["gpus"]:
        yield _bar(node["name"], f"{_gpu_label(gpu)} {gpu['name']}".rstrip(), gpu, here)
    ram = _bar(node["name"], ram_label, node["ram"], here)
    outdated = "awaits `roost restart`" if node["outdated"] else None
    notes = (ram["summary"], node["drain"], node["gpus_held_back"], outdated)
    ram["summary"] = "; ".join(filter(None, notes))
    yield ram


def _gpu_label(gpu: PoolStatus) -> str:
    return "GPU" if gpu["index"] is None else f"GPU {gpu['index']}"


def _bar(node: str, device: str, pool: PoolStatus, instances: list[InstanceStatus]) -> Bar:
    """A pool as the planner sees it: each model is its claim, and "free" is the pool's room.

    With --ram the bar is as long as that cap, and other programs appear only to the extent that
    they leave less than the cap available.
    """
    span = pool["total"] if pool["limit"] is None else min(pool["limit"], pool["total"])
    capped = span < pool["total"]
    segments = [
        _segment("parked" if i["state"] == "parked" else "model", i["model"], claim)
        for i in instances
        if (claim := i["claims"].get(pool["key"]))
    ]
    rest = max(0, span - sum(segment["bytes"] for segment in segments))
    if pool["room"] is None:
        summary = "free memory is unknown: the probe failed"
        segments.append(_segment("unknown", "unknown", rest))
    else:
        free = min(rest, max(0, pool["room"]))
        other = min(rest - free, pool["foreign"] or 0)
        whole = f"the --ram cap of {format_size(span)}" if capped else format_size(span)
        summary = f"{format_size(free)} free of {whole}"
        if other:
            segments.append(_segment("other", "other programs", other))
        if headroom := rest - free - other:
            segments.append(_segment("headroom", "headroom", headroom))
        segments.append(_segment("free", "free", free))
    return Bar(node=node, device=device, bytes=span, summary=summary, segments=segments)


def _segment(kind: SegmentKind, name: str, size_bytes: int) -> Segment:
    return Segment(kind=kind, name=name, bytes=size_bytes, size=format_size(size_bytes))


def _queued(entry: QueueStatus) -> QueueRow:
    requests, awaited = entry["requests"], entry["waiting_for"]
    count = f"{requests} request{'s' * (requests != 1)}, {format_duration(entry['waited_s'])}"
    return {**entry, "count": count, "reason": awaited and f"waiting for {awaited}"}


def _instance(instance: InstanceStatus, node: NodeStatus, pinned: bool) -> InstanceRow:
    doing, progress = _activity(instance)
    places = {gpu["key"]: f"on {_gpu_label(gpu)}" for gpu in node["gpus"]}
    places[node["ram"]["key"]] = "of unified memory" if node["unified"] else "of RAM"
    claims = instance["claims"]
    memory = ", ".join(
        f"{format_size(claims[k])} {at}" for k, at in places.items() if claims.get(k)
    )
    return {
        **instance,
        "state": "paused" if instance["pause"] == "suspended" else instance["state"],
        "doing": doing,
        "progress": progress,
        "memory": memory,
        "pinned": pinned,
    }


def _activity(instance: InstanceStatus) -> tuple[str, float | None]:
    """What the instance is doing, and its progress from 0 to 1 if that can be measured."""
    phase, spent_s = instance["phase"], instance["phase_s"]
    if instance["pause"] == "suspended":
        held = instance["running"] + instance["waiting"]
        return "its process is suspended" + (f", with {held} held up" if held else ""), None
    if phase == "starting" and (expected_s := instance["expected_start_s"]):
        doing = f"starting: {format_duration(spent_s)} of about {format_duration(expected_s)}"
        return doing, min(spent_s / expected_s, LOADING_CEILING)
    if instance["running"]:
        doing = f"{instance['running']} running"
        if instance["pause"]:
            doing += ", sharing the cores with other models"
        if instance["waiting"]:
            awaited = instance["waiting_for"]
            doing += f", {instance['waiting']} waiting" + (f" for {awaited}" if awaited else "")
        doing += "" if phase == "ready" else f", {phase}"
        done, total = instance["done_tokens"], instance["total_tokens"]
        if instance["stage"] == "prefill" and done is not None:
            if total:
                return f"{doing}, prefill {done:,} of {total:,} tokens", min(done / total, 1.0)
            return f"{doing}, prefill at {done:,} tokens", None
        return doing, None
    if phase == "ready":
        return f"idle for {format_age(instance['idle_s'])}", None
    return f"{phase} ({format_age(spent_s)})", None


def format_age(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
