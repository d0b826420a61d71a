"""The least-recently-used baselines: a planner that knows sizes and idle times, and no demand."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from fit import plan_fit
from fit.plan import Placement, Plan, Refusal, Tier, Victim
from fit.request import FitPolicy, FitRequest
from fit.room import room_bytes
from fit.snapshot import RAM, NodeView, Pool, Resident, Snapshot
from placement.scheduler.model import PoolId
from placement.scheduler.plan_orders import pools_of

Moves = dict[str, Tier | None]
"""By instance: the tier in which it is parked, or None if it is stopped."""


@dataclass(eq=False)
class LeastRecentlyUsed:
    """Evicts the least recently used models until the newcomer fits, sparing any that it can.

    It avoids GPUs on which another model is starting, and evicts nothing for a model that can
    never fit.
    """

    drains: bool
    """Whether busy models are evicted too."""
    levels: Sequence[int] = ()
    """A victim parks at the first of these vLLM sleep levels that the RAM has room for. If there is
    none it takes the last, and the oldest parked instances are stopped."""
    most: int | None = None
    """A limit on the number of instances."""
    _sites: dict[Hashable, list[Placement] | Refusal] = field(default_factory=dict, init=False)

    def __call__(
        self, snapshot: Snapshot, request: FitRequest, policy: FitPolicy
    ) -> Plan | Refusal:
        if not request.may_evict:
            return plan_fit(snapshot, request, policy)
        usage = _PoolUsage(snapshot, policy)
        residents = usage.residents.values()
        others = (r for r in residents if r.placement.model != request.model)
        movable = sorted(
            (r for r in others if not (_fixed(r, request) or self._must_finish(r))),
            key=lambda r: (-r.idle_s, r.drain_s, r.id),
        )
        own = [r for r in residents if r.placement.model == request.model]
        own = [r for r in own if r.parked or r.id == request.replaces]
        suits = (r for r in own if r.parked and r.placement.launch.context >= request.min_context)
        parked = next(suits, None)
        sites = [parked.placement] if parked else self._free_sites(snapshot, request, policy)
        if isinstance(sites, Refusal):
            return sites
        options = []
        for placement in sites:
            short = usage.shortfall(placement, [parked] if parked else own)
            if (moves := self._clear(usage, short, movable, request)) is not None:
                stops = sum(tier is None for tier in moves.values())
                idle_s = min((usage.residents[id].idle_s for id in moves), default=inf)
                # Prefer the fewest stops, then the oldest victims, then the fewest neighbours.
                options.append(((stops, -idle_s, usage.neighbours(placement)), placement, moves))
        if not options:
            return Refusal(
                model=request.model, kind="blocked", need_bytes=0, room_bytes=0, transient=True
            )
        _, placement, moves = min(options, key=lambda option: option[0])
        if not parked:
            moves |= {resident.id: None for resident in own}
        if not (parked or moves):
            placement = _with_extras(snapshot, placement, request, policy)
        victims = [
            Victim(
                id=id,
                model=usage.residents[id].placement.model,
                park=tier is not None,
                drops_weights=tier is not None and tier.drops_weights,
            )
            for id, tier in moves.items()
        ]
        victims.sort(key=lambda victim: victim.park)
        wakes = parked.id if parked else None
        return Plan(placement=placement, victims=tuple(victims), wakes=wakes)

    def _must_finish(self, resident: Resident) -> bool:
        return resident.protected or (resident.drain_s > 0 and not self.drains)

    def _free_sites(
        self, snapshot: Snapshot, request: FitRequest, policy: FitPolicy
    ) -> list[Placement] | Refusal:
        """The places for a new instance, apart from the GPUs on which another is starting."""
        fixed = [r.id for node in snapshot.nodes for r in node.residents if _fixed(r, request)]
        sizes = frozenset((launch, seen.gpu_bytes) for launch, seen in request.measured.items())
        key = (request.model, request.min_context, sizes, *fixed, *(n.name for n in snapshot.nodes))
        if key not in self._sites:
            bare = Snapshot(nodes=tuple(_keeping(node, fixed) for node in snapshot.nodes))
            self._sites[key] = _sites(bare, replace(request, others_bytes=None), policy)
        if isinstance(sites := self._sites[key], Refusal):
            return sites
        starting = {(node.name, gpu) for node in snapshot.nodes for gpu in node.starting_s}
        return [site for site in sites if starting.isdisjoint(pools_of(site))]

    def _clear(
        self,
        usage: "_PoolUsage",
        short: Counter[PoolId],
        movable: list[Resident],
        request: FitRequest,
    ) -> Moves | None:
        """Choose victims from `movable`, oldest first. Returns None if the newcomer must wait."""
        eviction = _Eviction(usage, short)
        for resident in movable:
            if not resident.parked and eviction.lacks(pools_of(resident.placement)):
                eviction.move(resident, self._tier(eviction, resident))
        eviction.spare()
        # Stop no parked instance for room that a busy model is about to give up.
        awake = (r for r in usage.residents.values() if not (r.parked or _fixed(r, request)))
        if any(self._must_finish(r) and eviction.lacks(pools_of(r.placement)) for r in awake):
            return None
        for resident in sorted(movable, key=lambda r: not (r.parked or r.id in eviction.moves)):
            if eviction.lacks(usage.claims[resident.id]):
                eviction.move(resident, None)
        if eviction.lacks(short):
            return None
        eviction.spare()
        surplus = len(usage.residents) + 1 - self.most if self.most else 0
        for resident in movable:
            if len(eviction.moves) < surplus:
                eviction.move(resident, None)
        return eviction.moves if len(eviction.moves) >= surplus else None

    def _tier(self, eviction: "_Eviction", resident: Resident) -> Tier | None:
        tiers = {1 + tier.drops_weights: tier for tier in resident.placement.tiers}
        ram = (resident.placement.parts[0].node, RAM)
        allowed = [tiers[level] for level in self.levels if level in tiers]
        for tier in allowed[:-1]:
            if eviction.short[ram] + tier.claims[RAM] <= resident.claims[RAM]:
                return tier
        return allowed[-1] if allowed else None


class _PoolUsage:
    """Each pool's room, and each instance's claims on all of its nodes."""

    def __init__(self, snapshot: Snapshot, policy: FitPolicy) -> None:
        self.residents: dict[str, Resident] = {}
        self.claims: dict[str, dict[PoolId, int]] = {}
        self.rooms: dict[PoolId, int] = {}
        for node in snapshot.nodes:
            for resident in node.residents:
                if resident.placement.parts[0].node == node.name or resident.id not in self.claims:
                    self.residents[resident.id] = resident
                claims = self.claims.setdefault(resident.id, {})
                claims |= {(node.name, key): size for key, size in resident.claims.items()}
            for pool in (node.ram, *node.gpus):
                key = pool.key
                holdings = [(r.claims.get(key, 0), r.seen.get(key, 0)) for r in node.residents]
                self.rooms[node.name, key] = room_bytes(pool, holdings, policy) or 0

    def shortfall(self, placement: Placement, replaced: Sequence[Resident]) -> Counter[PoolId]:
        """By pool, the bytes that are lacking. They are negative where there is room to spare."""
        short: Counter[PoolId] = Counter()
        for part in placement.parts:
            for key, size in part.claims.items():
                pool = (part.node, key)
                held = sum(self.claims[resident.id].get(pool, 0) for resident in replaced)
                # A woken engine keeps the RAM that it was parked in.
                short[pool] = max(0, size - held) - self.rooms[pool]
        return short

    def neighbours(self, placement: Placement) -> int:
        pools = pools_of(placement)
        return sum(not pools.isdisjoint(claims) for claims in self.claims.values())


class _Eviction:
    """The victims chosen so far, and the bytes that each pool still lacks after them."""

    def __init__(self, usage: _PoolUsage, short: Counter[PoolId]) -> None:
        self.moves: Moves = {}
        self.short = short
        self._claims = usage.claims

    def lacks(self, pools: Mapping[PoolId, int] | frozenset[PoolId]) -> bool:
        return any(self.short[pool] > 0 for pool in pools)

    def move(self, resident: Resident, tier: Tier | None) -> None:
        if resident.id in self.moves:
            self.short.update(self._freed(resident.id))
        self.moves[resident.id] = tier
        self.short.subtract(self._freed(resident.id))

    def spare(self) -> None:
        """Take back the moves that later ones made needless, the most recently used first."""
        for id in reversed(list(self.moves)):
            freed = self._freed(id)
            if all(self.short[pool] + size <= 0 for pool, size in freed.items() if size > 0):
                self.short.update(freed)
                del self.moves[id]

    def _freed(self, id: str) -> dict[PoolId, int]:
        """The bytes that a victim's move frees, in the pools that the newcomer needs."""
        kept = tier.claims if (tier := self.moves[id]) else {}
        claims = self._claims[id].items()
        return {pool: size - kept.get(pool[1], 0) for pool, size in claims if pool in self.short}


def _fixed(resident: Resident, request: FitRequest) -> bool:
    held = resident.pinned or resident.priority > request.rules.priority
    return held and resident.id != request.replaces


def _keeping(node: NodeView, kept: Sequence[str]) -> NodeView:
    """The node with only these instances on it."""

    def pool(old: Pool) -> Pool:
        freed = sum(r.seen.get(old.key, 0) for r in node.residents if r.id not in kept)
        return old if old.free_bytes is None else replace(old, free_bytes=old.free_bytes + freed)

    residents = tuple(replace(r, protected=False) for r in node.residents if r.id in kept)
    gpus = tuple(map(pool, node.gpus))
    return replace(node, ram=pool(node.ram), gpus=gpus, residents=residents, starting_s={})


def _sites(bare: Snapshot, request: FitRequest, policy: FitPolicy) -> list[Placement] | Refusal:
    """The model's best launch, on each node and each group of its GPUs that can hold it."""
    best = plan_fit(bare, replace(request, crowded=True), policy)
    if isinstance(best, Refusal):
        return best
    first = best.placement

    def others() -> Iterator[Placement]:
        count = len(first.parts[0].gpus)
        for node in bare.nodes if len(first.parts) == 1 else ():
            for at in range(0, len(node.gpus) - count + 1, count) if count else (0,):
                part = replace(node, gpus=node.gpus[at : at + count])
                plan = plan_fit(Snapshot(nodes=(part,)), request, policy)
                if isinstance(plan, Plan) and _as_good(plan.placement, first):
                    yield plan.placement

    return list({pools_of(site): site for site in (first, *others())}.values())


def _as_good(placement: Placement, best: Placement) -> bool:
    return placement.degraded <= best.degraded and placement.offloaded <= best.offloaded


def _with_extras(
    snapshot: Snapshot, placement: Placement, request: FitRequest, policy: FitPolicy
) -> Placement:
    """If nothing is evicted, give the model the larger KV pool that Roost would give it."""
    part = placement.parts[0]
    node = next(node for node in snapshot.nodes if node.name == part.node)
    site = replace(node, gpus=tuple(gpu for gpu in node.gpus if gpu.key in part.gpus))
    plan = plan_fit(Snapshot(nodes=(site,)), replace(request, may_evict=False), policy)
    if isinstance(plan, Plan) and not placement.parts[1:] and _as_good(plan.placement, placement):
        return plan.placement
    return placement
