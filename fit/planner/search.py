"""Follows the prospects up, finds each site's victims, and keeps what is cheapest."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import attrgetter
from typing import NamedTuple

from fit.launch import Launch
from fit.plan import Cost, Placement
from fit.planner import candidates
from fit.planner.candidates import Family
from fit.planner.costs import MOVE_RESTARTS, bystanders_s, typical_request_s
from fit.planner.device_set import DeviceSet, Fitting, Rooms
from fit.planner.job import PlanningJob
from fit.planner.sizing import Sizer
from fit.planner.state import BARE, BARE_BUT_FIXED, EMPTIED, NOW, PATIENT, PoolState, ResidentCost
from fit.planner.victims import Clearing, MemoryNeed, cheapest_first, clear, narrow
from fit.speed import Machine, machine_of

DEVICES_PRICED = 8
NODES_PRICED = 2
"""How many of a shape's best-ranked prospects are priced in full, not counting dead ends."""
OFFLOAD_VICTIMS_TRIED = 3


class Start(NamedTuple):
    site: DeviceSet
    fitting: Fitting


class Offer(NamedTuple):
    cost: Cost
    total_s: float
    clearing: Clearing
    action: Start | ResidentCost
    """A new instance, or the parked one to wake."""
    needs: Sequence[MemoryNeed]


def search(job: PlanningJob, outlook: int) -> list[Offer]:
    """The offers whose victims are gone in `outlook`, cheapest first."""
    return _Search(job, outlook).run()


def fits(job: PlanningJob, outlook: int, *families: Family) -> bool:
    return any(
        site.best(site.rooms(outlook))
        for family in families
        for prospect in family(job, outlook)
        for site in prospect.sites()
    )


class _Search:
    def __init__(self, job: PlanningJob, outlook: int) -> None:
        self._job = job
        self._outlook = outlook
        self._offers: list[Offer] = []
        self._best_s = inf
        self._move_s = 0.0
        self._site_costs: dict[DeviceSet, tuple[float, float, float]] = {}
        yielding = job.ledger.yielding.values()
        self._yielded_s = sum([holder.stop_s for holder in yielding])
        self._yielding_s = max([holder.resident.drain_s for holder in yielding], default=0.0)

    def run(self) -> list[Offer]:
        job = self._job
        for holder in job.ledger.yielding.values():
            if holder.resident.parked and job.request.replaces is None:
                self._wake(holder)
                if self._wake_will_do(holder.resident.placement):
                    return self._sorted_offers()
        if job.gpu_hosts:
            whole = (candidates.on_one_gpu, candidates.on_several_gpus)
            found = self._follow(whole[0], DEVICES_PRICED)
            one_will_do = self._one_gpu_will_do(found)
            if self._may_improve() and not one_will_do:
                found |= self._follow(candidates.on_spare_gpus if found else whole[1], NODES_PRICED)
            too_large = not found and self._never_whole(*whole)
            offload = job.request.rules.offload
            if (offload == "eager" and self._may_improve()) or (offload == "auto" and too_large):
                self._follow(candidates.offloaded, NODES_PRICED)
            if too_large:
                self._follow(candidates.across_gpu_nodes, NODES_PRICED)
        if job.cpu_hosts:
            found = self._follow(candidates.on_cpu, DEVICES_PRICED)
            if not found and job.policy.split_across_nodes and self._never_whole(candidates.on_cpu):
                self._follow(candidates.across_cpu_nodes, NODES_PRICED)
        return self._sorted_offers()

    def _sorted_offers(self) -> list[Offer]:
        # Rounding keeps the order of ties, which is that of the prospects' ranks.
        return sorted(self._offers, key=lambda offer: round(offer.total_s, 9))

    def _wake_will_do(self, sleeper: Placement) -> bool:
        """Whether no start can beat the wakes so far. If one may, this prices the move."""
        start_s = self._job.prices.waiters * sleeper.start_s
        sooner = self._offers and all(offer.cost.drain_s > start_s for offer in self._offers)
        if sleeper.degraded or sooner:
            return False
        self._move_s = MOVE_RESTARTS * bystanders_s(sleeper)
        return self._move_s > 0 and self._best_s < start_s and not self._job.request.runners_up

    def _one_gpu_will_do(self, found: bool) -> bool:
        """A model is split for a longer context only while no others are taking turns."""
        job = self._job
        outlook = PATIENT if job.request.may_evict else EMPTIED
        if job.request.crowded:
            return found or fits(job, outlook, candidates.on_one_gpu)
        return any(
            site.first_grade(site.rooms(outlook)) == 0
            for prospect in candidates.on_one_gpu(job, outlook)
            for site in prospect.sites()
        )

    def _may_improve(self) -> bool:
        """False once an offer costs nothing but its load."""
        return not any(offer.total_s == offer.cost.load_s for offer in self._offers)

    def _never_whole(self, *whole: Family) -> bool:
        """Waiting cannot make it fit whole, and pins or priorities alone are not the reason.

        Whether they are is judged without other programs' memory. Judged by free memory, it
        would turn an offload into a refusal when some of that memory came back.
        """
        job = self._job
        if self._outlook == EMPTIED:
            return True
        if self._outlook < PATIENT and job.ledger.any_protected and fits(job, PATIENT, *whole):
            return False
        return not fits(job, BARE, *whole) or fits(job, BARE_BUT_FIXED, *whole)

    def _follow(self, family: Family, most: int) -> bool:
        """True if the shape fits anywhere, even at a cost that rules it out."""
        found = 0
        for prospect in sorted(family(self._job, self._outlook), key=attrgetter("rank")):
            found += sum(map(self._price, prospect.sites())) > 0
            if found == most:
                break
        return found > 0

    def _price(self, site: DeviceSet) -> bool:
        reach = site.rooms(self._outlook)
        top = site.first_grade(reach)
        if top == site.grades:
            return False
        bare = self._cost(site, site.even(top).launch, Clearing())
        tried: set[Launch] = set()
        for grade in self._targets(site, top, reach):
            for fitting, clearing in self._fittings(site, grade, bare.total_s):
                launch = fitting.sized.launch
                if launch not in tried:
                    tried.add(launch)
                    cost = self._cost(site, launch, clearing)
                    self._offer(cost, clearing, Start(site, fitting), fitting.needs())
                if not clearing.moves:
                    return True
        return bool(tried) or (self._best_s < inf and site.best(reach, top) is not None)

    def _cutoff_s(self, site: DeviceSet) -> float:
        """The first few single sites are priced whatever they cost, to show as runners-up."""
        cheap = site.frame.stages <= 1 and len(self._offers) <= self._job.request.runners_up
        return inf if cheap else self._best_s

    def _targets(self, site: DeviceSet, top: int, reach: Rooms) -> list[int]:
        """The grades to clear room for, best first: all that is within reach, down to the least."""
        if site.offload is None:
            return sorted({top, site.grades - 1})
        # Each grade takes more RAM, and a layer counts for so much that those between matter.
        rooms = dict(site.rooms(NOW))
        grades = {top, site.first_grade(rooms)}
        holders = cheapest_first([device.account for device in site.devices], self._outlook)
        for holder in holders[:OFFLOAD_VICTIMS_TRIED]:
            for account in rooms.keys() & holder.frees.keys():
                rooms[account] += holder.frees[account]
            grades.add(site.first_grade(rooms))
        last = site.last_grade_in_ram(reach)
        return sorted({min(grade, last) for grade in grades if last >= top})

    def _fittings(
        self, site: DeviceSet, grade: int, floor_s: float
    ) -> Iterator[tuple[Fitting, Clearing]]:
        """The cheapest victims for a grade, and the best launch in the room that they leave."""
        waiters, cutoff_s = self._job.prices.waiters, self._cutoff_s(site)
        if floor_s >= cutoff_s:
            return
        needs = site.needs(grade)
        if (clearing := clear(needs, self._outlook, waiters, cutoff_s - floor_s)) is None:
            return
        rooms = clearing.rooms(site.accounts)
        reached = site.first_grade(rooms)
        pooled = site.frame.stages > 1
        if pooled and reached < site.grades:
            hope = self._cost(site, site.even(reached).launch, clearing)
            if hope.total_s >= cutoff_s:
                return
        if fitting := site.best(rooms, reached):
            exact = not pooled and fitting.grade == grade
            yield fitting, clearing if exact else narrow(clearing, fitting.needs(), waiters)
        if pooled and (fitting is None or fitting.grade > grade):
            yield from self._with_slack(site, grade, needs, self._cutoff_s(site) - floor_s)

    def _with_slack(
        self, site: DeviceSet, grade: int, needs: list[MemoryNeed], cutoff_s: float
    ) -> Iterator[tuple[Fitting, Clearing]]:
        """Pooled room that whole layers could not fill: ask for more, and at last for all."""
        outlook, waiters = self._outlook, self._job.prices.waiters
        devices, size = needs[0]
        slack = len(devices) * size // site.step(grade).layers
        roomier = MemoryNeed(devices, min(size + slack, needs[0].room_bytes(outlook)))
        clearing = clear([roomier, *needs[1:]], outlook, waiters, cutoff_s)
        if clearing is None and cutoff_s < inf:
            return
        fitting = site.best(clearing.rooms(site.accounts)) if clearing else None
        if clearing and fitting:
            yield fitting, narrow(clearing, fitting.needs(), waiters)
        else:
            fitting = site.best(site.rooms(outlook))
            if fitting and (clearing := clear(fitting.needs(), outlook, waiters, cutoff_s)):
                yield fitting, clearing

    def _cost(self, site: DeviceSet, launch: Launch, clearing: Clearing) -> Cost:
        sizer, prices = site.sizer, self._job.prices
        start_s = self._job.timers[sizer.engine].times(launch, len(site.hosts), site.speeds).start_s
        # Only an offload's speed depends on its grade.
        if site.offload is not None or site not in self._site_costs:
            self._site_costs[site] = self._site_cost(site, launch)
        fetch_s, drain_s, slowdown_s = self._site_costs[site]
        # The parked models of its GPUs may find no room to wake until it has started.
        blocked_per_s = sum([account.parked_per_s for account, gpu in site.devices if gpu])
        others_s = blocked_per_s * start_s**2 / 2 + (self._move_s if clearing.moves else 0.0)
        return Cost(
            fetch_s=fetch_s,
            drain_s=max(clearing.drain_s, drain_s),
            load_s=prices.waiters * start_s,
            slowdown_s=slowdown_s,
            context_s=prices.context_s(launch.context, sizer.full_context, start_s),
            victims_s=clearing.victims_s + self._yielded_s + others_s,
        )

    def _site_cost(self, site: DeviceSet, launch: Launch) -> tuple[float, float, float]:
        """The fetch, the wait for whatever is under way on the devices, and the slowdown."""
        sizer, prices = site.sizer, self._job.prices
        accounts = [device.account for device in site.devices] or [site.hosts[0].ram]
        readers = site.hosts if sizer.description.ranks else site.hosts[:1]
        wait_s = self._yielding_s
        for account, gpu in site.devices:
            wait_s = max(wait_s, account.books.node.starting_s.get(gpu.key, 0) if gpu else 0)
        return (
            max([prices.fetch_s(sizer.shape, books.node.name) for books in readers]),
            prices.waiters * wait_s,
            self._slowdown_s(sizer, launch, site.machine(), accounts),
        )

    def _slowdown_s(
        self, sizer: Sizer, launch: Launch, machine: Machine, accounts: Sequence[PoolState]
    ) -> float:
        return self._job.prices.slowdown_s(
            typical_request_s(sizer.shape, launch, machine),
            self._job.fastest_s(sizer),
            len(accounts),
            max([account.replicas for account in accounts]),
        )

    def _wake(self, holder: ResidentCost) -> None:
        job, prices = self._job, self._job.prices
        placement = holder.resident.placement
        launch, part = placement.launch, placement.parts[0]
        sizer = job.sizers.get(launch.engine)
        books = holder.books
        if sizer is None or launch.context < max(job.request.min_context, sizer.least_context):
            return
        if len(placement.parts) > 1 or not part.claims.keys() <= books.accounts.keys():
            return
        needs = []
        for key in sorted({*part.claims, books.ram.pool.key}):
            account = books.accounts[key]
            # Rooms count the model's parked instances as gone, but a wake leaves them in place.
            room = account.rooms[NOW] - account.yielded
            more = part.claims.get(key, 0) - holder.frees.get(account, 0)
            if more > 0 and not account.known:
                return
            needs.append(
                MemoryNeed((account,), account.yielded + (more if more > 0 else min(0, room)))
            )
        if (clearing := clear(needs, self._outlook, prices.waiters)) is None:
            return
        devices = [device for device in books.gpus if device.gpu and device.gpu.key in part.gpus]
        machine = machine_of(books.node, [gpu for _, gpu in devices if gpu])
        accounts = [device.account for device in devices] or [books.ram]
        cost = Cost(
            drain_s=clearing.drain_s,
            load_s=prices.waiters * placement.wake_s,
            slowdown_s=self._slowdown_s(sizer, launch, machine, accounts),
            context_s=prices.context_s(launch.context, sizer.full_context, placement.start_s),
            victims_s=clearing.victims_s,
        )
        self._offer(cost, clearing, holder, needs)

    def _offer(
        self,
        cost: Cost,
        clearing: Clearing,
        action: Start | ResidentCost,
        needs: Sequence[MemoryNeed],
    ) -> None:
        self._offers.append(Offer(cost, cost.total_s, clearing, action, needs))
        self._best_s = min(self._best_s, cost.total_s)
