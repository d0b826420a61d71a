"""Renders plans and refusals as prose and as JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from fit.plan import Cost, Hold, Obstacle, Placement, Plan, Refusal, ShapeKind, Shortfall
from fit.request import FitPolicy
from fit.room import headroom_bytes, held_bytes
from fit.snapshot import RAM, NodeView, Pool, Snapshot
from fit.units import format_duration, format_size

_DEFAULT_POLICY = FitPolicy()
_NAMES_SHOWN = 8
_OBSTACLES: Mapping[Obstacle, str] = {
    "no_nodes": "no node has reported its memory yet",
    "excluded": "{}",
    "no_files": "its files are on no node that could run it; copy them there, or use hf://",
    "no_engine": "no node that could take it has {}; `roost doctor` shows what is installed",
    "no_gpu": "it is set to `device: gpu`, and no node has a GPU",
    "cpu_only_build": (
        "the cluster has GPUs, but the build of {} there is CPU-only; "
        "`roost doctor --fix` installs a GPU build"
    ),
    "gpu_only_build": "it has to run on a CPU, and the build of {} needs a GPU",
    "bad_launch": "{}",
    "prompt_too_long": "the prompt needs more tokens than its largest context ({})",
    "probe_failed": "free memory could not be read on {}; `roost doctor` there shows why",
}
_HOLDS: Mapping[Hold, str] = {
    "pinned": "pinned",
    "priority": "of higher priority",
    "protected": "protected for the moment",
    "replica": "its own replica",
    "no_eviction": "the request may not evict",
}
_SHAPES: Mapping[ShapeKind, str] = {
    "whole": "whole on one GPU",
    "split": "split over GPUs",
    "offload": "partly in RAM",
    "cpu": "on the CPU",
    "across nodes": "split across nodes",
    "wake": "woken",
}
_CAUSES = {
    "fetch_s": "fetching its files",
    "drain_s": "waiting for victims",
    "load_s": "loading",
    "slowdown_s": "slower answers",
    "context_s": "a smaller context",
    "victims_s": "the victims' reloads",
}
_MOVES = {
    "parks {}": (True, False),
    "parks {} without weights": (True, True),
    "stops {}": (False, False),
}
"""By a victim's `park` and `drops_weights`."""


def describe(outcome: Plan | Refusal) -> str:
    """The plan or refusal as one paragraph for a person."""
    return _describe_plan(outcome) if isinstance(outcome, Plan) else _describe_refusal(outcome)


def as_json(
    outcome: Plan | Refusal, snapshot: Snapshot, policy: FitPolicy = _DEFAULT_POLICY
) -> dict[str, Any]:
    """`snapshot` and `policy` are those that `outcome` was planned with."""
    nodes = {node.name: node for node in snapshot.nodes}
    if isinstance(outcome, Refusal):
        return _refusal_json(outcome, nodes, policy)
    touched = [
        node
        for node in sorted(nodes.values(), key=lambda node: node.name)
        if any(part.node == node.name for part in outcome.placement.parts)
        or {victim.id for victim in outcome.victims} & {r.id for r in node.residents}
    ]
    return {
        "outcome": "plan",
        **_plan_json(outcome, nodes),
        "message": describe(outcome),
        "runners_up": [
            {**_plan_json(other, nodes), "lost_by": _lost_by(other.cost, outcome.cost)}
            for other in outcome.runners_up
        ],
        "memory": _memory_json(touched, None if outcome.running else outcome, policy),
    }


def _shape_of(placement: Placement) -> str:
    launch = placement.launch
    if len(placement.parts) > 1:
        return _SHAPES["across nodes"]
    if not placement.offloaded:
        gpus = launch.gpu_count
        return f"split over {gpus} GPUs" if gpus > 1 else _SHAPES["whole" if gpus else "cpu"]
    if launch.cpu_offload_bytes:
        return f"with {format_size(launch.cpu_offload_bytes * launch.gpu_count)} of weights in RAM"
    experts = f" and the experts of {launch.cpu_moe} in RAM" if launch.cpu_moe else ""
    rest = experts or " and the rest in RAM"
    return f"with {sum(launch.gpu_layers)} layers on GPUs{rest}"


def _listed(names: Iterable[str]) -> str:
    every = list(dict.fromkeys(names))
    more = f" and {len(every) - _NAMES_SHOWN} more" if len(every) > _NAMES_SHOWN else ""
    return ", ".join(every[:_NAMES_SHOWN]) + more


def _ready_s(plan: Plan) -> float:
    if plan.running:
        return 0.0
    return plan.placement.wake_s if plan.wakes else plan.placement.start_s


def _describe_plan(plan: Plan) -> str:
    placement, launch = plan.placement, plan.placement.launch
    verb = "is already running" if plan.running else "wakes" if plan.wakes else "starts"
    text = (
        f"{placement.model} {verb} on "
        f"{_listed(part.node for part in placement.parts)} under {launch.engine}, "
        f"{_shape_of(placement)}, with a context of {launch.context}"
    ) + (f" in a KV pool of {launch.pool}" if launch.pool else "")
    if plan.running:
        return f"{text}."
    moves = [
        phrase.format(_listed(names))
        for phrase, how in _MOVES.items()
        if (names := [v.model for v in plan.victims if (v.park, v.drops_weights) == how])
    ]
    moved = f"It {' and '.join(moves)}" if moves else "Nothing has to move"
    return f"{text}, in about {format_duration(_ready_s(plan))}. {moved}."


def _describe_miss(miss: Shortfall) -> str:
    memory = "RAM" if all(key == RAM for _, key in miss.pools) else "GPU memory"
    return (
        f"{_SHAPES[miss.shape]} at a context of {miss.context} it needs "
        f"{format_size(miss.need_bytes)} of {memory}, and there is room for "
        f"{format_size(miss.room_bytes)} on {_listed(node for node, _ in miss.pools)}"
    )


def _describe_refusal(refusal: Refusal) -> str:
    if refusal.obstacle:
        cause = _OBSTACLES[refusal.obstacle].format(refusal.detail)
        text = f"{refusal.model} cannot be placed: {cause}."
    else:
        need, room = format_size(refusal.need_bytes), format_size(refusal.room_bytes)
        misses = [_describe_miss(miss) for miss in refusal.candidates[:1]]
        fallbacks = [m for m in refusal.candidates[1:] if m.shape in ("offload", "across nodes")]
        misses += [_describe_miss(miss) for miss in fallbacks[:1]]
        figures = "; ".join(misses) or f"it needs {need}, and there is room for {room}"
        if refusal.kind == "never":
            verdict = "does not fit beside other programs" if refusal.foreign else "can never fit"
            text = f"{refusal.model} {verdict}, even with every other model unloaded"
        else:
            holds = zip(refusal.blockers, refusal.holds, strict=True)
            blockers = _listed(f"{name} ({_HOLDS[hold]})" for name, hold in holds)
            text = f"{refusal.model} is blocked by {blockers}"
        text = f"{text}: {figures}."
    if suggestion := refusal.suggestion:
        text += f" It would fit with `{suggestion.key}: {suggestion.value}`."
    return text


def _pool_index(node: NodeView, key: str) -> int | None:
    """A GPU's number on its node; None for host RAM."""
    for position, gpu in enumerate(node.gpus):
        if gpu.key == key:
            return position if gpu.index is None else gpu.index
    return None


def _devices_json(placement: Placement, nodes: Mapping[str, NodeView]) -> list[dict[str, Any]]:
    """The bytes claimed on each device. On unified memory the whole claim is shown on the GPU."""
    devices = []
    for part in placement.parts:
        node = nodes[part.node]
        unified = part.gpus[0] if node.unified and part.gpus else None
        rows = [
            (_pool_index(node, unified or key), size) for key, size in part.claims.items() if size
        ]
        rows.sort(key=lambda row: (row[0] is None, row[0]))
        devices += [{"node": part.node, "gpu": index, "bytes": size} for index, size in rows]
    return devices


def _plan_json(plan: Plan, nodes: Mapping[str, NodeView]) -> dict[str, Any]:
    placement, launch = plan.placement, plan.placement.launch
    return {
        "model": placement.model,
        "engine": launch.engine.value,
        "shape": _shape_of(placement),
        "devices": _devices_json(placement, nodes),
        "context": launch.context,
        "pool": launch.pool_tokens,
        "offloaded": placement.offloaded,
        "degraded": placement.degraded,
        "gpu_layers": sum(launch.gpu_layers) if launch.uses_gpu else 0,
        "cpu_moe": launch.cpu_moe,
        "launch": {
            **asdict(launch),
            "engine": launch.engine.value,
            "gpu_layers": list(launch.gpu_layers),
        },
        "wakes": plan.wakes is not None,
        "victims": [victim.model for victim in plan.victims],
        "parked": [victim.model for victim in plan.victims if victim.park],
        "running": plan.running,
        "ready_in": _ready_s(plan),
        "cost": {
            "total": plan.cost_s,
            **{name.removesuffix("_s"): getattr(plan.cost, name) for name in _CAUSES},
        },
    }


def _lost_by(loser: Cost, winner: Cost) -> str:
    if loser.total_s - winner.total_s < -1e-6:
        return "a degraded shape, which a short wait avoids"
    if loser.total_s - winner.total_s < 1e-6:
        return "a tie; the winner has quieter neighbours, a tighter fit or an earlier name"
    gap_s, name = max((getattr(loser, name) - getattr(winner, name), name) for name in _CAUSES)
    return f"{format_duration(gap_s)} more for {_CAUSES[name]}"


def _refusal_json(
    refusal: Refusal, nodes: Mapping[str, NodeView], policy: FitPolicy
) -> dict[str, Any]:
    closest = dict.fromkeys(name for miss in refusal.candidates[:1] for name, _ in miss.pools)
    return {
        "outcome": "refusal",
        "model": refusal.model,
        "kind": refusal.kind,
        "need": refusal.need_bytes,
        "room": refusal.room_bytes,
        "blockers": list(refusal.blockers),
        "transient": refusal.transient,
        "foreign": refusal.foreign,
        "obstacle": refusal.obstacle,
        "message": describe(refusal),
        "suggestion": asdict(refusal.suggestion) if refusal.suggestion else None,
        "candidates": [
            {
                "shape": _SHAPES[miss.shape],
                "devices": [
                    {"node": name, "gpu": _pool_index(nodes[name], key)}
                    for name, key in miss.pools
                    if name in nodes
                ],
                "context": miss.context,
                "need": miss.need_bytes,
                "room": miss.room_bytes,
            }
            for miss in refusal.candidates
        ],
        "memory": _memory_json([nodes[name] for name in closest if name in nodes], None, policy),
    }


def _memory_json(
    nodes: Iterable[NodeView], plan: Plan | None, policy: FitPolicy
) -> list[dict[str, Any]]:
    return [
        _pool_json(node, pool, plan, policy)
        for node in nodes
        for pool in (*(() if node.unified else node.gpus), node.ram)
    ]


def _pool_json(node: NodeView, pool: Pool, plan: Plan | None, policy: FitPolicy) -> dict[str, Any]:
    """`usable` is what the models share: the pool less other programs, headroom and any limit."""
    residents = sorted(node.residents, key=lambda resident: resident.id)
    victims = {victim.id: victim for victim in plan.victims} if plan else {}
    before, after = [], []
    seen_bytes = 0

    def share(model: str, size: int, parked: bool) -> list[dict[str, Any]]:
        return [{"model": model, "bytes": size, "parked": parked}] if size else []

    for resident in residents:
        model, seen = resident.placement.model, resident.seen.get(pool.key, 0)
        size = held_bytes(pool, resident.claims.get(pool.key, 0), seen)
        seen_bytes += seen
        before += share(model, size, resident.parked)
        if (victim := victims.get(resident.id)) and victim.park:
            claims = resident.placement.parked_as(victim.drops_weights).parts[0].parked_claims or {}
            after += share(model, claims.get(pool.key, 0), True)
        elif plan and resident.id not in victims and resident.id != plan.wakes:
            after += share(model, size, resident.parked)
    if plan:
        for part in plan.placement.parts:
            if part.node == node.name:
                after += share(plan.placement.model, part.claims.get(pool.key, 0), False)
    usable = other = None
    if pool.free_bytes is not None:
        other = max(0, pool.total_bytes - pool.free_bytes - seen_bytes)
        usable = max(0, pool.free_bytes + seen_bytes - headroom_bytes(pool, policy))
        usable = usable if pool.limit_bytes is None else min(usable, pool.limit_bytes)
    return {
        "node": node.name,
        "gpu": _pool_index(node, pool.key),
        "name": pool.name,
        "total": pool.total_bytes,
        "other_programs": other,
        "usable": usable,
        "before": before,
        "after": after if plan else None,
    }
