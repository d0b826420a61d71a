"""Which of a node's busy CPU engines compute now: first tokens first, and equal time in the end.

An engine that can be paused in mid-step need not be drained for another. Under a RAM limit it also
unmaps its weights meanwhile, so models that do not fit together can all have requests in hand.
"""

from collections.abc import Callable, Collection, Sequence

from fit.snapshot import RAM
from placement.node import commands as do
from placement.node.instance import Instance, Seat

LEAST_TURN_S, MOST_TURN_S = 0.2, 5.0
TURN_PER_UNMAP = 20
"""A turn is long enough that unmapping takes a small part of it."""
HEAD_START_S = 1.0
"""How much more time than the least served engine one may get for the sake of first tokens."""
CORES_PER_SEAT = 8
"""While first tokens are awaited, one engine computes for each so many cores."""


def lendable_bytes(lender: Instance, borrower: Instance) -> int:
    """What `lender` would give back by unmapping. Only equals lend, so that the loan comes back."""
    equal = lender.order.priority == borrower.order.priority and not lender.order.pinned
    if lender is borrower or not (equal and lender.takes_turns) or lender.seat is Seat.UNMAPPED:
        return 0
    return max(0, lender.claims[RAM] - lender.unmapped_bytes)


def lacking_bytes(instance: Instance, instances: Collection[Instance]) -> int:
    """The room that it needs for a turn, beyond all that the others can lend."""
    lent = sum(lendable_bytes(other, instance) for other in instances)
    return instance.part.claims[RAM] - instance.claims[RAM] - lent


def reserved_bytes(instances: Collection[Instance]) -> int:
    """The room that no load may take, or an unmapped engine could not finish its requests."""
    unmapped = (i for i in instances if i.takes_turns and i.seat is Seat.UNMAPPED)
    return max(0, 0, *(lacking_bytes(instance, instances) for instance in unmapped))


class Timeshare:
    def __init__(self) -> None:
        self.stranded: Instance | None = None
        """One whose turn has come, and for which the others cannot lend enough."""
        self.hurried: Instance | None = None
        """The one that goes first for the sake of a first token."""
        self._now = 0.0
        self._busy: list[Instance] = []
        self._least_s = self._most_s = 0.0
        """Of the busy engines' `used_s`."""
        self._alarm_at = 0.0

    def step(
        self, now: float, instances: Collection[Instance], cores: int, room: Callable[[], int]
    ) -> list[do.NodeCommand]:
        """`room` gives the RAM that may be claimed."""
        sharers = [instance for instance in instances if instance.takes_turns]
        self._count_time(now, [instance for instance in sharers if instance.wants_turn])
        busy, self.stranded, self.hurried = self._busy, None, None
        if not sharers:
            return []

        turn_s = TURN_PER_UNMAP * max(instance.placement.park_s for instance in sharers)
        turn_s = min(max(turn_s, LEAST_TURN_S), MOST_TURN_S)
        ranks = {instance: self._rank(instance, turn_s) for instance in busy}
        line = sorted(busy, key=ranks.__getitem__)
        # An engine that hangs while it unmaps must not keep the cores idle.
        stuck = any(i.seat is Seat.UNMAPPING and now - i.seat_since > turn_s for i in sharers)
        self.hurried = line[0] if line and not (ranks[line[0]][0] or stuck) else None
        if len(busy) <= 1 and all(instance.seat is Seat.ACTIVE for instance in sharers):
            return []
        idle = sorted((i for i in sharers if i not in ranks), key=lambda i: i.requests.idle_since)
        commands = self._seat(now, line, idle, _seats(cores, len(busy)), room)
        if now >= self._alarm_at and any(instance.seat is not Seat.ACTIVE for instance in busy):
            self._alarm_at = now + turn_s / 2
            commands.append(do.SetTurnAlarm(at=self._alarm_at))
        return commands

    def alarm_rang(self) -> None:
        self._alarm_at = 0.0

    def _count_time(self, now: float, busy: list[Instance]) -> None:
        passed_s, self._now = now - self._now, now
        for instance in self._busy:
            if instance.seat is Seat.ACTIVE:
                instance.used_s += passed_s
                instance.unanswered_s += passed_s
                self._most_s = max(self._most_s, instance.used_s)
            else:  # It is not to blame for making no progress.
                requests = instance.requests
                requests.progressed_at = min(now, requests.progressed_at + passed_s)
        self._least_s = min((instance.used_s for instance in self._busy), default=self._most_s)
        for instance in busy:
            instance.used_s = max(instance.used_s, self._least_s)
            if (oldest := instance.requests.oldest_unanswered()) is not instance.unanswered:
                instance.unanswered, instance.unanswered_s = oldest, 0.0
        self._busy = busy

    def _rank(self, instance: Instance, turn_s: float) -> tuple[bool, int, bool, float, str]:
        """Those that owe a first token; then the least served, where a mapped one stays a while.

        A first token is a long way off if its request has had a turn already, or has no slot yet.
        """
        owes = instance.unanswered is not None or instance.summoned
        if owes and instance.used_s - self._least_s < max(HEAD_START_S, turn_s):
            ticket = instance.unanswered
            since = ticket.arrived_at if ticket else instance.since
            is_long = instance.unanswered_s > turn_s or bool(ticket and not ticket.admitted_at)
            return False, -instance.order.priority, is_long, since, instance.id
        mapped = instance.seat in (Seat.ACTIVE, Seat.PAUSED)
        return True, 0, False, instance.used_s - 2 * turn_s * mapped, instance.id

    def _seat(
        self,
        now: float,
        line: Sequence[Instance],
        idle: Sequence[Instance],
        seats: int,
        room: Callable[[], int],
    ) -> list[do.NodeCommand]:
        """Go down the line. Each borrows from the idle, and then from the end of the line."""
        commands: list[do.NodeCommand] = []
        hurried, lenders = self.hurried, [*idle, *reversed(line)]
        free = room() if any(instance.seat is Seat.UNMAPPED for instance in line) else 0
        coming = sum(i.claims[RAM] - i.unmapped_bytes for i in lenders if i.seat is Seat.UNMAPPING)
        for instance in line:
            if hurried and seats <= 0 and instance.order.priority <= hurried.order.priority:
                if instance.seat is Seat.ACTIVE:
                    instance.take_seat(Seat.PAUSED, now)
                    commands.append(do.PauseEngine(instance=instance.id))
                continue
            lenders.remove(instance)
            if instance.seat is Seat.UNMAPPED:
                need = instance.part.claims[RAM] - instance.claims[RAM]
                loans = _loans(instance, lenders, need - free - coming)
                if loans is None:
                    self.stranded = instance if instance is line[0] else self.stranded
                    continue
                for lender, size in loans.items():
                    coming += size
                    lender.take_seat(Seat.UNMAPPING, now)
                    commands.append(do.UnmapEngine(instance=lender.id, idle=not lender.in_use))
                fits, free = need <= free, free - need
                commands += instance.resume(now) if fits else []
            elif instance.seat is Seat.PAUSED:
                commands += instance.resume(now)
            seats -= 1
        for instance in idle:
            commands += instance.resume(now) if instance.seat is Seat.PAUSED else []
        return commands


def _seats(cores: int, busy: int) -> int:
    """Twice as many under a backlog: engines on few threads each get more done in all."""
    seats = max(1, cores // CORES_PER_SEAT)
    return min(cores, 2 * seats) if busy > 2 * seats else seats


def _loans(
    borrower: Instance, lenders: Sequence[Instance], short_bytes: int
) -> dict[Instance, int] | None:
    """The first lenders that cover the shortage; None if all together do not."""
    loans = {}
    for lender in lenders:
        unasked = short_bytes > 0 and lender.seat is not Seat.UNMAPPING
        if unasked and (size := lendable_bytes(lender, borrower)):
            loans[lender] = size
            short_bytes -= size
    return loans if short_bytes <= 0 else None
