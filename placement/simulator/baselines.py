"""The policies that Roost is compared with. Only the planner and its tuning differ."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile, takewhile

from fit import plan_fit
from fit.plan import Placement, Plan, Refusal
from fit.request import FitPolicy, FitRequest
from fit.snapshot import RAM, NodeView, Pool, Resident, Snapshot
from placement.scheduler.tuning import Planner, Tuning
from placement.simulator.lru import LeastRecentlyUsed
from placement.simulator.requests import Arrival
from placement.simulator.setting import Setting

Variants = Callable[[Setting, Sequence[Arrival]], Iterable[Setting]]
"""A policy's variants. Each is run, and the one with fewest failures, then least wait, counts."""


def _lru(setting: Setting, _: Sequence[Arrival], most: int | None = None) -> Iterator[Setting]:
    for drains in (False, True):
        yield _with_planner(LeastRecentlyUsed(drains, most=most), setting.without_parking())


def _lru_sleep(
    setting: Setting, _: Sequence[Arrival], variants: Sequence[Sequence[int]]
) -> Iterator[Setting]:
    """Each variant lists the vLLM sleep levels that a victim may take, in order of preference."""
    for levels in variants:
        for drains in (False, True):
            yield _with_planner(LeastRecentlyUsed(drains, levels), setting)


def _count_lru(setting: Setting, trace: Sequence[Arrival]) -> Iterator[Setting]:
    """LRU with a limit on the number of models: as many of the largest as there is room for."""
    requests = sorted(_requests(setting, trace), key=_weight_bytes, reverse=True)
    packed = _packed(setting.nodes, requests, setting.catalogue.policy.fit)
    fitted = {placement.model for placement in packed}
    # Count from the largest model that fits, up to the first after it that does not.
    from_largest = dropwhile(lambda request: request.model not in fitted, requests)
    most = len(list(takewhile(lambda request: request.model in fitted, from_largest)))
    return _lru(setting, trace, most=most or 1)


def _static(setting: Setting, trace: Sequence[Arrival]) -> Iterator[Setting]:
    """Preloads the models that serve the most requests of this trace, and refuses the others."""
    for per_byte in (True, False):
        requests = sorted(
            _requests(setting, trace),
            key=lambda r: -r.requests_per_s / (_weight_bytes(r) if per_byte else 1),
        )
        resident = _packed(setting.nodes, requests, setting.catalogue.policy.fit)
        only = _with_planner(_only({p.model for p in resident}), setting.without_parking())
        yield replace(only, resident=resident, parked=())


def _floor(setting: Setting, trace: Sequence[Arrival]) -> Iterator[Setting]:
    """The same processors with memory enough for every model, all loaded before the trace."""
    requests = sorted(_requests(setting, trace), key=lambda request: -request.requests_per_s)
    size_bytes = 2**50

    def unlimited(pool: Pool) -> Pool:
        return replace(pool, total_bytes=size_bytes, free_bytes=size_bytes, limit_bytes=None)

    nodes = [
        replace(n, ram=unlimited(n.ram), gpus=tuple(map(unlimited, n.gpus))) for n in setting.nodes
    ]
    resident = _packed(nodes, requests, setting.catalogue.policy.fit)
    yield replace(setting, nodes=nodes, resident=resident, parked=())


POLICIES: Mapping[str, Variants] = {
    "roost": lambda setting, _: [setting],
    "roost-no-parking": lambda setting, _: [setting.without_parking()],
    "lru-sleep": partial(_lru_sleep, variants=[(1,), (2,), (1, 2)]),
    "lru-sleep-1": partial(_lru_sleep, variants=[(1,)]),
    "lru": _lru,
    "count-lru": _count_lru,
    "static": _static,
    "floor": _floor,
}


def _only(models: set[str]) -> Planner:
    """A planner that never evicts. It caches its refusals of other models, to save time."""
    refusals: dict[str, Refusal] = {}

    def plan(snapshot: Snapshot, request: FitRequest, policy: FitPolicy) -> Plan | Refusal:
        if request.model in refusals:
            return refusals[request.model]
        outcome = plan_fit(snapshot, replace(request, may_evict=False), policy)
        if isinstance(outcome, Refusal) and request.model not in models:
            refusals[request.model] = outcome
        return outcome

    return plan


def _with_planner(planner: Planner, setting: Setting) -> Setting:
    tuning = Tuning(
        plan=planner,
        slice_per_swap=0,
        patience=0,
        by_arrival=True,
        loads_ahead=False,
        shares_ram=False,
    )
    return replace(setting, tuning=tuning)


def _weight_bytes(request: FitRequest) -> int:
    return min((shape.weight_bytes for shape in request.shapes.values()), default=1)


def _requests(setting: Setting, trace: Sequence[Arrival]) -> Iterator[FitRequest]:
    times = [arrival.time_s for arrival in trace]
    span_s = max(1.0, max(times, default=0) - min(times, default=0))
    for model, count in Counter(arrival.model for arrival in trace).items():
        yield FitRequest(
            model=model,
            shapes=setting.inspections[model].shapes,
            rules=setting.catalogue.models[model].rules,
            may_evict=False,
            requests_per_s=count / span_s,
        )


def _packed(
    nodes: Sequence[NodeView], requests: Iterable[FitRequest], policy: FitPolicy
) -> list[Placement]:
    """Place the models in order, evicting none and skipping any that no longer fits."""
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
