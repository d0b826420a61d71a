"""The policies that Roost is compared with. All share its node machine, estimates and shapes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from fit import plan_fit
from fit.plan import Cost, Placement, Plan, Refusal, Victim
from fit.request import FitPolicy, FitRequest
from fit.room import room_bytes
from fit.snapshot import RAM, NodeView, Pool, Resident, Snapshot
from placement.scheduler.tactics import Planner, Tactics
from placement.simulator.requests import Arrival
from placement.simulator.world import Setting

Variants = Callable[[Setting, Sequence[Arrival]], Iterable[Setting]]
"""A policy's forms. Each is run, and the best result stands for the policy."""


def _roost(setting: Setting, _: Sequence[Arrival]) -> Iterator[Setting]:
    yield setting


def _roost_unparked(setting: Setting, _: Sequence[Arrival]) -> Iterator[Setting]:
    yield _without_parking(setting)


def _lru(setting: Setting, _: Sequence[Arrival], most: int | None = None) -> Iterator[Setting]:
    for drains in (False, True):
        yield _run_by(LeastRecentlyUsed(drains, most), setting)


def _count_lru(setting: Setting, trace: Sequence[Arrival]) -> Iterator[Setting]:
    """The limit is the most models that always fit: as many of the largest as there is room for."""
    requests = sorted(_requests(setting, trace), key=_weight_bytes, reverse=True)
    packed = _packed(setting.nodes, requests, setting.catalogue.policy.fit)
    fitted = {placement.model for placement in packed}
    # A model that fits nowhere does not end the count.
    leading = "".join("1" if request.model in fitted else " " for request in requests).split()
    return _lru(setting, trace, most=len(leading[0]) if leading else 1)


def _static(setting: Setting, trace: Sequence[Arrival]) -> Iterator[Setting]:
    """Knowing the trace, it loads what serves the most requests. The other models are refused."""
    for per_byte in (True, False):
        requests = sorted(
            _requests(setting, trace),
            key=lambda r: -r.requests_per_s / (_weight_bytes(r) if per_byte else 1),
        )
        resident = _packed(setting.nodes, requests, setting.catalogue.policy.fit)
        yield replace(
            _run_by(_only({p.model for p in resident}), setting), resident=resident, parked=()
        )


def _floor(setting: Setting, trace: Sequence[Arrival]) -> Iterator[Setting]:
    """The same processors with memory enough for every model, all loaded before the trace."""
    requests = sorted(_requests(setting, trace), key=lambda request: -request.requests_per_s)
    size_bytes = 2**50

    def vast(pool: Pool) -> Pool:
        return replace(pool, total_bytes=size_bytes, free_bytes=size_bytes, limit_bytes=None)

    nodes = [replace(n, ram=vast(n.ram), gpus=tuple(map(vast, n.gpus))) for n in setting.nodes]
    resident = _packed(nodes, requests, setting.catalogue.policy.fit)
    yield replace(setting, nodes=nodes, resident=resident, parked=())


POLICIES: Mapping[str, Variants] = {
    "roost": _roost,
    "roost-no-parking": _roost_unparked,
    "lru": _lru,
    "count-lru": _count_lru,
    "static": _static,
    "floor": _floor,
}


class LeastRecentlyUsed:
    """Stops the least recently used models until the newcomer fits, sparing any that it can.

    It groups requests by model, lets a load serve those who waited for it, starts on a GPU that
    is not already starting another, and evicts nothing for a model that can never fit.
    """

    def __init__(self, drains: bool, most: int | None) -> None:
        """With `drains`, a busy model gives way too. `most` limits the instances in the cluster."""
        self._drains = drains
        self._most = most
        self._alone: dict[tuple[str, tuple[str, ...]], Plan | Refusal] = {}

    def __call__(
        self, snapshot: Snapshot, request: FitRequest, policy: FitPolicy
    ) -> Plan | Refusal:
        residents = {r.id: r for node in reversed(snapshot.nodes) for r in node.residents}
        key = (request.model, tuple(node.name for node in snapshot.nodes))
        if key not in self._alone or request.min_context:
            self._alone[key] = plan_fit(_without(snapshot, residents), request, policy)
        alone = self._alone[key]
        allowed = plan_fit(_unprotected(snapshot), request, policy) if _fixed(snapshot) else alone
        if not isinstance(alone, Plan) or not isinstance(allowed, Plan):
            return allowed
        launch = allowed.placement.launch
        rules = replace(request.rules, context_min=launch.context, context_max=launch.context)
        whole = replace(request, rules=rules, may_evict=False)
        oldest_first = sorted(
            (r for r in residents.values() if request.may_evict and self._may_go(r, request)),
            key=lambda r: (-r.idle_s, r.drain_s, r.id),
        )
        least = max(0, len(residents) + 1 - self._most) if self._most else 0
        plans: dict[int, Plan] = {}

        def fits_without(count: int) -> bool:
            rest = _without(snapshot, {r.id: r for r in oldest_first[:count]}, busy_gpus=True)
            if not _may_hold(rest, allowed.placement, policy):
                return False
            plan = plan_fit(rest, whole, policy)
            if isinstance(plan, Plan) and _as_good(plan.placement, allowed.placement):
                plans[count] = plan
            return count in plans

        counts = range(least, len(oldest_first) + 1)
        if not counts or not fits_without(counts[-1]):
            return Refusal(
                model=request.model, kind="blocked", need_bytes=0, room_bytes=0, transient=True
            )
        count = counts[bisect_left(counts, True, key=fits_without)]
        plan = plans[count]
        victims = _needed(snapshot, plan.placement, oldest_first[:count], least, policy)
        stops = tuple(Victim(id=r.id, model=r.placement.model, park=False) for r in victims)
        return Plan(placement=plan.placement, victims=plan.victims + stops, cost=Cost())

    def _may_go(self, resident: Resident, request: FitRequest) -> bool:
        if resident.pinned or resident.protected or resident.priority > request.rules.priority:
            return False
        return resident.placement.model != request.model and (self._drains or not resident.drain_s)


def _may_hold(snapshot: Snapshot, best: Placement, policy: FitPolicy) -> bool:
    """A quick test that spares the planner most of its refusals."""
    part = best.parts[0]
    if (
        len(best.parts) > 1
        or len(part.gpus) != 1
        or best.offloaded
        or part.gpus[0] not in part.claims
    ):
        return True
    rooms = (_room(node, gpu, policy) for node in snapshot.nodes for gpu in node.gpus)
    return max(rooms, default=0) >= 0.9 * part.claims[part.gpus[0]]


def _fixed(snapshot: Snapshot) -> bool:
    return any(r.pinned or r.priority for node in snapshot.nodes for r in node.residents)


def _as_good(placement: Placement, best: Placement) -> bool:
    return placement.launch.gpu_count <= best.launch.gpu_count and (
        best.offloaded or not placement.offloaded
    )


def _unprotected(snapshot: Snapshot) -> Snapshot:
    nodes = (
        replace(node, residents=tuple(replace(r, protected=False) for r in node.residents))
        for node in snapshot.nodes
    )
    return Snapshot(nodes=tuple(nodes))


def _without(snapshot: Snapshot, gone: Mapping[str, Resident], busy_gpus: bool = False) -> Snapshot:
    """With `busy_gpus`, a GPU on which another model is starting has no room."""

    def cleared(node: NodeView) -> NodeView:
        def pool(old: Pool) -> Pool:
            if busy_gpus and old.key in node.starting_s:
                return replace(old, free_bytes=0)
            freed = sum(r.seen.get(old.key, 0) for r in node.residents if r.id in gone)
            return (
                old if old.free_bytes is None else replace(old, free_bytes=old.free_bytes + freed)
            )

        residents = tuple(r for r in node.residents if r.id not in gone)
        return replace(
            node, ram=pool(node.ram), gpus=tuple(map(pool, node.gpus)), residents=residents
        )

    return Snapshot(nodes=tuple(map(cleared, snapshot.nodes)))


def _needed(
    snapshot: Snapshot, placement: Placement, victims: list[Resident], least: int, policy: FitPolicy
) -> list[Resident]:
    """Spare the most recent of the victims wherever the placement fits all the same."""
    claims = {part.node: part.claims for part in placement.parts}
    for victim in reversed(list(victims)):
        others = {r.id: r for r in victims if r is not victim}
        if len(others) >= least and all(
            _room(node, pool, policy) >= size
            for node in _without(snapshot, others).nodes
            for pool in (node.ram, *node.gpus)
            if (size := claims.get(node.name, {}).get(pool.key))
        ):
            victims = list(others.values())
    return victims


def _room(node: NodeView, pool: Pool, policy: FitPolicy) -> int:
    holdings = [(r.claims.get(pool.key, 0), r.seen.get(pool.key, 0)) for r in node.residents]
    return room_bytes(pool, holdings, policy) or 0


def _only(models: set[str]) -> Planner:
    refusals: dict[str, Refusal] = {}

    def plan(snapshot: Snapshot, request: FitRequest, policy: FitPolicy) -> Plan | Refusal:
        if request.model in refusals:
            return refusals[request.model]
        outcome = plan_fit(snapshot, replace(request, may_evict=False), policy)
        if isinstance(outcome, Refusal) and request.model not in models:
            refusals[request.model] = outcome
        return outcome

    return plan


def _run_by(planner: Planner, setting: Setting) -> Setting:
    tactics = Tactics(plan=planner, turn_per_swap=0, patience=0, by_arrival=True, loads_ahead=False)
    nodes = [
        replace(node, engines={e: replace(a, parks_on_cpu=False) for e, a in node.engines.items()})
        for node in setting.nodes
    ]
    return replace(_without_parking(setting), nodes=nodes, tactics=tactics)


def _without_parking(setting: Setting) -> Setting:
    catalogue = setting.catalogue
    policy = type(catalogue.policy)(**catalogue.policy.model_dump() | {"parking": False})
    return replace(setting, catalogue=catalogue.model_copy(update={"policy": policy}))


def _weight_bytes(request: FitRequest) -> int:
    return min((shape.weight_bytes for shape in request.shapes.values()), default=1)


def _requests(setting: Setting, trace: Sequence[Arrival]) -> Iterator[FitRequest]:
    times = [arrival.time_s for arrival in trace]
    span_s = max(1.0, max(times, default=0) - min(times, default=0))
    for model, count in Counter(arrival.model for arrival in trace).items():
        if not isinstance(inspection := setting.inspections[model], str):
            yield FitRequest(
                model=model,
                shapes=inspection.shapes,
                rules=setting.catalogue.models[model].rules,
                may_evict=False,
                requests_per_s=count / span_s,
            )


def _packed(
    nodes: Sequence[NodeView], requests: Iterable[FitRequest], policy: FitPolicy
) -> list[Placement]:
    """Place each that still fits without an offload that it could do without."""
    views = {node.name: node for node in nodes}
    placements = []
    for request in requests:
        plan = plan_fit(Snapshot(nodes=tuple(views.values())), request, policy)
        if not isinstance(plan, Plan):
            continue
        placements.append(plan.placement)
        for part in plan.placement.parts:
            resident = Resident(
                id=request.model,
                placement=plan.placement,
                claims={RAM: 0, **part.claims},
                pinned=True,
                requests_per_s=request.requests_per_s,
            )
            node = views[part.node]
            views[part.node] = replace(node, residents=(*node.residents, resident))
    return placements
