"""The planner's working copy of a snapshot: each pool's room, and each resident's eviction cost.

Each class here keeps the snapshot's own record as `view`.
"""

from collections.abc import Collection
from operator import attrgetter
from typing import Final, NamedTuple

from fit.plan import Hold, Tier
from fit.planner.costs import SHORT_WAIT_S, eviction_costs
from fit.request import FitPolicy, FitRequest
from fit.room import capacity_bytes, held_bytes, room_bytes
from fit.snapshot import RAM, NodeView, Pool, Resident, Snapshot

# An eviction scope says whose memory counts as freed. Each is an index into `PoolState.rooms`.
NOW: Final = 0
"""Nobody's."""
EVICTING: Final = 1
"""That of the residents that may be evicted now."""
AFTER_WAIT: Final = 2
"""Also that of the residents that are protected for the moment."""
EMPTIED: Final = 3
"""That of every resident."""
BARE: Final = 4
"""That of every resident and every other program."""
BARE_BUT_FIXED: Final = 5
"""As BARE, except for the residents that may never be moved for this request."""

NO_ROOM: Final = -(2**60)
IMMOVABLE_S: Final = 1e9
"""The price of a resident that may not be moved, so that a refusal names as few as it can."""


class ResidentCost:
    """What evicting one instance costs, and what it frees on every node that it spans."""

    __slots__ = (
        "approx_s",
        "frees",
        "hold",
        "model",
        "node",
        "park_costs",
        "scope",
        "stop_s",
        "view",
    )

    def __init__(
        self, node: "NodeState", view: Resident, request: FitRequest, policy: FitPolicy
    ) -> None:
        self.node = node
        self.view = view
        self.model = view.placement.model
        self.frees: dict[PoolState, int] = {}
        self.hold = hold = _hold(view, request)
        self.scope = EVICTING if hold is None else AFTER_WAIT if hold == "protected" else EMPTIED
        """The narrowest eviction scope that includes it."""
        self.stop_s, self.park_costs = eviction_costs(view, policy)
        if self.scope == EMPTIED:
            self.stop_s, self.park_costs = IMMOVABLE_S, []
        least_s = self.stop_s
        for cost_s, _ in self.park_costs:
            least_s = cost_s if cost_s < least_s else least_s
        self.approx_s = least_s + view.drain_s

    def wait_s(self, scope: int) -> float:
        """The time until it can be evicted. From AFTER_WAIT on, a short wait counts as none."""
        view = self.view
        wait_s = view.drain_s + (view.protected_s if view.protected else 0.0)
        return wait_s if scope < AFTER_WAIT or wait_s > SHORT_WAIT_S else 0.0

    def parked_frees(self, tier: Tier) -> dict["PoolState", int]:
        """The bytes that parking frees in each pool; negative for RAM that takes in the weights."""
        claims = tier.claims
        frees = {p: held - claims.get(p.view.key, 0) for p, held in self.frees.items()}
        frees.setdefault(self.node.ram, -claims.get(RAM, 0))
        return frees


def _hold(view: Resident, request: FitRequest) -> Hold | None:
    if view.pinned:
        return "pinned"
    if view.placement.model == request.model:
        return "protected" if view.parked and view.protected else "replica"
    if view.priority > request.rules.priority:
        return "priority"
    if not request.may_evict:
        return "no_eviction"
    return "protected" if view.protected else None


class PoolState:
    """One pool's room in each eviction scope. `ClusterState.displaced` count as gone in all."""

    def __init__(self, node: "NodeState", view: Pool) -> None:
        self.node = node
        self.view = view
        self.known = view.free_bytes is not None
        self.claimed = self.taken = 0
        """The residents' claims, and the part of those that they were seen to hold."""
        self.residents: list[ResidentCost] = []
        self.displaced_bytes = 0
        self.replicas = 0
        self.requests_per_s = self.parked_per_s = 0.0
        """The traffic of all the residents, and of those that are parked."""
        self.rooms: tuple[int, ...] = ()

    def compute_rooms(self, policy: FitPolicy) -> None:
        freed = [0, 0, 0, 0]
        for resident in self.residents:
            freed[resident.scope] += resident.frees[self]
            self.requests_per_s += resident.view.requests_per_s
            if resident.view.parked:
                self.parked_per_s += resident.view.requests_per_s
        bare = capacity_bytes(self.view, policy)
        room = room_bytes(self.view, [(self.claimed, self.taken)], policy)
        now = NO_ROOM if room is None else room + self.displaced_bytes
        evicting = now + freed[EVICTING]
        waited = evicting + freed[AFTER_WAIT]
        self.rooms = (now, evicting, waited, waited + freed[EMPTIED], bare, bare - freed[EMPTIED])


class DeviceState(NamedTuple):
    """A device that can hold layers. On unified memory, or with no GPU, its pool is RAM."""

    pool: PoolState
    gpu: Pool | None


class NodeState:
    """One node's pools and devices."""

    __slots__ = ("gpus", "pools", "ram", "view")

    def __init__(self, view: NodeView, named: Collection[int | str] = ()) -> None:
        """With `named` GPUs, `gpus` holds just those, or none if the node lacks one of them."""
        self.view = view
        self.ram = PoolState(self, view.ram)
        self.pools = {RAM: self.ram}
        self.gpus: list[DeviceState] = []
        for gpu in sorted(view.gpus, key=lambda gpu: (gpu.index or 0, gpu.key)):
            if not view.unified:
                self.pools[gpu.key] = PoolState(self, gpu)
            self.gpus.append(DeviceState(self.pools.get(gpu.key, self.ram), gpu))
        if named:
            gpus = [d for d in self.gpus if d.gpu and (d.gpu.index in named or d.gpu.key in named)]
            self.gpus = gpus if len(gpus) == len(named) else []


class ClusterState:
    """Every node and resident, sorted by name and id so that the snapshot's order has no effect."""

    def __init__(self, snapshot: Snapshot, request: FitRequest, policy: FitPolicy) -> None:
        self.nodes = [
            NodeState(view, request.rules.gpus)
            for view in sorted(snapshot.nodes, key=attrgetter("name"))
        ]
        self.residents: dict[str, ResidentCost] = {}
        self.displaced: dict[str, ResidentCost] = {}
        """The model's own instances that a new one displaces: `replaces`, and those parked."""
        for node in self.nodes:
            self._add_residents(node, request, policy)
        for node in self.nodes:
            for pool in node.pools.values():
                pool.compute_rooms(policy)
        self.any_protected = any(each.scope == AFTER_WAIT for each in self.residents.values())

    def _add_residents(self, node: NodeState, request: FitRequest, policy: FitPolicy) -> None:
        pools = node.pools
        for view in sorted(node.view.residents, key=attrgetter("id")):
            resident = ResidentCost(node, view, request, policy)
            own = resident.model == request.model
            displaced = own and _is_displaced(view, request)
            if displaced:
                # The new instance takes over its requests, so only its prompt cache can be lost.
                dropped = view.parked and view.placement.parts[0].gpus
                resident.stop_s = 0.0 if dropped else view.cache_s
            first = (self.displaced if displaced else self.residents).setdefault(view.id, resident)
            if first is not resident:
                resident = _merged(first, resident)
            for key, claim in view.claims.items():
                if (pool := pools.get(key)) is None:
                    continue
                seen = view.seen.get(key, 0)
                pool.claimed += claim
                pool.taken += seen if seen < claim else claim
                held = claim if seen <= claim else held_bytes(pool.view, claim, seen)
                resident.frees[pool] = held
                if displaced:
                    pool.displaced_bytes += held
                else:
                    pool.residents.append(resident)
                    if own:
                        pool.replicas += 1


def _is_displaced(view: Resident, request: FitRequest) -> bool:
    if view.id == request.replaces:
        return True
    only_the_replaced = request.replaces is not None and not request.may_evict
    return view.parked and not view.protected and not only_the_replaced


def _merged(resident: ResidentCost, share: ResidentCost) -> ResidentCost:
    """An instance that spans nodes is as hard to evict as its hardest part."""
    if (share.scope, share.stop_s) > (resident.scope, resident.stop_s):
        resident.view, resident.hold = share.view, share.hold
        resident.scope = share.scope
        resident.stop_s, resident.approx_s = share.stop_s, share.approx_s
    return resident
