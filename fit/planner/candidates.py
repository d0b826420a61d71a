"""Where to look: the sites of each launch shape, grouped into prospects with a rough cost.

A shape that the node's engine cannot run is never listed. Each function takes one pass over the
nodes and leaves the real work to whoever follows a prospect up.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from fit.cards import Card, card_of
from fit.launch import Frame
from fit.planner.device_set import DeviceSet
from fit.planner.job import ON_CPU, ONE_GPU, NodeEngine, PlanningJob
from fit.planner.sizing import Sized, Sizer
from fit.planner.state import NOW, DeviceState, PoolState
from fit.planner.victims import rough_cost_s
from fit.speed import Machine, machine_of, start_s

MAX_NODES_IN_A_SPLIT = 16
ROOMY_NODES = 8


class Candidate(NamedTuple):
    rank: tuple[float, ...]
    """A rough cost, then tie-breaks. Equal ranks keep the ledger's order."""
    sites: Callable[[], Iterable[DeviceSet]]


Family = Callable[[PlanningJob, int], Iterable[Candidate]]


def ends(sizer: Sizer, frame: Frame) -> tuple[Sized, Sized]:
    """The launches with the full and with the least context."""
    return (
        sizer.size(sizer.whole_step(0, frame), frame),
        sizer.size(sizer.whole_step(sizer.contexts - 1, frame), frame),
    )


class Rough:
    """Rough costs of one engine's whole launch, taking its need to be linear in the context."""

    def __init__(self, job: PlanningJob, sizer: Sizer, frame: Frame, outlook: int) -> None:
        self._job, self._sizer, self._frame, self._outlook = job, sizer, frame, outlook
        full, least = ends(sizer, frame)
        self.device = (sum(full.device_bytes), sum(least.device_bytes))
        self.host = (full.host_bytes, least.host_bytes)
        self.unified = (self.device[0] + self.host[0], self.device[1] + self.host[1])
        self._start_s = start_s(sizer.shape, full.launch)

    def start_s(self, host: NodeEngine) -> float:
        prices = self._job.prices
        fetch_s = prices.fetch_s(self._sizer.shape, host.books.node.name)
        return fetch_s + prices.waiters * self._start_s

    def slowdown_s(self, machine: Machine, replicas: int) -> float:
        job, sizer = self._job, self._sizer
        request_s = job.request_s(sizer, self._frame, machine)
        return job.prices.slowdown_s(request_s, job.fastest_s(sizer), 1, replicas)

    def room_s(self, accounts: Sequence[PoolState], room: int, need: tuple[int, int]) -> float:
        """Evicting for the full context, or shrinking to what is free, whichever costs less."""
        full, least = need
        if room >= full:
            return 0.0
        evict_s = rough_cost_s(accounts, full - room, self._outlook)
        if least == full:
            return evict_s
        sizer = self._sizer
        spare = max(0, room - least) / (full - least)
        context = sizer.least_context + spare * (sizer.full_context - sizer.least_context)
        shrink_s = self._job.prices.context_s(context, sizer.full_context, self._start_s)
        if room < least and shrink_s < evict_s:
            shrink_s += rough_cost_s(accounts, least - room, self._outlook)
        return min(evict_s, shrink_s)


def _with_rough(
    job: PlanningJob, hosts: Iterable[NodeEngine], frame: Frame, outlook: int
) -> Iterator[tuple[NodeEngine, Rough]]:
    """The hosts that can get the model's files."""
    roughs: dict[Sizer, Rough] = {}
    for host in hosts:
        if job.has_files(host.books):
            if host.sizer not in roughs:
                roughs[host.sizer] = Rough(job, host.sizer, frame, outlook)
            yield host, roughs[host.sizer]


def _tie_breaks(account: PoolState) -> tuple[float, int]:
    """Quiet neighbours first; then the tightest fit, which keeps the large gaps whole."""
    return account.requests_per_s, account.rooms[NOW]


def _one_site(host: NodeEngine, devices: Sequence[DeviceState], frame: Frame) -> list[DeviceSet]:
    return [DeviceSet(host.sizer, [host.books], devices, frame)]


def on_cpu(job: PlanningJob, outlook: int) -> Iterator[Candidate]:
    for host, rough in _with_rough(job, job.cpu_hosts, ON_CPU, outlook):
        ram = host.books.ram
        if ram.rooms[outlook] >= rough.host[1]:
            cost_s = rough.start_s(host) + rough.room_s([ram], ram.rooms[NOW], rough.host)
            cost_s += rough.slowdown_s(machine_of(host.books.node), ram.replicas)
            yield Candidate((cost_s, *_tie_breaks(ram)), partial(_one_site, host, (), ON_CPU))


def on_one_gpu(job: PlanningJob, outlook: int) -> Iterator[Candidate]:
    if job.request.min_gpus > 1:
        return
    for host, rough in _with_rough(job, job.gpu_hosts, ONE_GPU, outlook):
        node, ram = host.books.node, host.books.ram
        if ram.rooms[outlook] < rough.host[1]:
            continue
        need = rough.unified if node.unified else rough.device
        node_s = rough.start_s(host)
        if not node.unified:
            node_s += rough.room_s([ram], ram.rooms[NOW], rough.host)
        slowdowns: dict[tuple[Card, int], float] = {}
        for device in host.books.gpus:
            account, gpu = device
            if gpu is None or account.rooms[outlook] < need[1]:
                continue
            kind = (card_of(gpu), account.replicas)
            if kind not in slowdowns:
                slowdowns[kind] = rough.slowdown_s(machine_of(node, [gpu]), account.replicas)
            cost_s = node_s + slowdowns[kind] + rough.room_s((account,), account.rooms[NOW], need)
            sites = partial(_one_site, host, (device,), ONE_GPU)
            yield Candidate((cost_s, *_tie_breaks(account)), sites)


def joinable(host: NodeEngine, outlook: int) -> list[DeviceState]:
    """The GPUs that one process may combine, roomiest first. It can use only one MIG instance."""
    devices = [
        device
        for device in host.books.gpus
        if device.gpu and device.account.rooms[outlook] > 0 and device.gpu.key[:4] != "MIG-"
    ]
    devices.sort(key=lambda device: -device.account.rooms[outlook])
    return devices if host.abilities.multi_gpu and not host.books.node.unified else devices[:1]


def _room(devices: Iterable[DeviceState], outlook: int) -> int:
    return sum([device.account.rooms[outlook] for device in devices])


def frames(sizer: Sizer, count: int) -> list[Frame]:
    """The ways to run on `count` GPUs of one node."""
    ways = [Frame(count)]
    if sizer.description.tensor_parallel and count > 1:
        ways.insert(0, Frame(1, count))
    return [frame for frame in ways if not sizer.problem(frame)]


def on_spare_gpus(job: PlanningJob, outlook: int) -> Iterator[Candidate]:
    """For a model that fits on one GPU, a split pays only where much room lies unused."""
    hosts = sorted(job.gpu_hosts, key=lambda host: -_room(host.books.gpus, NOW))
    return on_several_gpus(job, outlook, hosts[:ROOMY_NODES])


def on_several_gpus(
    job: PlanningJob, outlook: int, hosts: Sequence[NodeEngine] = ()
) -> Iterator[Candidate]:
    for host, rough in _with_rough(job, hosts or job.gpu_hosts, ONE_GPU, outlook):
        if len(host.books.gpus) < 2 or host.books.ram.rooms[outlook] < rough.host[1]:
            continue
        devices = joinable(host, outlook)
        if len(devices) > 1 and _room(devices, outlook) >= rough.device[1]:
            rank = _node_rank(host, rough, devices, rough.device)
            yield Candidate(rank, partial(_splits, host, devices, job.request.min_gpus, outlook))


def _node_rank(
    host: NodeEngine, rough: Rough, devices: Sequence[DeviceState], need: tuple[int, int]
) -> tuple[float, ...]:
    accounts = [device.account for device in devices]
    room = sum([max(0, account.rooms[NOW]) for account in accounts])
    machine = machine_of(host.books.node, [gpu for _, gpu in devices[:1] if gpu])
    cost_s = rough.start_s(host) + rough.room_s(accounts, room, need)
    return cost_s + rough.slowdown_s(machine, min([a.replicas for a in accounts])), -room


def _splits(
    host: NodeEngine, devices: list[DeviceState], fewest: int, outlook: int
) -> Iterator[DeviceSet]:
    """The fewest GPUs that could hold it, one more than that, and the fewest that are free."""

    def byte_s(device: DeviceState) -> float:
        account = device.account
        return sum([h.rough_s for h in account.holders if h.outlook <= outlook]) / _room(
            [device], outlook
        )

    cheapest = sorted(devices, key=byte_s)
    freest = sorted(devices, key=lambda device: -device.account.rooms[NOW])
    enough = 0
    free_for_least = False
    for count in range(max(2, fewest), len(devices) + 1):
        if not (ways := frames(host.sizer, count)):
            return
        full, least = (sum(sized.device_bytes) for sized in ends(host.sizer, ways[-1]))
        free, reach = _room(freest[:count], NOW), _room(devices[:count], outlook)
        orders = [freest] if free >= (full if free_for_least else least) else []
        if enough < 2 and reach >= least:
            # The roomiest GPUs are what makes sure that a split which can fit is found.
            orders += (
                [cheapest] if _room(cheapest[:count], outlook) == reach else [cheapest, devices]
            )
            orders += [] if enough else [freest]
        for chosen in _distinct(orders, count) if orders else ():
            for frame in ways:
                yield DeviceSet(host.sizer, [host.books], chosen, frame)
        if enough and free >= full:
            return
        enough += reach >= full
        free_for_least = free >= least


def _distinct(orders: Sequence[list[DeviceState]], count: int) -> Iterable[list[DeviceState]]:
    """The first `count` of each order, in the node's own order."""
    chosen = {frozenset([account for account, _ in order[:count]]): None for order in orders}
    gpus = orders[0][0].account.books.gpus
    return [[device for device in gpus if device.account in accounts] for accounts in chosen]


def offloaded(job: PlanningJob, outlook: int) -> Iterator[Candidate]:
    """On unified memory an offload frees nothing, so none is listed."""
    for host, rough in _with_rough(job, job.gpu_hosts, ONE_GPU, outlook):
        if can_offload(host) and host.books.ram.rooms[outlook] >= rough.host[1]:
            devices = joinable(host, outlook) or [
                max(host.books.gpus, key=lambda device: device.account.rooms[outlook])
            ]
            room = _room(devices, outlook)
            if room > 0 and room + host.books.ram.rooms[outlook] >= host.sizer.shape.weight_bytes:
                in_ram = max(0, rough.device[1] - room)
                rank = _node_rank(host, rough, devices, (min(room, rough.device[1]),) * 2)
                yield Candidate(
                    (in_ram, *rank), partial(_offloads, host, devices, job.request.min_gpus)
                )


def can_offload(host: NodeEngine) -> bool:
    abilities = host.abilities
    experts = abilities.expert_offload and host.sizer.shape.expert_bytes > 0
    return not host.books.node.unified and (abilities.layer_offload or experts)


def _offloads(host: NodeEngine, devices: list[DeviceState], fewest: int) -> Iterator[DeviceSet]:
    """On all the GPUs, and on fewer: a nearly full one costs more than it holds."""
    orders = (devices, sorted(devices, key=lambda device: -device.account.rooms[NOW]))
    for count in sorted({len(devices), len(devices) - 1, len(devices) // 2, fewest}, reverse=True):
        for chosen in _distinct(orders, count) if fewest <= count <= len(devices) else ():
            yield from offload_sites(host, chosen)


def offload_sites(host: NodeEngine, devices: Sequence[DeviceState]) -> Iterator[DeviceSet]:
    """With the least context, then with the full one."""
    sizer, abilities = host.sizer, host.abilities
    for frame in frames(sizer, len(devices))[:1]:
        for context in sorted({sizer.least_context, sizer.full_context}):
            steps = sizer.offload_steps(context, frame, abilities.expert_offload)
            if not abilities.layer_offload:
                steps = [step for step in steps if step.layers == sizer.all_layers]
            if steps:
                yield DeviceSet(sizer, [host.books], devices, frame, steps)


def across_gpu_nodes(job: PlanningJob, outlook: int) -> Iterator[Candidate]:
    for sizer in job.sizers.values():
        hosts = [h for h in _networked(job, job.gpu_hosts, sizer) if joinable(h, outlook)]
        for view in sorted({NOW, outlook}):
            hosts = sorted(hosts, key=lambda host: -_room(joinable(host, view), view))
            yield Candidate((), partial(_gpu_node_splits, job, hosts, outlook))


def across_cpu_nodes(job: PlanningJob, outlook: int) -> Iterator[Candidate]:
    for sizer in [sizer for sizer in job.sizers.values() if not sizer.description.ranks]:
        hosts = [h for h in _networked(job, job.cpu_hosts, sizer) if h.books.ram.rooms[outlook] > 0]
        for view in sorted({NOW, outlook}):
            hosts = sorted(hosts, key=lambda host: -host.books.ram.rooms[view])
            yield Candidate((), partial(_cpu_node_splits, job, hosts, outlook))


def _networked(job: PlanningJob, hosts: Iterable[NodeEngine], sizer: Sizer) -> list[NodeEngine]:
    return [
        host
        for host in (hosts if job.policy.split_across_nodes else ())
        if host.sizer is sizer
        and host.abilities.multi_node
        and host.books.ram.known
        and (not sizer.description.ranks or job.has_files(host.books))
    ]


def _groups(job: PlanningJob, hosts: list[NodeEngine]) -> Iterator[list[NodeEngine]]:
    """Ever more of the roomiest nodes, led by one that has the files or else can get them."""
    heads = [host for host in hosts if job.has_files(host.books)]
    for count in range(2, min(len(hosts), MAX_NODES_IN_A_SPLIT) + 1) if heads else ():
        head = min(
            [host for host in hosts[:count] if job.has_files(host.books)] or heads[:1],
            key=lambda host: job.prices.fetch_s(host.sizer.shape, host.books.node.name),
        )
        yield [head, *[host for host in hosts if host is not head][: count - 1]]


def _until_enough(sites: Iterable[DeviceSet], outlook: int) -> Iterator[DeviceSet]:
    """Ends one node after the first group that has room for its best launch."""
    most = MAX_NODES_IN_A_SPLIT
    for site in sites:
        if len(site.hosts) > most:
            return
        yield site
        fitting = site.best(site.rooms(outlook))
        if fitting and fitting.sized.launch.context == site.sizer.full_context:
            most = min(most, len(site.hosts) + 1)


def _gpu_node_splits(
    job: PlanningJob, hosts: list[NodeEngine], outlook: int
) -> Iterator[DeviceSet]:
    def sites() -> Iterator[DeviceSet]:
        for group in _groups(job, hosts):
            sizer = group[0].sizer
            gpus = [joinable(host, outlook) for host in group]
            ways = [Frame(sum(map(len, gpus)))]
            if sizer.description.ranks:
                # Every node gives as many GPUs as the others.
                each = min(map(len, gpus))
                gpus = [devices[:each] for devices in gpus]
                ways = list({Frame(len(group), each): None, Frame(len(group) * each): None})
            devices = [device for devices in gpus for device in devices]
            for frame in ways:
                if not sizer.problem(frame):
                    yield DeviceSet(sizer, [host.books for host in group], devices, frame)

    return _until_enough(sites(), outlook)


def _cpu_node_splits(
    job: PlanningJob, hosts: list[NodeEngine], outlook: int
) -> Iterator[DeviceSet]:
    def sites() -> Iterator[DeviceSet]:
        for group in _groups(job, hosts):
            sizer, books = group[0].sizer, [host.books for host in group]
            frame = Frame(len(group) - 1, cpu_devices=True)
            devices = [DeviceState(other.ram, None) for other in books[1:]]
            for context in sorted({sizer.least_context, sizer.full_context}):
                if not sizer.problem(frame):
                    steps = sizer.offload_steps(context, frame, experts=False)
                    yield DeviceSet(sizer, books, devices, frame, steps)

    return _until_enough(sites(), outlook)
