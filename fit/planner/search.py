"""Prices the best-ranked candidates in full, victims included, and sorts the options by cost."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import attrgetter
from typing import NamedTuple

from fit.launch import Launch
from fit.plan import Cost, Placement
from fit.planner import candidates
from fit.planner.candidates import CandidateSource
from fit.planner.costs import MOVE_RESTARTS, bystanders_s, typical_request_s
from fit.planner.device_set import DeviceLayout, DeviceSet, Rooms
from fit.planner.job import PlanningJob
from fit.planner.sizing import Sizer
from fit.planner.state import (
    AFTER_WAIT,
    BARE,
    BARE_BUT_FIXED,
    EMPTIED,
    NOW,
    PoolState,
    ResidentCost,
)
from fit.planner.victims import Eviction, MemoryNeed, cheapest_first, choose_victims, trim_victims
from fit.speed import Machine, machine_of

DEVICES_PRICED = 8
NODES_PRICED = 2
"""How many candidates of each shape are priced in full. Those that do not fit are not counted."""
OFFLOAD_VICTIMS_TRIED = 3


class NewInstance(NamedTuple):
    device_set: DeviceSet
    layout: DeviceLayout


class Option(NamedTuple):
    """One fully priced way to get a ready instance."""

    cost: Cost
    total_s: float
    eviction: Eviction
    action: NewInstance | ResidentCost
    """A new instance, or the parked one to wake."""
    needs: Sequence[MemoryNeed]


def search(job: PlanningJob, scope: int) -> list[Option]:
    """The options whose victims are all within the eviction scope, cheapest first."""
    return _PlanSearch(job, scope).run()


def fits(job: PlanningJob, scope: int, *sources: CandidateSource) -> bool:
    return any(
        device_set.best(device_set.rooms(scope))
        for source in sources
        for candidate in source(job, scope)
        for device_set in candidate.device_sets()
    )


class _PlanSearch:
    def __init__(self, job: PlanningJob, scope: int) -> None:
        self._job = job
        self._scope = scope
        self._options: list[Option] = []
        self._best_s = inf
        self._move_s = 0.0
        """The extra cost of evicting for a new instance while the model is parked elsewhere."""
        self._set_costs: dict[DeviceSet, tuple[float, float, float]] = {}
        displaced = job.cluster.displaced.values()
        self._displaced_cost_s = sum([resident.stop_s for resident in displaced])
        self._displaced_drain_s = max([each.view.drain_s for each in displaced], default=0.0)

    def run(self) -> list[Option]:
        job = self._job
        for resident in job.cluster.displaced.values():
            if resident.view.parked and job.request.replaces is None:
                self._wake(resident)
                if self._wake_will_do(resident.view.placement):
                    return self._sorted_options()
        if job.gpu_hosts:
            found = self._price_best(candidates.on_one_gpu, DEVICES_PRICED)
            if self._may_improve() and not self._one_gpu_will_do(found):
                splits = candidates.on_spare_gpus if found else candidates.on_several_gpus
                found |= self._price_best(splits, NODES_PRICED)
            whole = (candidates.on_one_gpu, candidates.on_several_gpus)
            too_large = not found and self._never_whole(*whole)
            offload = job.request.rules.offload
            if (offload == "eager" and self._may_improve()) or (offload == "auto" and too_large):
                self._price_best(candidates.offloaded, NODES_PRICED)
            if too_large:
                self._price_best(candidates.across_gpu_nodes, NODES_PRICED)
        if job.cpu_hosts:
            found = self._price_best(candidates.on_cpu, DEVICES_PRICED)
            if not found and job.policy.split_across_nodes and self._never_whole(candidates.on_cpu):
                self._price_best(candidates.across_cpu_nodes, NODES_PRICED)
        return self._sorted_options()

    def _sorted_options(self) -> list[Option]:
        # Rounding hides floating-point noise, so that ties keep the order of their candidates.
        return sorted(self._options, key=lambda option: round(option.total_s, 9))

    def _wake_will_do(self, parked: Placement) -> bool:
        """Whether no start can beat the wakes found so far. Also sets `_move_s` for starts."""
        start_s = self._job.prices.waiters * parked.start_s
        sooner = self._options and all(option.cost.drain_s > start_s for option in self._options)
        if parked.degraded or sooner:
            return False
        self._move_s = MOVE_RESTARTS * bystanders_s(parked)
        return self._move_s > 0 and self._best_s < start_s and not self._job.request.runners_up

    def _one_gpu_will_do(self, found: bool) -> bool:
        """Whether to skip splits. In a crowded cluster no model is split for a longer context."""
        job = self._job
        scope = AFTER_WAIT if job.request.may_evict else EMPTIED
        if job.request.crowded:
            return found or fits(job, scope, candidates.on_one_gpu)
        return any(
            device_set.first_level(device_set.rooms(scope)) == 0
            for candidate in candidates.on_one_gpu(job, scope)
            for device_set in candidate.device_sets()
        )

    def _may_improve(self) -> bool:
        """False once some option costs nothing but its load."""
        return not any(option.total_s == option.cost.load_s for option in self._options)

    def _never_whole(self, *whole: CandidateSource) -> bool:
        """Whether an offload or a split across nodes is allowed, the model not fitting whole.

        It is not if a wait would make room, or if only pins and priorities are in the way. That
        second test ignores other programs' memory; otherwise an offload could turn into a refusal
        when they gave some back.
        """
        job = self._job
        if self._scope == EMPTIED:
            return True
        if self._scope < AFTER_WAIT and job.cluster.any_protected and fits(job, AFTER_WAIT, *whole):
            return False
        return not fits(job, BARE, *whole) or fits(job, BARE_BUT_FIXED, *whole)

    def _price_best(self, source: CandidateSource, most: int) -> bool:
        """Prices up to `most` candidates. True if any fits, even at too high a cost to keep."""
        found = 0
        for candidate in sorted(source(self._job, self._scope), key=attrgetter("rank")):
            found += sum(map(self._price, candidate.device_sets())) > 0
            if found == most:
                break
        return found > 0

    def _price(self, device_set: DeviceSet) -> bool:
        """Adds the options on one device set, and says whether the model fits there."""
        reach = device_set.rooms(self._scope)
        top = device_set.first_level(reach)
        if top == device_set.levels:
            return False
        bare = self._cost(device_set, device_set.even(top).launch, Eviction())
        tried: set[Launch] = set()
        for level in self._targets(device_set, top, reach):
            for layout, eviction in self._layouts(device_set, level, bare.total_s):
                launch = layout.sized.launch
                if launch not in tried:
                    tried.add(launch)
                    cost = self._cost(device_set, launch, eviction)
                    start = NewInstance(device_set, layout)
                    self._add(Option(cost, cost.total_s, eviction, start, layout.needs()))
                if not eviction.moves:
                    return True
        return bool(tried) or (self._best_s < inf and device_set.best(reach, top) is not None)

    def _cutoff_s(self, device_set: DeviceSet) -> float:
        """The cost at which to give up. The first few unsplit options are kept as runners-up."""
        cheap = device_set.frame.stages <= 1 and len(self._options) <= self._job.request.runners_up
        return inf if cheap else self._best_s

    def _targets(self, device_set: DeviceSet, top: int, reach: Rooms) -> list[int]:
        """The degradation levels to find victims for, from `top`, the best within the scope."""
        if device_set.offload is None:
            return sorted({top, device_set.levels - 1})
        # Each offloaded layer costs so much speed that the levels in between are worth trying too.
        # Each level also takes more RAM, which sets the last one.
        rooms = dict(device_set.rooms(NOW))
        levels = {top, device_set.first_level(rooms)}
        residents = cheapest_first([device.pool for device in device_set.devices], self._scope)
        for resident in residents[:OFFLOAD_VICTIMS_TRIED]:
            for pool in rooms.keys() & resident.frees.keys():
                rooms[pool] += resident.frees[pool]
            levels.add(device_set.first_level(rooms))
        last = device_set.last_level_in_ram(reach)
        return sorted({min(level, last) for level in levels if last >= top})

    def _layouts(
        self, device_set: DeviceSet, level: int, floor_s: float
    ) -> Iterator[tuple[DeviceLayout, Eviction]]:
        """Finds the cheapest victims for a level, then the best layout in the room they leave."""
        waiters, cutoff_s = self._job.prices.waiters, self._cutoff_s(device_set)
        if floor_s >= cutoff_s:
            return
        needs = device_set.needs(level)
        if (eviction := choose_victims(needs, self._scope, waiters, cutoff_s - floor_s)) is None:
            return
        rooms = eviction.rooms(device_set.pools)
        reached = device_set.first_level(rooms)
        combined = device_set.frame.stages > 1
        if combined and reached < device_set.levels:
            lower_bound = self._cost(device_set, device_set.even(reached).launch, eviction)
            if lower_bound.total_s >= cutoff_s:
                return
        if layout := device_set.best(rooms, reached):
            exact = not combined and layout.level == level
            yield layout, eviction if exact else trim_victims(eviction, layout.needs(), waiters)
        if combined and (layout is None or layout.level > level):
            budget_s = self._cutoff_s(device_set) - floor_s
            yield from self._with_slack(device_set, level, needs, budget_s)

    def _with_slack(
        self, device_set: DeviceSet, level: int, needs: list[MemoryNeed], cutoff_s: float
    ) -> Iterator[tuple[DeviceLayout, Eviction]]:
        """Retries a split whose layers did not fit: with room for one more layer on each GPU, and
        then with all the room in the scope."""
        scope, waiters = self._scope, self._job.prices.waiters
        devices, size = needs[0]
        slack = len(devices) * size // device_set.step(level).layers
        roomier = MemoryNeed(devices, min(size + slack, needs[0].room_bytes(scope)))
        eviction = choose_victims([roomier, *needs[1:]], scope, waiters, cutoff_s)
        if eviction is None and cutoff_s < inf:
            return
        layout = device_set.best(eviction.rooms(device_set.pools)) if eviction else None
        if eviction and layout:
            yield layout, trim_victims(eviction, layout.needs(), waiters)
        else:
            layout = device_set.best(device_set.rooms(scope))
            if layout and (eviction := choose_victims(layout.needs(), scope, waiters, cutoff_s)):
                yield layout, eviction

    def _cost(self, device_set: DeviceSet, launch: Launch, eviction: Eviction) -> Cost:
        sizer, prices = device_set.sizer, self._job.prices
        start_s = self._job.times(device_set, launch).start_s
        # Only an offload's speed depends on its level, so other sets are priced once.
        if device_set.offload is not None or device_set not in self._set_costs:
            self._set_costs[device_set] = self._set_cost(device_set, launch)
        fetch_s, drain_s, slowdown_s = self._set_costs[device_set]
        # Models parked on these GPUs may find no room to wake until this start has ended.
        blocked_per_s = sum([pool.parked_per_s for pool, gpu in device_set.devices if gpu])
        others_s = blocked_per_s * start_s**2 / 2 + (self._move_s if eviction.moves else 0.0)
        return Cost(
            fetch_s=fetch_s,
            drain_s=max(eviction.drain_s, drain_s),
            load_s=prices.waiters * start_s,
            slowdown_s=slowdown_s,
            context_s=prices.context_s(launch.context, sizer.full_context, start_s),
            victims_s=eviction.victims_s + self._displaced_cost_s + others_s,
        )

    def _set_cost(self, device_set: DeviceSet, launch: Launch) -> tuple[float, float, float]:
        """The fetch, the wait for whatever is under way on the devices, and the slowdown."""
        sizer, prices = device_set.sizer, self._job.prices
        pools = [device.pool for device in device_set.devices] or [device_set.nodes[0].ram]
        readers = device_set.nodes if sizer.description.ranks else device_set.nodes[:1]
        wait_s = self._displaced_drain_s
        for pool, gpu in device_set.devices:
            wait_s = max(wait_s, pool.node.view.starting_s.get(gpu.key, 0) if gpu else 0)
        return (
            max([prices.fetch_s(sizer.shape, node.view.name) for node in readers]),
            prices.waiters * wait_s,
            self._slowdown_s(sizer, launch, device_set.machine(), pools),
        )

    def _slowdown_s(
        self, sizer: Sizer, launch: Launch, machine: Machine, pools: Sequence[PoolState]
    ) -> float:
        return self._job.prices.slowdown_s(
            typical_request_s(sizer.shape, launch, machine),
            self._job.fastest_s(sizer),
            len(pools),
            max([pool.replicas for pool in pools]),
        )

    def _wake(self, resident: ResidentCost) -> None:
        job, prices = self._job, self._job.prices
        placement = resident.view.placement
        launch, part = placement.launch, placement.parts[0]
        sizer = job.sizers.get(launch.engine)
        node = resident.node
        if sizer is None or launch.context < max(job.request.min_context, sizer.least_context):
            return
        if len(placement.parts) > 1 or not part.claims.keys() <= node.pools.keys():
            return
        needs = []
        for key in sorted({*part.claims, node.ram.view.key}):
            pool = node.pools[key]
            # `rooms` counts the model's parked instances as gone, but a wake leaves them in place.
            room = pool.rooms[NOW] - pool.displaced_bytes
            more = part.claims.get(key, 0) - resident.frees.get(pool, 0)
            if more > 0 and not pool.known:
                return
            size = more if more > 0 else min(0, room)
            needs.append(MemoryNeed((pool,), pool.displaced_bytes + size))
        if (eviction := choose_victims(needs, self._scope, prices.waiters)) is None:
            return
        devices = [device for device in node.gpus if device.gpu and device.gpu.key in part.gpus]
        machine = machine_of(node.view, [gpu for _, gpu in devices if gpu])
        pools = [device.pool for device in devices] or [node.ram]
        cost = Cost(
            drain_s=eviction.drain_s,
            load_s=prices.waiters * placement.wake_s,
            slowdown_s=self._slowdown_s(sizer, launch, machine, pools),
            context_s=prices.context_s(launch.context, sizer.full_context, placement.start_s),
            victims_s=eviction.victims_s,
        )
        self._add(Option(cost, cost.total_s, eviction, resident, needs))

    def _add(self, option: Option) -> None:
        self._options.append(option)
        self._best_s = min(self._best_s, option.total_s)
