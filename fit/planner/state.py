"""The snapshot as accounts: each pool's room, who holds the rest, and the price of moving them."""

from collections.abc import Collection
from operator import attrgetter
from typing import Final, NamedTuple

from fit.plan import Hold, Tier
from fit.planner.costs import SHORT_WAIT_S, eviction_costs
from fit.request import FitPolicy, FitRequest
from fit.room import capacity_bytes, held_bytes, room_bytes
from fit.snapshot import RAM, NodeView, Pool, Resident, Snapshot

# An outlook says who is imagined gone. Each indexes `Account.rooms`.
NOW: Final = 0
EVICTING: Final = 1
"""Every allowed victim."""
PATIENT: Final = 2
"""Those, and the residents whose protection will soon end."""
EMPTIED: Final = 3
"""Every resident."""
BARE: Final = 4
"""Every resident and every other program."""
BARE_BUT_FIXED: Final = 5
"""Everything but the residents that may never be moved for this request."""

NO_ROOM: Final = -(2**60)
IMMOVABLE_S: Final = 1e9
"""The price of a resident that may not be moved, so that a refusal names as few as it can."""


class ResidentCost:
    """One instance, with its memory on every node that it spans."""

    __slots__ = (
        "books",
        "frees",
        "hold",
        "model",
        "outlook",
        "parkings",
        "resident",
        "rough_s",
        "stop_s",
    )

    def __init__(
        self, books: "NodeState", resident: Resident, request: FitRequest, policy: FitPolicy
    ) -> None:
        self.books = books
        self.resident = resident
        self.model = resident.placement.model
        self.frees: dict[PoolState, int] = {}
        self.hold = hold = _hold(resident, request)
        self.outlook = EVICTING if hold is None else PATIENT if hold == "protected" else EMPTIED
        """The first outlook in which it is gone."""
        self.stop_s, self.parkings = eviction_costs(resident, policy)
        if self.outlook == EMPTIED:
            self.stop_s, self.parkings = IMMOVABLE_S, []
        least_s = self.stop_s
        for cost_s, _ in self.parkings:
            least_s = cost_s if cost_s < least_s else least_s
        self.rough_s = least_s + resident.drain_s

    def wait_s(self, outlook: int) -> float:
        """Until it can be moved. The patient outlooks do not count a short wait."""
        resident = self.resident
        wait_s = resident.drain_s + (resident.protected_s if resident.protected else 0.0)
        return wait_s if outlook < PATIENT or wait_s > SHORT_WAIT_S else 0.0

    def parked_frees(self, tier: Tier) -> dict["PoolState", int]:
        """What parking frees: negative in RAM that takes in the weights."""
        claims = tier.claims
        frees = {a: held - claims.get(a.pool.key, 0) for a, held in self.frees.items()}
        frees.setdefault(self.books.ram, -claims.get(RAM, 0))
        return frees


def _hold(resident: Resident, request: FitRequest) -> Hold | None:
    if resident.pinned:
        return "pinned"
    if resident.placement.model == request.model:
        return "protected" if resident.parked and resident.protected else "replica"
    if resident.priority > request.rules.priority:
        return "priority"
    if not request.may_evict:
        return "no_eviction"
    return "protected" if resident.protected else None


class PoolState:
    """One pool. `rooms` counts the instances that give way as gone in every outlook."""

    def __init__(self, books: "NodeState", pool: Pool) -> None:
        self.books = books
        self.pool = pool
        self.known = pool.free_bytes is not None
        self.claimed = self.taken = 0
        self.holders: list[ResidentCost] = []
        self.yielded = 0
        self.replicas = 0
        self.requests_per_s = self.parked_per_s = 0.0
        self.rooms: tuple[int, ...] = ()

    def close(self, policy: FitPolicy) -> None:
        freed = [0, 0, 0, 0]
        requests_per_s = 0.0
        for holder in self.holders:
            freed[holder.outlook] += holder.frees[self]
            requests_per_s += holder.resident.requests_per_s
            if holder.resident.parked:
                self.parked_per_s += holder.resident.requests_per_s
        self.requests_per_s = requests_per_s
        bare = capacity_bytes(self.pool, policy)
        room = room_bytes(self.pool, [(self.claimed, self.taken)], policy)
        now = NO_ROOM if room is None else room + self.yielded
        evicting = now + freed[EVICTING]
        patient = evicting + freed[PATIENT]
        self.rooms = (now, evicting, patient, patient + freed[EMPTIED], bare, bare - freed[EMPTIED])


class DeviceState(NamedTuple):
    """Where a launch can put layers. On unified memory, or with no GPU, the account is RAM."""

    account: PoolState
    gpu: Pool | None


class NodeState:
    """One node's accounts."""

    __slots__ = ("accounts", "gpus", "node", "ram")

    def __init__(self, node: NodeView, named: Collection[int | str] = ()) -> None:
        """With `named` GPUs, `gpus` holds just those, or none if the node lacks one of them."""
        self.node = node
        self.ram = PoolState(self, node.ram)
        self.accounts = {RAM: self.ram}
        self.gpus: list[DeviceState] = []
        for gpu in sorted(node.gpus, key=lambda gpu: (gpu.index or 0, gpu.key)):
            if not node.unified:
                self.accounts[gpu.key] = PoolState(self, gpu)
            self.gpus.append(DeviceState(self.accounts.get(gpu.key, self.ram), gpu))
        if named:
            gpus = [d for d in self.gpus if d.gpu and (d.gpu.index in named or d.gpu.key in named)]
            self.gpus = gpus if len(gpus) == len(named) else []


class ClusterState:
    """Nodes are in order of name and holders in order of id, whatever the snapshot's order."""

    def __init__(self, snapshot: Snapshot, request: FitRequest, policy: FitPolicy) -> None:
        self.books = [
            NodeState(node, request.rules.gpus)
            for node in sorted(snapshot.nodes, key=attrgetter("name"))
        ]
        self.holders: dict[str, ResidentCost] = {}
        self.yielding: dict[str, ResidentCost] = {}
        """The model's own instances that a new one displaces: `replaces`, and those parked."""
        for books in self.books:
            self._enter(books, request, policy)
        for books in self.books:
            for account in books.accounts.values():
                account.close(policy)
        self.any_protected = any(holder.outlook == PATIENT for holder in self.holders.values())

    def _enter(self, books: NodeState, request: FitRequest, policy: FitPolicy) -> None:
        accounts = books.accounts
        for resident in sorted(books.node.residents, key=attrgetter("id")):
            holder = ResidentCost(books, resident, request, policy)
            own = holder.model == request.model
            yields = own and _gives_way(resident, request)
            if yields:
                # The new instance takes over its demand. Only a cache that it still has is lost.
                dropped = resident.parked and resident.placement.parts[0].gpus
                holder.stop_s = 0.0 if dropped else resident.cache_s
            first = (self.yielding if yields else self.holders).setdefault(resident.id, holder)
            if first is not holder:
                holder = _merged(first, holder)
            for key, claim in resident.claims.items():
                if (account := accounts.get(key)) is None:
                    continue
                seen = resident.seen.get(key, 0)
                account.claimed += claim
                account.taken += seen if seen < claim else claim
                held = claim if seen <= claim else held_bytes(account.pool, claim, seen)
                holder.frees[account] = held
                if yields:
                    account.yielded += held
                else:
                    account.holders.append(holder)
                    if own:
                        account.replicas += 1


def _gives_way(resident: Resident, request: FitRequest) -> bool:
    if resident.id == request.replaces:
        return True
    only_the_replaced = request.replaces is not None and not request.may_evict
    return resident.parked and not resident.protected and not only_the_replaced


def _merged(holder: ResidentCost, share: ResidentCost) -> ResidentCost:
    """An instance on several nodes is as hard to move as its hardest share."""
    if (share.outlook, share.stop_s) > (holder.outlook, holder.stop_s):
        holder.resident, holder.hold = share.resident, share.hold
        holder.outlook, holder.stop_s, holder.rough_s = share.outlook, share.stop_s, share.rough_s
    return holder
