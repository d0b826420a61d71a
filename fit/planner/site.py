"""A set of devices, and the best launch that given room on them allows."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fit.launch import Engine
from fit.plan import ShapeKind
from fit.planner.ledger import Account, Books, Device
from fit.planner.sizing import Frame, Sized, Sizer, Step
from fit.planner.victims import Need
from fit.speed import Machine, machine_of
from fit.units import MiB

RPC_GPU_SERVER_BYTES = 640 * MiB
"""The RAM of a llama.cpp RPC server that drives GPUs."""

Rooms = Mapping[Account, int]


class Fitting(NamedTuple):
    """A launch on devices in order, with what it claims."""

    grade: int
    sized: Sized
    devices: Sequence[Device]
    claims: dict[Account, int]

    def needs(self) -> list[Need]:
        return [Need((account,), size) for account, size in self.claims.items()]


class Site:
    """Its launches have grades: 0 is the best, and each later one needs less of the devices.

    With `offload` the grades move weights to RAM; without, they shrink the context.
    """

    def __init__(
        self,
        sizer: Sizer,
        hosts: Sequence[Books],
        devices: Sequence[Device],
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
        self.accounts = {*self._pooled, *[books.ram for books in hosts]}

    @property
    def kind(self) -> ShapeKind:
        if len(self.hosts) > 1:
            return "across nodes"
        if self.offload is not None:
            return "offload"
        return "split" if len(self.devices) > 1 else "whole" if self.devices else "cpu"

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
        return self.sizer.size(self.step(grade), self.frame)

    def needs(self, grade: int) -> list[Need]:
        """Exact for one stage. Several stages pool their need, whoever ends up with which layer."""
        sized = self.even(grade)
        if self.frame.stages <= 1:
            return self._fitting(grade, sized, self.devices).needs()
        needs = [Need((ram,), size) for ram, size in self._host_claims(sized).items()]
        return [Need(self._pooled, sum(sized.device_bytes)), *needs]

    def best(self, rooms: Rooms) -> Fitting | None:
        grade = self.first_grade(rooms)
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
        if self.offload is None:
            needs = self.needs(grade)
        else:
            # RAM is left out, because an offload needs more of it at each grade.
            sizes = self.even(grade).device_bytes
            if self.frame.stages == 1:
                return all(size <= rooms[a] for size, a in zip(sizes, self._pooled, strict=True))
            needs = [Need(self._pooled, sum(sizes))]
        return all(size <= sum(map(rooms.__getitem__, accounts)) for accounts, size in needs)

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
        sized = self._share_out(self.step(grade), even, stage_rooms)
        return None if sized is None else self._fitting(grade, sized, devices)

    def _share_out(self, step: Step, even: Sized, rooms: list[int]) -> Sized | None:
        """Layers in proportion to each stage's own room; failing that, each filled in turn."""
        width = self.frame.tensor_parallel

        def sized(layers: Sequence[int]) -> Sized:
            return self.sizer.size(step, self.frame, tuple(layers))

        def fits(layers: Sequence[int]) -> bool:
            return all(map(int.__le__, sized(layers).device_bytes[::width], rooms))

        usable = [
            room - usage.compute - usage.overhead
            for room, usage in zip(rooms, even.footprint.gpus[::width], strict=True)
        ]
        layers = _in_proportion(step.layers, usable)
        if fits(layers):
            return sized(layers)

        layers, left = [], step.layers
        for stage, room in enumerate(rooms[:-1]):
            later = len(rooms) - stage - 1

            def taken(count: int, stage: int = stage, left: int = left, later: int = later) -> int:
                trial = (*layers, count, left - count - later + 1, *[1] * (later - 1))
                return sized(trial).device_bytes[stage * width]

            count = bisect_left(range(1, left - later + 1), room + 1, key=taken)
            if count == 0:
                return None
            layers.append(count)
            left -= count
        layers.append(left)
        return sized(layers) if fits(layers) else None

    def _host_claims(self, sized: Sized) -> dict[Account, int]:
        claims = {self.hosts[0].ram: sized.host_bytes}
        for books in self.hosts[1:]:
            if self.sizer.engine is Engine.VLLM:
                claims[books.ram] = sized.host_bytes
            else:
                claims[books.ram] = 0 if self.frame.cpu_devices else RPC_GPU_SERVER_BYTES
        return claims

    def _fitting(self, grade: int, sized: Sized, devices: Sequence[Device]) -> Fitting:
        claims = self._host_claims(sized)
        for (account, _), size in zip(devices, sized.device_bytes, strict=True):
            claims[account] = claims.get(account, 0) + size
        return Fitting(grade, sized, devices, claims)


def _in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers of at least 1 that add up to `total`."""
    weights = [max(1, weight) for weight in weights]
    whole = sum(weights)
    counts: list[int] = []
    given = running = 0
    for index, weight in enumerate(weights):
        running += weight
        later = len(weights) - index - 1
        count = max(1, min(round(total * running / whole), total - later) - given)
        counts.append(count)
        given += count
    return counts
