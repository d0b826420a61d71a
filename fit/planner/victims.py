"""Chooses the cheapest residents to park or stop so that a launch has the memory it needs."""

from collections.abc import Iterable, Sequence
from math import inf
from operator import add, attrgetter, le, sub
from typing import NamedTuple

from fit.plan import Tier
from fit.planner.state import NOW, PoolState, ResidentCost

COMBINED_SEARCH_STEPS = 30
SEARCH_STEPS = 300
"""After this many steps a search returns its best set so far. The first it finds is greedy."""


class MemoryNeed(NamedTuple):
    """Bytes needed from one pool, or from several pools combined."""

    pools: tuple[PoolState, ...]
    size_bytes: int

    def room_bytes(self, scope: int) -> int:
        room = 0
        for pool in self.pools:
            room += pool.rooms[scope]
        return room


class Move(NamedTuple):
    """Parking or stopping one resident."""

    resident: ResidentCost
    tier: Tier | None
    """None if it is stopped."""
    frees: dict[PoolState, int]
    gains: tuple[int, ...]
    """`frees`, added up for each need."""
    cost_s: float
    """The cost to the resident's own users, plus the waiters' time while it parks."""
    drain_s: float


class Eviction(NamedTuple):
    """The moves that make room for one launch, and their cost."""

    moves: tuple[Move, ...] = ()
    victims_s: float = 0.0
    drain_s: float = 0.0
    """Summed over the waiters. Victims drain side by side, and park one after another."""

    @property
    def blockers(self) -> list[ResidentCost]:
        """The victims that may not be evicted now."""
        return [move.resident for move in self.moves if move.resident.hold]

    def rooms(self, pools: Iterable[PoolState]) -> dict[PoolState, int]:
        rooms = {pool: pool.rooms[NOW] for pool in pools}
        for move in self.moves:
            for pool, size in move.frees.items():
                if pool in rooms:
                    rooms[pool] += size
        return rooms


def choose_victims(
    needs: Sequence[MemoryNeed], scope: int, waiters: int, cutoff_s: float = inf
) -> Eviction | None:
    """The cheapest eviction that meets `needs`, with no needless victim; None from `cutoff_s` up.

    `needs` must include the RAM of each node on which a victim may park.
    """
    deficits = tuple([need.size_bytes - need.room_bytes(NOW) for need in needs])
    if max(deficits) <= 0:
        return Eviction()
    # A combined need has many possible victims and is only approximate, so it gets a short search.
    steps = COMBINED_SEARCH_STEPS if len(needs[0].pools) > 1 else SEARCH_STEPS
    moves = _cheapest(_choices(needs, deficits, scope, waiters), deficits, cutoff_s, steps)
    return None if moves is None else _eviction(moves, deficits, waiters)


def trim_victims(eviction: Eviction, needs: Sequence[MemoryNeed], waiters: int) -> Eviction:
    """Drops from an eviction the victims that `needs` can be met without."""
    moves = [move._replace(gains=_gains(move.frees, needs)) for move in eviction.moves]
    deficits = tuple([need.size_bytes - need.room_bytes(NOW) for need in needs])
    return _eviction(moves, deficits, waiters)


def _eviction(moves: list[Move], deficits: tuple[int, ...], waiters: int) -> Eviction:
    moves = _without_spares(moves, deficits)
    parking_s = waiters * sum([move.tier.priced_park_s for move in moves if move.tier])
    drain_s = max([move.drain_s for move in moves], default=0.0) + parking_s
    victims_s = sum([move.cost_s for move in moves]) - parking_s
    return Eviction(tuple(moves), victims_s, drain_s)


def approx_cost_s(pools: Sequence[PoolState], short_bytes: int, scope: int) -> float:
    """Roughly what freeing `short_bytes` costs: one large victim or a greedy set of small ones."""
    if short_bytes <= 0:
        return 0.0
    alone_s = inf
    small = []
    for pool in pools:
        for resident in pool.residents:
            if resident.scope <= scope:
                size = resident.frees[pool]
                cost_s = resident.approx_s
                if size < short_bytes:
                    small.append((cost_s / (size + 1), cost_s, size))
                elif cost_s < alone_s:
                    alone_s = cost_s
    total_s = 0.0
    for _, cost_s, size in sorted(small):
        total_s += cost_s
        short_bytes -= size
        if short_bytes <= 0:
            return min(total_s, alone_s)
    return alone_s


def cheapest_first(pools: Sequence[PoolState], scope: int) -> list[ResidentCost]:
    """The residents within the scope, sorted by their cost for each byte freed in these pools."""

    def cost_s(resident: ResidentCost) -> float:
        size = sum([resident.frees.get(pool, 0) for pool in pools])
        return resident.approx_s / (size + 1)

    residents = {resident: None for pool in pools for resident in pool.residents}
    return sorted([resident for resident in residents if resident.scope <= scope], key=cost_s)


def _choices(
    needs: Sequence[MemoryNeed], deficits: Sequence[int], scope: int, waiters: int
) -> list[list[Move]]:
    """Each useful resident's moves, with stopping last. Residents are sorted by value for cost."""
    residents = {
        resident: None
        for need, deficit in zip(needs, deficits, strict=True)
        if deficit > 0
        for pool in need.pools
        for resident in pool.residents
        if resident.scope <= scope
    }
    choices = [_moves(resident, needs, scope, waiters) for resident in residents]
    for index, need in enumerate(needs) if any(moves[0].tier for moves in choices) else ():
        # A victim that parks needs RAM, which may have to come from stopping parked instances.
        taken = [min(0, *[move.gains[index] for move in moves]) for moves in choices]
        if sum(taken) < min(0, deficits[index]):
            for pool in need.pools:
                for resident in pool.residents:
                    usable = resident.view.parked and resident.scope <= scope
                    if usable and resident not in residents:
                        choices.append(_moves(resident, needs, scope, waiters))
                        residents[resident] = None

    short = [(index, deficit) for index, deficit in enumerate(deficits) if deficit > 0]

    def price(moves: list[Move]) -> tuple[float, str]:
        least = inf
        for move in moves:
            progress = 0.0
            for index, deficit in short:
                progress += min(1, move.gains[index] / deficit)
            if progress > 0:
                least = min(least, (move.cost_s + move.drain_s) / progress)
        return least, moves[0].resident.view.id

    choices.sort(key=price)
    return choices


def _gains(frees: dict[PoolState, int], needs: Sequence[MemoryNeed]) -> tuple[int, ...]:
    gains = [0] * len(needs)
    for pool, size in frees.items():
        for index, need in enumerate(needs):
            if pool in need.pools:
                gains[index] += size
    return tuple(gains)


def _moves(
    resident: ResidentCost, needs: Sequence[MemoryNeed], scope: int, waiters: int
) -> list[Move]:
    drain_s = waiters * resident.wait_s(scope)
    moves = []
    for cost_s, tier in resident.park_costs:
        if (cost_s := cost_s + waiters * tier.priced_park_s) <= resident.stop_s:
            frees = resident.parked_frees(tier)
            if max(gains := _gains(frees, needs)) > 0:
                moves.append(Move(resident, tier, frees, gains, cost_s, drain_s))
    moves.sort(key=attrgetter("cost_s"))
    gains = _gains(resident.frees, needs)
    return [*moves, Move(resident, None, resident.frees, gains, resident.stop_s, drain_s)]


def _cheapest(
    choices: list[list[Move]], deficits: tuple[int, ...], cutoff_s: float, steps: int
) -> list[Move] | None:
    """Branch and bound over the residents. Stopping frees the most, so it gives the bounds."""
    count = len(choices)
    main = deficits.index(max(deficits))
    # For the residents from each index on: the most they free, their least cost, and that per byte.
    reachable = [(0,) * len(deficits)] * (count + 1)
    least_s = [inf] * (count + 1)
    byte_s = [inf] * (count + 1)
    for index in reversed(range(count)):
        moves = choices[index]
        reachable[index] = tuple(map(add, reachable[index + 1], moves[-1].gains))
        least_s[index] = min(least_s[index + 1], moves[0].cost_s)
        byte_s[index] = min(byte_s[index + 1], moves[0].cost_s / max(1, moves[-1].gains[main]))

    best = None
    steps += 3 * count
    stack: list[tuple[int, tuple[int, ...], float, float, tuple[Move, ...]]]
    stack = [(0, deficits, 0.0, 0.0, ())]
    while stack and steps:
        steps -= 1
        index, short, cost_s, drain_s, moved = stack.pop()
        budget_s = cutoff_s - cost_s - drain_s
        if max(short) <= 0:
            if budget_s > 0:
                best, cutoff_s = moved, cost_s + drain_s
        elif (
            least_s[index] < budget_s
            and short[main] * byte_s[index] < budget_s
            and all(map(le, short, reachable[index]))
        ):
            stack.append((index + 1, short, cost_s, drain_s, moved))
            for move in reversed(choices[index]):
                if max(map(min, move.gains, short)) > 0 or move.resident.view.parked:
                    after = tuple(map(sub, short, move.gains))
                    wait_s = max(drain_s, move.drain_s)
                    stack.append((index + 1, after, cost_s + move.cost_s, wait_s, (move, *moved)))
    return None if best is None else list(best)


def _without_spares(moves: list[Move], deficits: tuple[int, ...]) -> list[Move]:
    """Drops victims that later ones made needless, which a search that was cut short may leave."""
    short = deficits
    for move in moves:
        short = tuple(map(sub, short, move.gains))
    kept = sorted(moves, key=lambda move: (-move.cost_s, move.resident.view.id))
    index = 0
    while index < len(kept):
        without = tuple(map(add, short, kept[index].gains))
        if max(without) <= 0:
            # Sparing a victim that parks returns RAM, so the earlier victims are checked again.
            short, index = without, 0 if kept.pop(index).tier else index
        else:
            index += 1
    return kept
