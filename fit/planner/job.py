"""What one planning run shares: the request, the cluster, the prices and each node's engine."""

from typing import NamedTuple

from fit.cards import card_of
from fit.engines import preferred_engines
from fit.launch import Engine, Frame, Launch
from fit.planner.costs import Prices, typical_request_s
from fit.planner.device_set import DeviceSet
from fit.planner.sizing import Sizer, sizer_for
from fit.planner.state import ClusterState, NodeState
from fit.planner.timing import Timer, Times
from fit.request import FitPolicy, FitRequest
from fit.snapshot import Capabilities
from fit.speed import Machine, machine_of

ON_CPU = Frame(0)
ONE_GPU = Frame(1)


class NodeEngine(NamedTuple):
    """A node, with the engine that would run the model there."""

    node: NodeState
    sizer: Sizer
    capabilities: Capabilities


def engines_to_try(request: FitRequest, *, gpu: bool) -> list[Engine]:
    """In order of preference. A node uses the first that it has, whether or not that one fits."""
    engines = preferred_engines(request.rules.engine, gpu=gpu)
    return [engine for engine in engines if engine in request.shapes]


def _gpu_excess_bytes(cluster: ClusterState, engine: Engine) -> int:
    """The most that a selftest saw any card use beyond its estimate. It is added on all cards."""
    return max(
        [
            measured.excess_bytes
            for node in cluster.nodes
            if (capabilities := node.view.engines.get(engine)) and capabilities.speeds
            for measured in capabilities.speeds.gpus
            if any(gpu.name == measured.name for gpu in node.view.gpus)
        ],
        default=0,
    )


class PlanningJob:
    def __init__(self, cluster: ClusterState, request: FitRequest, policy: FitPolicy) -> None:
        self.cluster = cluster
        self.request = request
        self.policy = policy
        self.prices = Prices(request, policy)
        self.sizers = {
            engine: sizer_for(engine, request, _gpu_excess_bytes(cluster, engine))
            for engine in engines_to_try(request, gpu=True)
        }
        self._timers = {e: Timer(sizer.shape, request.measured) for e, sizer in self.sizers.items()}
        device = request.rules.device
        any_gpu = any(node.gpus for node in cluster.nodes)
        self.wants_gpu = device == "gpu" or (device != "cpu" and any_gpu)
        self.gpu_hosts = self._hosts(gpu=True) if self.wants_gpu else []
        self.cpu_hosts = self._hosts(gpu=False) if device == "any" or not self.wants_gpu else []
        self._request_s: dict[tuple[Engine, Frame, Machine], float] = {}
        self._fastest_s: dict[Engine, float] = {}

    def _hosts(self, *, gpu: bool) -> list[NodeEngine]:
        frame = ONE_GPU if gpu else ON_CPU
        sizers = [self.sizers[engine] for engine in engines_to_try(self.request, gpu=gpu)]
        sizers = [
            sizer
            for sizer in sizers
            if self.request.min_context <= sizer.full_context and not sizer.problem(frame)
        ]
        hosts = []
        for node in self.cluster.nodes:
            for sizer in sizers if node.gpus or not gpu else ():
                capabilities = node.view.engines.get(sizer.engine)
                if capabilities and (capabilities.gpu if gpu else capabilities.cpu):
                    hosts.append(NodeEngine(node, sizer, capabilities))
                    break
        return hosts

    def has_files(self, node: NodeState) -> bool:
        return self.request.nodes is None or node.view.name in self.request.nodes

    def times(self, device_set: DeviceSet, launch: Launch) -> Times:
        speeds = device_set.nodes[0].view.engines[launch.engine].speeds
        return self._timers[launch.engine].times(launch, len(device_set.nodes), speeds)

    def request_s(self, sizer: Sizer, frame: Frame, machine: Machine) -> float:
        """The time of a typical request with nothing offloaded."""
        key = (sizer.engine, frame, machine)
        if (seconds := self._request_s.get(key)) is None:
            launch = sizer.whole(frame).launch
            seconds = self._request_s[key] = typical_request_s(sizer.shape, launch, machine)
        return seconds

    def fastest_s(self, sizer: Sizer) -> float:
        """The time of a typical request on the fastest device, which slowdowns are counted from."""
        if sizer.engine not in self._fastest_s:
            frame = ONE_GPU if self.gpu_hosts else ON_CPU
            machines = {
                machine_of(node.view, [gpu])
                for node, _, _ in self.gpu_hosts
                for gpu in {card_of(gpu): gpu for gpu in node.view.gpus}.values()
            } or {machine_of(node.view) for node, _, _ in self.cpu_hosts}
            self._fastest_s[sizer.engine] = min(
                [self.request_s(sizer, frame, machine) for machine in machines], default=0.0
            )
        return self._fastest_s[sizer.engine]
