"""Lists the candidates for each launch shape, with an approximate cost to sort them by.

A shape that the node's engine cannot run is never listed. Each function makes one cheap pass over
the nodes. A candidate builds its device sets only if the search goes on to price it.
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
from fit.planner.victims import approx_cost_s
from fit.speed import Machine, machine_of, start_s

MAX_NODES_IN_A_SPLIT = 16
ROOMY_NODES = 8


class Candidate(NamedTuple):
    """One GPU, node or group of nodes that might hold the model."""

    rank: tuple[float, ...]
    """An approximate cost, then tie-breaks. Equal ranks stay in order of node name and GPU."""
    device_sets: Callable[[], Iterable[DeviceSet]]


CandidateSource = Callable[[PlanningJob, int], Iterable[Candidate]]


def _full_and_least(sizer: Sizer, frame: Frame) -> tuple[Sized, Sized]:
    """The launches with the full and with the least context."""
    return sizer.whole(frame), sizer.whole(frame, sizer.contexts - 1)


class ApproxCost:
    """Quick costs of a launch with nothing offloaded, taking memory as linear in the context.

    `device`, `host` and `unified` are pairs of bytes: at the full context, and at the least.
    """

    def __init__(self, job: PlanningJob, sizer: Sizer, frame: Frame, scope: int) -> None:
        self._job, self._sizer, self._frame, self._scope = job, sizer, frame, scope
        full, least = _full_and_least(sizer, frame)
        self.device = (sum(full.device_bytes), sum(least.device_bytes))
        self.host = (full.host_bytes, least.host_bytes)
        self.unified = (self.device[0] + self.host[0], self.device[1] + self.host[1])
        self._start_s = start_s(sizer.shape, full.launch)

    def start_s(self, host: NodeEngine) -> float:
        prices = self._job.prices
        fetch_s = prices.fetch_s(self._sizer.shape, host.node.view.name)
        return fetch_s + prices.waiters * self._start_s

    def slowdown_s(self, machine: Machine, replicas: int) -> float:
        job, sizer = self._job, self._sizer
        request_s = job.request_s(sizer, self._frame, machine)
        return job.prices.slowdown_s(request_s, job.fastest_s(sizer), 1, replicas)

    def room_s(self, pools: Sequence[PoolState], room: int, need: tuple[int, int]) -> float:
        """The cost of evicting for the full context or of shrinking it, whichever is less."""
        full, least = need
        if room >= full:
            return 0.0
        evict_s = approx_cost_s(pools, full - room, self._scope)
        if least == full:
            return evict_s
        sizer = self._sizer
        spare = max(0, room - least) / (full - least)
        context = sizer.least_context + spare * (sizer.full_context - sizer.least_context)
        shrink_s = self._job.prices.context_s(context, sizer.full_context, self._start_s)
        if room < least and shrink_s < evict_s:
            shrink_s += approx_cost_s(pools, least - room, self._scope)
        return min(evict_s, shrink_s)


def _with_approx(
    job: PlanningJob, hosts: Iterable[NodeEngine], frame: Frame, scope: int
) -> Iterator[tuple[NodeEngine, ApproxCost]]:
    """Yields each host that can get the model's files, with its engine's `ApproxCost`."""
    by_sizer: dict[Sizer, ApproxCost] = {}
    for host in hosts:
        if job.has_files(host.node):
            if host.sizer not in by_sizer:
                by_sizer[host.sizer] = ApproxCost(job, host.sizer, frame, scope)
            yield host, by_sizer[host.sizer]


def _tie_breaks(pool: PoolState) -> tuple[float, int]:
    """Prefers the pool with the least traffic, then the tightest fit, which keeps large gaps."""
    return pool.requests_per_s, pool.rooms[NOW]


def _one_set(host: NodeEngine, devices: Sequence[DeviceState], frame: Frame) -> list[DeviceSet]:
    return [DeviceSet(host.sizer, [host.node], devices, frame)]


def on_cpu(job: PlanningJob, scope: int) -> Iterator[Candidate]:
    for host, approx in _with_approx(job, job.cpu_hosts, ON_CPU, scope):
        ram = host.node.ram
        if ram.rooms[scope] >= approx.host[1]:
            cost_s = approx.start_s(host) + approx.room_s([ram], ram.rooms[NOW], approx.host)
            cost_s += approx.slowdown_s(machine_of(host.node.view), ram.replicas)
            yield Candidate((cost_s, *_tie_breaks(ram)), partial(_one_set, host, (), ON_CPU))


def on_one_gpu(job: PlanningJob, scope: int) -> Iterator[Candidate]:
    if job.request.min_gpus > 1:
        return
    for host, approx in _with_approx(job, job.gpu_hosts, ONE_GPU, scope):
        view, ram = host.node.view, host.node.ram
        if ram.rooms[scope] < approx.host[1]:
            continue
        need = approx.unified if view.unified else approx.device
        node_s = approx.start_s(host)
        if not view.unified:
            node_s += approx.room_s([ram], ram.rooms[NOW], approx.host)
        slowdowns: dict[tuple[Card, int], float] = {}
        for device in host.node.gpus:
            pool, gpu = device
            if gpu is None or pool.rooms[scope] < need[1]:
                continue
            kind = (card_of(gpu), pool.replicas)
            if kind not in slowdowns:
                slowdowns[kind] = approx.slowdown_s(machine_of(view, [gpu]), pool.replicas)
            cost_s = node_s + slowdowns[kind] + approx.room_s((pool,), pool.rooms[NOW], need)
            device_sets = partial(_one_set, host, (device,), ONE_GPU)
            yield Candidate((cost_s, *_tie_breaks(pool)), device_sets)


def joinable(host: NodeEngine, scope: int) -> list[DeviceState]:
    """The GPUs that one process may combine, roomiest first. It can use only one MIG instance."""
    devices = [
        device
        for device in host.node.gpus
        if device.gpu and device.pool.rooms[scope] > 0 and device.gpu.key[:4] != "MIG-"
    ]
    devices.sort(key=lambda device: -device.pool.rooms[scope])
    return devices if host.capabilities.multi_gpu and not host.node.view.unified else devices[:1]


def _room(devices: Iterable[DeviceState], scope: int) -> int:
    return sum([device.pool.rooms[scope] for device in devices])


def frames(sizer: Sizer, count: int) -> list[Frame]:
    """The ways to run on `count` GPUs of one node."""
    ways = [Frame(count)]
    if sizer.description.tensor_parallel and count > 1:
        ways.insert(0, Frame(1, count))
    return [frame for frame in ways if not sizer.problem(frame)]


def on_spare_gpus(job: PlanningJob, scope: int) -> Iterator[Candidate]:
    """Splits of a model that also fits on one GPU. They pay only on the nodes with most room."""
    hosts = sorted(job.gpu_hosts, key=lambda host: -_room(host.node.gpus, NOW))
    return on_several_gpus(job, scope, hosts[:ROOMY_NODES])


def on_several_gpus(
    job: PlanningJob, scope: int, hosts: Sequence[NodeEngine] = ()
) -> Iterator[Candidate]:
    for host, approx in _with_approx(job, hosts or job.gpu_hosts, ONE_GPU, scope):
        if len(host.node.gpus) < 2 or host.node.ram.rooms[scope] < approx.host[1]:
            continue
        devices = joinable(host, scope)
        if len(devices) > 1 and _room(devices, scope) >= approx.device[1]:
            rank = _node_rank(host, approx, devices, approx.device)
            yield Candidate(rank, partial(_splits, host, devices, job.request.min_gpus, scope))


def _node_rank(
    host: NodeEngine, approx: ApproxCost, devices: Sequence[DeviceState], need: tuple[int, int]
) -> tuple[float, ...]:
    pools = [device.pool for device in devices]
    room = sum([max(0, pool.rooms[NOW]) for pool in pools])
    machine = machine_of(host.node.view, [gpu for _, gpu in devices[:1] if gpu])
    cost_s = approx.start_s(host) + approx.room_s(pools, room, need)
    return cost_s + approx.slowdown_s(machine, min([p.replicas for p in pools])), -room


def _splits(
    host: NodeEngine, devices: list[DeviceState], fewest: int, scope: int
) -> Iterator[DeviceSet]:
    """Tries the fewest GPUs that could hold the model, one more, and the fewest with no victim."""

    def byte_s(device: DeviceState) -> float:
        costs = [r.approx_s for r in device.pool.residents if r.scope <= scope]
        return sum(costs) / device.pool.rooms[scope]

    cheapest = sorted(devices, key=byte_s)
    freest = sorted(devices, key=lambda device: -device.pool.rooms[NOW])
    enough = 0
    free_for_least = False
    for count in range(max(2, fewest), len(devices) + 1):
        if not (ways := frames(host.sizer, count)):
            return
        full, least = (sum(each.device_bytes) for each in _full_and_least(host.sizer, ways[-1]))
        free, reach = _room(freest[:count], NOW), _room(devices[:count], scope)
        orders = [freest] if free >= (full if free_for_least else least) else []
        if enough < 2 and reach >= least:
            # Trying the roomiest GPUs too guarantees that a split is found if one can fit.
            orders += [cheapest] if _room(cheapest[:count], scope) == reach else [cheapest, devices]
            orders += [] if enough else [freest]
        for chosen in _distinct(orders, count) if orders else ():
            for frame in ways:
                yield DeviceSet(host.sizer, [host.node], chosen, frame)
        if enough and free >= full:
            return
        enough += reach >= full
        free_for_least = free >= least


def _distinct(orders: Sequence[list[DeviceState]], count: int) -> Iterable[list[DeviceState]]:
    """The distinct sets of each order's first `count` GPUs, sorted as on the node."""
    chosen = {frozenset([pool for pool, _ in order[:count]]): None for order in orders}
    gpus = orders[0][0].pool.node.gpus
    return [[device for device in gpus if device.pool in pools] for pools in chosen]


def offloaded(job: PlanningJob, scope: int) -> Iterator[Candidate]:
    """Launches with some weights in RAM. On unified memory that frees nothing, so it has none."""
    for host, approx in _with_approx(job, job.gpu_hosts, ONE_GPU, scope):
        if can_offload(host) and host.node.ram.rooms[scope] >= approx.host[1]:
            roomiest = max(host.node.gpus, key=lambda device: device.pool.rooms[scope])
            devices = joinable(host, scope) or [roomiest]
            room = _room(devices, scope)
            if room > 0 and room + host.node.ram.rooms[scope] >= host.sizer.shape.weight_bytes:
                in_ram = max(0, approx.device[1] - room)
                rank = _node_rank(host, approx, devices, (min(room, approx.device[1]),) * 2)
                device_sets = partial(_offloads, host, devices, job.request.min_gpus)
                yield Candidate((in_ram, *rank), device_sets)


def can_offload(host: NodeEngine) -> bool:
    capabilities = host.capabilities
    experts = capabilities.expert_offload and host.sizer.shape.expert_bytes > 0
    return not host.node.view.unified and (capabilities.layer_offload or experts)


def _offloads(host: NodeEngine, devices: list[DeviceState], fewest: int) -> Iterator[DeviceSet]:
    """Tries all the GPUs and also fewer: a nearly full GPU adds more overhead than room."""
    orders = (devices, sorted(devices, key=lambda device: -device.pool.rooms[NOW]))
    for count in sorted({len(devices), len(devices) - 1, len(devices) // 2, fewest}, reverse=True):
        for chosen in _distinct(orders, count) if fewest <= count <= len(devices) else ():
            yield from offload_sets(host, chosen)


def offload_sets(host: NodeEngine, devices: Sequence[DeviceState]) -> Iterator[DeviceSet]:
    """The offloads on these GPUs: one set at the least context, then one at the full context."""
    sizer, capabilities = host.sizer, host.capabilities
    for frame in frames(sizer, len(devices))[:1]:
        for context in sorted({sizer.least_context, sizer.full_context}):
            steps = sizer.offload_steps(context, frame, capabilities.expert_offload)
            if not capabilities.layer_offload:
                steps = [step for step in steps if step.layers == sizer.all_layers]
            if steps:
                yield DeviceSet(sizer, [host.node], devices, frame, steps)


def across_gpu_nodes(job: PlanningJob, scope: int) -> Iterator[Candidate]:
    for sizer in job.sizers.values():
        hosts = [h for h in _networked(job, job.gpu_hosts, sizer) if joinable(h, scope)]
        for order_by in sorted({NOW, scope}):
            hosts = sorted(hosts, key=lambda host: -_room(joinable(host, order_by), order_by))
            yield Candidate((), partial(_node_splits, job, hosts, scope, _gpu_sets))


def across_cpu_nodes(job: PlanningJob, scope: int) -> Iterator[Candidate]:
    for sizer in [sizer for sizer in job.sizers.values() if not sizer.description.ranks]:
        hosts = [h for h in _networked(job, job.cpu_hosts, sizer) if h.node.ram.rooms[scope] > 0]
        for order_by in sorted({NOW, scope}):
            hosts = sorted(hosts, key=lambda host: -host.node.ram.rooms[order_by])
            yield Candidate((), partial(_node_splits, job, hosts, scope, _cpu_sets))


def _networked(job: PlanningJob, hosts: Iterable[NodeEngine], sizer: Sizer) -> list[NodeEngine]:
    return [
        host
        for host in (hosts if job.policy.split_across_nodes else ())
        if host.sizer is sizer
        and host.capabilities.multi_node
        and host.node.ram.known
        and (not sizer.description.ranks or job.has_files(host.node))
    ]


def _groups(job: PlanningJob, hosts: list[NodeEngine]) -> Iterator[list[NodeEngine]]:
    """Growing groups of the roomiest nodes. The first of each has the files, or can get them."""
    heads = [host for host in hosts if job.has_files(host.node)]
    for count in range(2, min(len(hosts), MAX_NODES_IN_A_SPLIT) + 1) if heads else ():
        head = min(
            [host for host in hosts[:count] if job.has_files(host.node)] or heads[:1],
            key=lambda host: job.prices.fetch_s(host.sizer.shape, host.node.view.name),
        )
        yield [head, *[host for host in hosts if host is not head][: count - 1]]


def _node_splits(
    job: PlanningJob,
    hosts: list[NodeEngine],
    scope: int,
    sets_on: Callable[[list[NodeEngine], int], Iterator[DeviceSet]],
) -> Iterator[DeviceSet]:
    """Tries growing groups, up to one node more than the first with room for the full context."""
    most = MAX_NODES_IN_A_SPLIT
    for group in _groups(job, hosts):
        if len(group) > most:
            return
        for device_set in sets_on(group, scope):
            yield device_set
            layout = device_set.best(device_set.rooms(scope))
            if layout and layout.sized.launch.context == device_set.sizer.full_context:
                most = min(most, len(group) + 1)


def _gpu_sets(group: list[NodeEngine], scope: int) -> Iterator[DeviceSet]:
    sizer = group[0].sizer
    gpus = [joinable(host, scope) for host in group]
    ways = [Frame(sum(map(len, gpus)))]
    if sizer.description.ranks:
        # Such an engine needs the same number of GPUs on every node.
        each = min(map(len, gpus))
        gpus = [devices[:each] for devices in gpus]
        ways = list({Frame(len(group), each): None, Frame(len(group) * each): None})
    devices = [device for devices in gpus for device in devices]
    for frame in ways:
        if not sizer.problem(frame):
            yield DeviceSet(sizer, [host.node for host in group], devices, frame)


def _cpu_sets(group: list[NodeEngine], scope: int) -> Iterator[DeviceSet]:
    sizer, nodes = group[0].sizer, [host.node for host in group]
    frame = Frame(len(group) - 1, cpu_devices=True)
    devices = [DeviceState(other.ram, None) for other in nodes[1:]]
    if not sizer.problem(frame):
        for context in sorted({sizer.least_context, sizer.full_context}):
            steps = sizer.offload_steps(context, frame, experts=False)
            yield DeviceSet(sizer, nodes, devices, frame, steps)
