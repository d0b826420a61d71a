"""The cheapest residents to park or stop so that every need is met."""

from collections.abc import Iterable, Sequence
from math import inf
from operator import add, attrgetter, le, sub
from typing import NamedTuple

from fit.plan import Tier
from fit.planner.state import NOW, PoolState, ResidentCost

POOLED_SEARCH_STEPS = 30
SEARCH_STEPS = 300
"""Where a search settles for the best set so far. Its first set is the greedy one."""


class MemoryNeed(NamedTuple):
    """Bytes wanted from some accounts taken together."""

    accounts: tuple[PoolState, ...]
    size_bytes: int

    def room_bytes(self, outlook: int) -> int:
        room = 0
        for account in self.accounts:
            room += account.rooms[outlook]
        return room


class Move(NamedTuple):
    holder: ResidentCost
    tier: Tier | None
    """None if it is stopped."""
    frees: dict[PoolState, int]
    gains: tuple[int, ...]
    """`frees`, added up for each need."""
    cost_s: float
    """To its own users, and to the waiters while it parks."""
    drain_s: float


class Clearing(NamedTuple):
    moves: tuple[Move, ...] = ()
    victims_s: float = 0.0
    drain_s: float = 0.0
    """Over all waiters. Victims drain side by side and park one after another."""

    def rooms(self, accounts: Iterable[PoolState]) -> dict[PoolState, int]:
        rooms = {account: account.rooms[NOW] for account in accounts}
        for move in self.moves:
            for account, size in move.frees.items():
                if account in rooms:
                    rooms[account] += size
        return rooms


def clear(
    needs: Sequence[MemoryNeed], outlook: int, waiters: int, cutoff_s: float = inf
) -> Clearing | None:
    """None if the needs cannot be met for less than `cutoff_s`. No victim in it can be spared.

    `needs` must include the RAM of each node on which a victim may park.
    """
    deficits = tuple([need.size_bytes - need.room_bytes(NOW) for need in needs])
    if max(deficits) <= 0:
        return Clearing()
    # Pooled needs draw on many holders, and their answer is only a guide to the layers' split.
    steps = POOLED_SEARCH_STEPS if len(needs[0].accounts) > 1 else SEARCH_STEPS
    moves = _cheapest(_choices(needs, deficits, outlook, waiters), deficits, cutoff_s, steps)
    return None if moves is None else _clearing(moves, deficits, waiters)


def narrow(clearing: Clearing, needs: Sequence[MemoryNeed], waiters: int) -> Clearing:
    """A clearing that meets `needs`, less the victims that they can do without."""
    moves = [move._replace(gains=_gains(move.frees, needs)) for move in clearing.moves]
    deficits = tuple([need.size_bytes - need.room_bytes(NOW) for need in needs])
    return _clearing(moves, deficits, waiters)


def _clearing(moves: list[Move], deficits: tuple[int, ...], waiters: int) -> Clearing:
    moves = _without_spares(moves, deficits)
    parking_s = waiters * sum([move.tier.priced_park_s for move in moves if move.tier])
    drain_s = max([move.drain_s for move in moves], default=0.0) + parking_s
    victims_s = sum([move.cost_s for move in moves]) - parking_s
    return Clearing(tuple(moves), victims_s, drain_s)


def rough_cost_s(accounts: Sequence[PoolState], short_bytes: int, outlook: int) -> float:
    """About what it costs to free so much: the better of one large victim and the greedy set."""
    if short_bytes <= 0:
        return 0.0
    alone_s = inf
    small = []
    for account in accounts:
        for holder in account.holders:
            if holder.outlook <= outlook:
                size = holder.frees[account]
                cost_s = holder.rough_s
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


def cheapest_first(accounts: Sequence[PoolState], outlook: int) -> list[ResidentCost]:
    """The holders that are gone in `outlook`, by their cost for each byte on these accounts."""

    def cost_s(holder: ResidentCost) -> float:
        size = sum([holder.frees.get(account, 0) for account in accounts])
        return holder.rough_s / (size + 1)

    holders = {holder: None for account in accounts for holder in account.holders}
    return sorted([holder for holder in holders if holder.outlook <= outlook], key=cost_s)


def _choices(
    needs: Sequence[MemoryNeed], deficits: Sequence[int], outlook: int, waiters: int
) -> list[list[Move]]:
    """Each useful holder's moves, cheapest first and stopping last. The best value leads."""
    holders = {
        holder: None
        for need, deficit in zip(needs, deficits, strict=True)
        if deficit > 0
        for account in need.accounts
        for holder in account.holders
        if holder.outlook <= outlook
    }
    choices = [_moves(holder, needs, outlook, waiters) for holder in holders]
    for index, need in enumerate(needs) if any(moves[0].tier for moves in choices) else ():
        # Victims that park into RAM may need it from instances that were parked before them.
        taken = [min(0, *[move.gains[index] for move in moves]) for moves in choices]
        if sum(taken) < min(0, deficits[index]):
            for account in need.accounts:
                for holder in account.holders:
                    if holder.resident.parked and holder.outlook <= outlook:
                        if holder not in holders:
                            choices.append(_moves(holder, needs, outlook, waiters))
                        holders[holder] = None

    short = [(index, deficit) for index, deficit in enumerate(deficits) if deficit > 0]

    def price(moves: list[Move]) -> tuple[float, str]:
        least = inf
        for move in moves:
            progress = 0.0
            for index, deficit in short:
                progress += min(1, move.gains[index] / deficit)
            if progress > 0:
                least = min(least, (move.cost_s + move.drain_s) / progress)
        return least, moves[0].holder.resident.id

    choices.sort(key=price)
    return choices


def _gains(frees: dict[PoolState, int], needs: Sequence[MemoryNeed]) -> tuple[int, ...]:
    gains = [0] * len(needs)
    for account, size in frees.items():
        for index, need in enumerate(needs):
            if account in need.accounts:
                gains[index] += size
    return tuple(gains)


def _moves(
    holder: ResidentCost, needs: Sequence[MemoryNeed], outlook: int, waiters: int
) -> list[Move]:
    drain_s = waiters * holder.wait_s(outlook)
    moves = []
    for cost_s, tier in holder.parkings:
        if (cost_s := cost_s + waiters * tier.priced_park_s) <= holder.stop_s:
            frees = holder.parked_frees(tier)
            if max(gains := _gains(frees, needs)) > 0:
                moves.append(Move(holder, tier, frees, gains, cost_s, drain_s))
    moves.sort(key=attrgetter("cost_s"))
    stop = Move(holder, None, holder.frees, _gains(holder.frees, needs), holder.stop_s, drain_s)
    return [*moves, stop]


_Chain = tuple[Move, "_Chain"] | None


def _cheapest(
    choices: list[list[Move]], deficits: tuple[int, ...], cutoff_s: float, steps: int
) -> list[Move] | None:
    """Branch and bound. Stopping gains the most, so a branch that could still succeed does."""
    count = len(choices)
    main = deficits.index(max(deficits))
    # What the holders from each index on can give, at what least cost, and least cost a byte.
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
    stack: list[tuple[int, tuple[int, ...], float, float, _Chain]] = [(0, deficits, 0.0, 0.0, None)]
    while stack and steps:
        steps -= 1
        index, short, cost_s, drain_s, chain = stack.pop()
        budget_s = cutoff_s - cost_s - drain_s
        if max(short) <= 0:
            if budget_s > 0:
                best, cutoff_s = chain, cost_s + drain_s
        elif (
            least_s[index] < budget_s
            and short[main] * byte_s[index] < budget_s
            and all(map(le, short, reachable[index]))
        ):
            stack.append((index + 1, short, cost_s, drain_s, chain))
            for move in reversed(choices[index]):
                if max(map(min, move.gains, short)) > 0 or move.holder.resident.parked:
                    after = tuple(map(sub, short, move.gains))
                    wait_s = max(drain_s, move.drain_s)
                    stack.append((index + 1, after, cost_s + move.cost_s, wait_s, (move, chain)))
    if best is None:
        return None
    found = []
    while best is not None:
        found.append(best[0])
        best = best[1]
    return found


def _without_spares(moves: list[Move], deficits: tuple[int, ...]) -> list[Move]:
    """A search that settled early may hold a victim that later ones made needless."""
    short = deficits
    for move in moves:
        short = tuple(map(sub, short, move.gains))
    kept = sorted(moves, key=lambda move: (-move.cost_s, move.holder.resident.id))
    index = 0
    while index < len(kept):
        without = tuple(map(add, short, kept[index].gains))
        if max(without) <= 0:
            # Sparing one that parks gives RAM back, which may spare an earlier one.
            short, index = without, 0 if kept.pop(index).tier else index
        else:
            index += 1
    return kept
