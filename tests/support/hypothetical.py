"""Small simulated clusters in which every invariant is checked after every event."""

from dataclasses import replace

from placement.scheduler.tuning import Tuning
from placement.simulator import Arrival, Faults
from placement.simulator.cluster.world import World
from placement.simulator.experiment import setting_of
from placement.simulator.requests import SimulatedRequest
from tests.support.invariants import Invariants


def model(shape, **keys):
    return {"source": f"named:{shape}", "context": 8192, **keys}


def large(**keys):
    """llama.cpp. One fills a 24 GiB card; it starts in about 6 s."""
    return model("qwen2.5-32b:Q4_K_M", **keys)


def small(**keys):
    """llama.cpp. Three fit on a 24 GiB card; each starts in about 2 s."""
    return model("llama-3.1-8b:Q4_K_M", **keys)


def vllm(**keys):
    """One fills a 24 GiB card; it starts in 37 s and wakes in 1.5 s."""
    return model("llama-3.1-8b", **keys)


def node(name="a", gpus=("24GiB",), ram="64GiB", **keys):
    """A GPU that is given by its size runs at a middling speed."""
    speed = {"bandwidth": "900GB/s", "compute": "135 TFLOPS"}
    gpus = [{"memory": gpu, **speed} if str(gpu).endswith("GiB") else gpu for gpu in gpus]
    return {"name": name, "ram": ram, "gpus": gpus, **keys}


def ask(time_s, name, input_tokens=100, output_tokens=50, conversation=""):
    return Arrival(time_s, name, input_tokens, output_tokens, conversation)


class CheckedWorld(World):
    """A world that shows every step of both state machines, and every ending, to `invariants`."""

    def __init__(self, setting, invariants):
        self.invariants, invariants.world = invariants, self
        super().__init__(setting)
        self.controller.on_step = invariants.scheduler_stepped
        end = self.gateway._end

        def checked_end(request, *outcome):
            invariants.request_ended(request)
            end(request, *outcome)

        self.gateway._end = checked_end

    def join(self, view):
        super().join(view)
        self.nodes[view.name].on_step = self.invariants.node_stepped


def world_of(models, nodes=None, *, policy=None, ram_limit_bytes=None, **changes):
    """`changes` are fields of `Setting`."""
    config = {"models": models, "policy": policy or {}}
    setting = setting_of(config, {"nodes": nodes or [node()]})
    faults, traits = changes.get("faults", Faults()), changes.get("traits") or {}
    exact = not faults.memory_error and all(t.memory_factor <= 1 for t in traits.values())
    invariants = Invariants(estimates_hold=exact)
    nodes = [replace(n, ram=replace(n.ram, limit_bytes=ram_limit_bytes)) for n in setting.nodes]
    tuning = replace(changes.pop("tuning", Tuning()), plan=invariants.plan)
    setting = replace(setting, nodes=nodes, tuning=tuning, **changes)
    return CheckedWorld(setting, invariants)


def send(world, arrival, **keys):
    """Have a request arrive at its time, without waiting for it."""
    request = SimulatedRequest(arrival, **keys)
    world.clock.at(arrival.time_s, world.gateway.arrive, request)
    return request


def phases(world):
    """Each instance part as (model, phase), in order."""
    machines = [each.machine for each in world.nodes.values() if each.machine]
    return sorted((i.model, str(i.phase)) for m in machines for i in m.instances.values())


def spans(world, state, name=None):
    return [s for s in world.timeline() if s.state == state and name in (None, s.model)]


def process_of(world, name):
    return next(pair for pair in world.processes() if pair[1].placement.model == name)


def ttft(request):
    return request.first_token_at - request.arrival.time_s


def errors(requests):
    return [request.error for request in requests if request.error]
