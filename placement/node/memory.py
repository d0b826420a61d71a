"""What a node's latest sample and its instances' claims say about its memory."""

from collections.abc import Collection, Mapping

from fit.request import FitPolicy
from fit.room import headroom_bytes, room_bytes
from fit.snapshot import RAM, Pool
from fit.units import format_size
from placement.node.instance import Instance
from placement.probes.sample import Sample
from placement.protocol.reports import AT_REST, LOADING, QUEUED, Phase

CHANGING_GPU = LOADING | {Phase.PARKING}


class NodeMemory:
    def __init__(self, sample: Sample, instances: Collection[Instance], policy: FitPolicy) -> None:
        """`instances` is a live view of the node's instances, not a copy."""
        self.sample = sample
        self.policy = policy
        self._instances = instances

    def observe(self, sample: Sample) -> None:
        self.sample = sample
        for instance in self._instances:
            instance.observe(sample)
        for instance in self._instances if sample.gpus else ():
            if instance.phase in CHANGING_GPU or instance.phase is Phase.RELEASING:
                instance.credit(sample, self.unexplained_bytes())

    def unexplained_bytes(self) -> dict[str, int]:
        """By GPU, the bytes in use that no instance accounts for."""
        return {
            gpu.key: gpu.total_bytes - gpu.free_bytes - self._seen_bytes(gpu.key)
            for gpu in self.sample.gpus
            if gpu.free_bytes is not None
        }

    def room(self, pool: Pool) -> int | None:
        holdings = ((i.claims.get(pool.key, 0), i.seen.get(pool.key, 0)) for i in self._instances)
        return room_bytes(pool, holdings, self.policy)

    def unclaimed_ram_bytes(self) -> int:
        """The room in RAM, less what queued loads will claim. Unknown room counts as 0."""
        queued = (
            i.extra_bytes(i.part.claims).get(RAM, 0) for i in self._instances if i.phase in QUEUED
        )
        return (self.room(self.sample.ram) or 0) - sum(queued)

    def shortfall(self, need: Mapping[str, int]) -> str | None:
        """A message naming a pool that lacks room for `need`, or None if it all fits."""
        pools = {pool.key: pool for pool in (self.sample.ram, *self.sample.gpus)}
        for key, size in need.items():
            room = self.room(pools[key]) if key in pools else None
            if room is None:
                return f"the free memory of {key} is unknown"
            if room < size:
                return f"{key} has room for {format_size(max(room, 0))} of {format_size(size)}"
        return None

    def gpu_taken(self, instance: Instance) -> bool:
        """Whether the instance must wait for another that is loading or parking on its GPUs.

        A start may overlap a park or a wake, so that a wake need not sit out a long start, but only
        if the driver reports memory per process. Nothing else may overlap.
        """
        gpus, starts = set(instance.part.gpus), instance.phase is Phase.START_QUEUED
        for other in self._instances:
            if other.phase in CHANGING_GPU and not gpus.isdisjoint(other.part.gpus):
                running = other if starts else instance
                if starts == (other.phase is Phase.STARTING) or running.unattributed(self.sample):
                    return True
        return False

    def running_out(self, pool: Pool) -> bool:
        """Whether claims exceed the pool's limit, or other programs use half of its headroom."""
        room = self.room(pool)
        if room is None or room >= 0:
            return False
        claimed = sum(instance.claims.get(pool.key, 0) for instance in self._instances)
        over_limit = pool.limit_bytes is not None and claimed > pool.limit_bytes
        return over_limit or -room > headroom_bytes(pool, self.policy) // 2

    def shedding_order(self, key: str) -> list[Instance]:
        """The unpinned ready or parked instances in a pool, in the order in which to stop them."""
        return sorted(
            (
                instance
                for instance in self._instances
                if instance.phase in AT_REST and instance.claims.get(key)
                if not instance.order.pinned
            ),
            key=lambda i: (
                i.in_use,
                i.order.priority,
                i.phase is Phase.READY,
                i.requests.idle_since,
                i.id,
            ),
        )

    def _seen_bytes(self, key: str) -> int:
        return sum(instance.seen.get(key, 0) for instance in self._instances)
