"""A set of devices, and the best launch that given room on them allows."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import le
from typing import NamedTuple

from fit.launch import Frame, Step
from fit.plan import ShapeKind
from fit.planner.sizing import Sized, Sizer
from fit.planner.state import DeviceState, NodeState, PoolState
from fit.planner.victims import MemoryNeed
from fit.snapshot import Speeds
from fit.speed import Machine, machine_of

Rooms = Mapping[PoolState, int]


class Fitting(NamedTuple):
    """A launch on devices in order, with what it claims."""

    grade: int
    sized: Sized
    devices: Sequence[DeviceState]
    claims: dict[PoolState, int]

    def needs(self) -> list[MemoryNeed]:
        return [MemoryNeed((account,), size) for account, size in self.claims.items()]


class DeviceSet:
    """Its launches have grades: 0 is the best, and each later one needs less of the devices.

    With `offload` the grades move weights to RAM; without, they shrink the context.
    """

    def __init__(
        self,
        sizer: Sizer,
        hosts: Sequence[NodeState],
        devices: Sequence[DeviceState],
        frame: Frame,
        offload: Sequence[Step] | None = None,
    ) -> None:
        self.sizer = sizer
        self.hosts = hosts
        """The first takes the requests."""
        self.devices = devices
        self.frame = frame
        self.offload = offload
        self.grades = sizer.contexts if offload is None else len(offload)
        self._pooled = tuple([device.account for device in devices])
        self._evens: dict[int, Sized] = {}
        self.accounts = {*self._pooled, *[books.ram for books in hosts]}

    @property
    def kind(self) -> ShapeKind:
        if len(self.hosts) > 1:
            return "across nodes"
        if self.offload is not None:
            return "offload"
        return "split" if len(self.devices) > 1 else "whole" if self.devices else "cpu"

    @property
    def speeds(self) -> Speeds | None:
        return self.hosts[0].node.engines[self.sizer.engine].speeds

    def machine(self) -> Machine:
        gpus = [device.gpu for device in self.devices if device.gpu]
        return machine_of(self.hosts[0].node, gpus, len(self.hosts))

    def rooms(self, outlook: int) -> Rooms:
        return {account: account.rooms[outlook] for account in self.accounts}

    def step(self, grade: int) -> Step:
        if self.offload is None:
            return self.sizer.whole_step(grade, self.frame)
        return self.offload[grade]

    def even(self, grade: int) -> Sized:
        if (sized := self._evens.get(grade)) is None:
            sized = self._evens[grade] = self.sizer.size(self.step(grade), self.frame)
        return sized

    def needs(self, grade: int) -> list[MemoryNeed]:
        """Exact for one stage. Several stages pool their need, whoever ends up with which layer."""
        sized = self.even(grade)
        if self.frame.stages <= 1:
            return self._fitting(grade, sized, self.devices).needs()
        needs = [MemoryNeed((ram,), size) for ram, size in self._host_claims(sized).items()]
        return [MemoryNeed(self._pooled, sum(sized.device_bytes)), *needs]

    def best(self, rooms: Rooms, grade: int | None = None) -> Fitting | None:
        """`grade` is `first_grade(rooms)`, for a caller that has it."""
        grade = self.first_grade(rooms) if grade is None else grade
        if grade == self.grades:
            return None
        fitting = self._arrange(grade, rooms)
        if fitting is None:
            # The pooled room is enough, but whole layers do not fill it.
            later = range(grade + 1, self.grades)
            found = bisect_left(later, True, key=lambda g: self._arrange(g, rooms) is not None)
            fitting = self._arrange(later[found], rooms) if found < len(later) else None
        if fitting is None or any(size > rooms[a] for a, size in fitting.claims.items()):
            return None
        return fitting

    def first_grade(self, rooms: Rooms) -> int:
        """The best grade for which the devices have room between them; `grades` if none."""
        if self.grades and self._may_fit(0, rooms):
            return 0
        if self.grades <= 1 or not self._may_fit(self.grades - 1, rooms):
            return self.grades
        return bisect_left(range(self.grades), True, 1, key=lambda g: self._may_fit(g, rooms))

    def last_grade_in_ram(self, rooms: Rooms) -> int:
        """The furthest offload that the first node's RAM can take; -1 if none."""
        room = rooms[self.hosts[0].ram]
        return bisect_right(range(self.grades), room, key=lambda g: self.even(g).host_bytes) - 1

    def _may_fit(self, grade: int, rooms: Rooms) -> bool:
        sized = self.even(grade)
        sizes = sized.device_bytes
        if self.frame.stages > 1:
            fits = sum(sizes) <= sum(map(rooms.__getitem__, self._pooled))
        else:
            fits = all(map(le, sizes, map(rooms.__getitem__, self._pooled)))
        # An offload needs more RAM at each grade, so its RAM is judged afterwards.
        if not fits or self.offload is not None:
            return fits
        ram = self.hosts[0].ram
        shared = sizes[0] if self._pooled == (ram,) else 0
        return sized.host_bytes + shared <= rooms[ram]

    def _arrange(self, grade: int, rooms: Rooms) -> Fitting | None:
        even = self.even(grade)
        if self.frame.stages <= 1:
            return self._fitting(grade, even, self.devices)
        hosts = self._host_claims(even)
        devices = self.devices
        if len(self.hosts) == 1:
            # The roomiest GPU comes last, with the output layer.
            devices = sorted(devices, key=lambda device: rooms[device.account])
        spare = [rooms[account] - hosts.get(account, 0) for account, _ in devices]
        width = self.frame.tensor_parallel
        stage_rooms = [min(spare[at : at + width]) for at in range(0, len(spare), width)]
        step = self.step(grade)
        sized = self._share_out(step, even, stage_rooms)
        if sized is None and (step.cpu_moe or grade == self.grades - 1):
            sized = self._fill_in_turn(step, stage_rooms)
        return None if sized is None else self._fitting(grade, sized, devices)

    def _fitted(self, step: Step, layers: Sequence[int], rooms: list[int]) -> Sized | None:
        sized = self.sizer.size(step, self.frame, tuple(layers))
        stage_bytes = sized.device_bytes[:: self.frame.tensor_parallel]
        return sized if all(map(le, stage_bytes, rooms)) else None

    def _share_out(self, step: Step, even: Sized, rooms: list[int]) -> Sized | None:
        """Layers in proportion to each stage's own room, taking them to be all of one size."""
        width, counts = self.frame.tensor_parallel, even.launch.gpu_layers
        first = even.footprint.gpus[0]
        layer_bytes = max(1, (first.weights + first.kv) // counts[0])
        most = [
            count + (room - size) // layer_bytes
            for count, room, size in zip(counts, rooms, even.device_bytes[::width], strict=True)
        ]
        if min(most) < 1 or sum(most) < step.layers:
            return None
        return self._fitted(step, _in_proportion(step.layers, most), rooms)

    def _fill_in_turn(self, step: Step, rooms: list[int]) -> Sized | None:
        """Slower, but right for layers of any sizes: each stage takes all that it can."""
        layers: list[int] = []

        def taken(count: int) -> int:
            ones = len(rooms) - len(layers) - 2
            trial = (*layers, count, step.layers - sum(layers) - count - ones, *[1] * ones)
            sized = self.sizer.size(step, self.frame, trial)
            return sized.device_bytes[len(layers) * self.frame.tensor_parallel]

        for room in rooms[:-1]:
            most = step.layers - sum(layers) - (len(rooms) - len(layers) - 1)
            if (count := bisect_right(range(1, most + 1), room, key=taken)) == 0:
                return None
            layers.append(count)
        return self._fitted(step, [*layers, step.layers - sum(layers)], rooms)

    def _host_claims(self, sized: Sized) -> dict[PoolState, int]:
        claims = {self.hosts[0].ram: sized.host_bytes}
        for books in self.hosts[1:]:
            claims[books.ram] = self.sizer.description.later_host_bytes(
                sized.launch, sized.host_bytes
            )
        return claims

    def _fitting(self, grade: int, sized: Sized, devices: Sequence[DeviceState]) -> Fitting:
        claims = self._host_claims(sized)
        for (account, _), size in zip(devices, sized.device_bytes, strict=True):
            claims[account] = claims.get(account, 0) + size
        return Fitting(grade, sized, devices, claims)


def _in_proportion(total: int, most: Sequence[int]) -> list[int]:
    """Whole numbers from 1 to each of `most`, which add up to `total`."""
    spare, wanted = sum(most) - len(most), total - len(most)
    running = [0, *accumulate([count - 1 for count in most])]
    given = [wanted * so_far // max(1, spare) for so_far in running]
    return [1 + after - before for before, after in pairwise(given)]
