"""A set of devices, and the search for the best launch that fits in a given room on them."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import le
from typing import NamedTuple

from fit.launch import Frame, Step
from fit.plan import ShapeKind
from fit.planner.sizing import Sized, Sizer
from fit.planner.state import DeviceState, NodeState, PoolState
from fit.planner.victims import MemoryNeed
from fit.speed import Machine, machine_of

Rooms = Mapping[PoolState, int]


class DeviceLayout(NamedTuple):
    """A launch assigned to devices in order, with the bytes that it claims in each pool."""

    level: int
    sized: Sized
    devices: Sequence[DeviceState]
    claims: dict[PoolState, int]

    def needs(self) -> list[MemoryNeed]:
        return [MemoryNeed((pool,), size) for pool, size in self.claims.items()]


@dataclass(eq=False)
class DeviceSet:
    """Devices that could run the model together, with its launches by degradation level.

    Level 0 is the best launch, and each later level needs less device memory. With `offload` the
    levels move weights to RAM; without it they shrink the context.
    """

    sizer: Sizer
    nodes: Sequence[NodeState]
    """The first node takes the requests."""
    devices: Sequence[DeviceState]
    frame: Frame
    offload: Sequence[Step] | None = None

    def __post_init__(self) -> None:
        self.levels = self.sizer.contexts if self.offload is None else len(self.offload)
        self._device_pools = tuple([device.pool for device in self.devices])
        self._evens: dict[int, Sized] = {}
        self.pools = {*self._device_pools, *[node.ram for node in self.nodes]}

    @property
    def kind(self) -> ShapeKind:
        if len(self.nodes) > 1:
            return "across nodes"
        if self.offload is not None:
            return "offload"
        return "split" if len(self.devices) > 1 else "whole" if self.devices else "cpu"

    def machine(self) -> Machine:
        gpus = [device.gpu for device in self.devices if device.gpu]
        return machine_of(self.nodes[0].view, gpus, len(self.nodes))

    def rooms(self, scope: int) -> Rooms:
        return {pool: pool.rooms[scope] for pool in self.pools}

    def step(self, level: int) -> Step:
        if self.offload is None:
            return self.sizer.whole_step(level, self.frame)
        return self.offload[level]

    def even(self, level: int) -> Sized:
        """The launch at `level` with its layers divided evenly among the stages."""
        if (sized := self._evens.get(level)) is None:
            sized = self._evens[level] = self.sizer.size(self.step(level), self.frame)
        return sized

    def needs(self, level: int) -> list[MemoryNeed]:
        """Exact for one stage. Several get one combined need, as no layer is assigned yet."""
        sized = self.even(level)
        if self.frame.stages <= 1:
            return self._layout(level, sized, self.devices).needs()
        needs = [MemoryNeed((ram,), size) for ram, size in self._host_claims(sized).items()]
        return [MemoryNeed(self._device_pools, sum(sized.device_bytes)), *needs]

    def best(self, rooms: Rooms, level: int | None = None) -> DeviceLayout | None:
        """The least degraded layout that fits. `level` is `first_level(rooms)`, if known."""
        level = self.first_level(rooms) if level is None else level
        if level == self.levels:
            return None
        layout = self._arrange(level, rooms)
        if layout is None:
            # The combined room is enough, but it cannot be divided into whole layers.
            later = range(level + 1, self.levels)
            found = bisect_left(later, True, key=lambda at: self._arrange(at, rooms) is not None)
            layout = self._arrange(later[found], rooms) if found < len(later) else None
        if layout is None or any(size > rooms[p] for p, size in layout.claims.items()):
            return None
        return layout

    def first_level(self, rooms: Rooms) -> int:
        """The best level that the devices' combined room can hold; `levels` if there is none."""
        if self.levels and self._may_fit(0, rooms):
            return 0
        if self.levels <= 1 or not self._may_fit(self.levels - 1, rooms):
            return self.levels
        return bisect_left(range(self.levels), True, 1, key=lambda at: self._may_fit(at, rooms))

    def last_level_in_ram(self, rooms: Rooms) -> int:
        """The furthest offload that the first node's RAM can take; -1 if none."""
        room = rooms[self.nodes[0].ram]
        return bisect_right(range(self.levels), room, key=lambda at: self.even(at).host_bytes) - 1

    def _may_fit(self, level: int, rooms: Rooms) -> bool:
        sized = self.even(level)
        sizes = sized.device_bytes
        if self.frame.stages > 1:
            fits = sum(sizes) <= sum(map(rooms.__getitem__, self._device_pools))
        else:
            fits = all(map(le, sizes, map(rooms.__getitem__, self._device_pools)))
        # An offload needs more RAM at each level, which would break the bisection, so `best` checks
        # its RAM afterwards.
        if not fits or self.offload is not None:
            return fits
        ram = self.nodes[0].ram
        shared = sizes[0] if self._device_pools == (ram,) else 0
        return sized.host_bytes + shared <= rooms[ram]

    def _arrange(self, level: int, rooms: Rooms) -> DeviceLayout | None:
        even = self.even(level)
        if self.frame.stages <= 1:
            return self._layout(level, even, self.devices)
        host_claims = self._host_claims(even)
        devices = self.devices
        if len(self.nodes) == 1:
            # The roomiest GPU goes last, because the last one also holds the output layer.
            devices = sorted(devices, key=lambda device: rooms[device.pool])
        spare = [rooms[pool] - host_claims.get(pool, 0) for pool, _ in devices]
        width = self.frame.tensor_parallel
        stage_rooms = [min(spare[at : at + width]) for at in range(0, len(spare), width)]
        step = self.step(level)
        sized = self._share_out(step, even, stage_rooms)
        if sized is None and (step.cpu_moe or level == self.levels - 1):
            sized = self._fill_in_order(step, stage_rooms)
        return None if sized is None else self._layout(level, sized, devices)

    def _sized_if_fits(self, step: Step, layers: Sequence[int], rooms: list[int]) -> Sized | None:
        sized = self.sizer.size(step, self.frame, tuple(layers))
        stage_bytes = sized.device_bytes[:: self.frame.tensor_parallel]
        return sized if all(map(le, stage_bytes, rooms)) else None

    def _share_out(self, step: Step, even: Sized, rooms: list[int]) -> Sized | None:
        """Divides the layers in proportion to each stage's room, assuming layers of equal size."""
        width, counts = self.frame.tensor_parallel, even.launch.gpu_layers
        first = even.footprint.gpus[0]
        layer_bytes = max(1, (first.weights + first.kv) // counts[0])
        most = [
            count + (room - size) // layer_bytes
            for count, room, size in zip(counts, rooms, even.device_bytes[::width], strict=True)
        ]
        if min(most) < 1 or sum(most) < step.layers:
            return None
        return self._sized_if_fits(step, _in_proportion(step.layers, most), rooms)

    def _fill_in_order(self, step: Step, rooms: list[int]) -> Sized | None:
        """Gives each stage all the layers that it can hold. Slower, but right for unequal ones."""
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
        return self._sized_if_fits(step, [*layers, step.layers - sum(layers)], rooms)

    def _host_claims(self, sized: Sized) -> dict[PoolState, int]:
        claims = {self.nodes[0].ram: sized.host_bytes}
        for node in self.nodes[1:]:
            engine = self.sizer.description
            claims[node.ram] = engine.later_host_bytes(sized.launch, sized.host_bytes)
        return claims

    def _layout(self, level: int, sized: Sized, devices: Sequence[DeviceState]) -> DeviceLayout:
        claims = self._host_claims(sized)
        for (pool, _), size in zip(devices, sized.device_bytes, strict=True):
            claims[pool] = claims.get(pool, 0) + size
        return DeviceLayout(level, sized, devices, claims)


def _in_proportion(total: int, most: Sequence[int]) -> list[int]:
    """Whole numbers from 1 to each of `most`, which add up to `total`."""
    spare, wanted = sum(most) - len(most), total - len(most)
    running = [0, *accumulate([count - 1 for count in most])]
    given = [wanted * so_far // max(1, spare) for so_far in running]
    return [1 + after - before for before, after in pairwise(given)]
