"""The memory formula, shared by the planner and by the node that checks its plans."""

from collections.abc import Iterable

from fit.request import FitPolicy
from fit.snapshot import RAM, Pool


def room_bytes(pool: Pool, holdings: Iterable[tuple[int, int]], policy: FitPolicy) -> int | None:
    """The bytes that a new claim may take, given each instance's (claim, seen); None if unknown.

    What an instance has claimed but not yet taken still looks free, so it is subtracted.
    """
    if pool.free_bytes is None:
        return None
    claimed = untaken = 0
    for claim, seen in holdings:
        claimed += claim
        untaken += max(0, claim - seen)
    room = pool.free_bytes - headroom_bytes(pool, policy) - untaken
    return room if pool.limit_bytes is None else min(room, pool.limit_bytes - claimed)


def headroom_bytes(pool: Pool, policy: FitPolicy) -> int:
    return policy.ram_headroom_bytes if pool.key == RAM else policy.gpu_headroom_bytes


def capacity_bytes(pool: Pool, policy: FitPolicy) -> int:
    """The room if nothing else ran on the machine."""
    room = pool.total_bytes - headroom_bytes(pool, policy)
    return room if pool.limit_bytes is None else min(room, pool.limit_bytes)


def held_bytes(pool: Pool, claim: int, seen: int) -> int:
    """The room that stopping an instance is sure to free. Under a limit only its claim counts."""
    return seen if seen > claim and pool.limit_bytes is None else claim
