"""From what a user has (files, records or plain data) to a run's result."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from fit.launch import Engine
from fit.shape import ModelShape
from fit.snapshot import NodeView, Pool, Snapshot
from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record, suggest
from placement.errors import InputError, ModelError
from placement.hardware.file import STATE_SPEED, Hardware
from placement.hardware.hypothetical import hypothetical_snapshot
from placement.hardware.named_models import hypothetical_inspection
from placement.models.store.records import Inspection
from placement.simulator.baselines import POLICIES
from placement.simulator.cluster.faults import Faults
from placement.simulator.cluster.world import Setting, World
from placement.simulator.requests import Arrival
from placement.simulator.results import Result
from placement.simulator.traces.trace import TraceLike, load_trace
from placement.simulator.traits import Traits

MAX_NODES = 1000

Config = Catalogue | Mapping[str, Any] | Path | str
Machines = Hardware | Snapshot | Mapping[str, Any] | Path | str


def simulate(
    config: Config,
    hardware: Machines,
    trace: TraceLike,
    *,
    policy: str = "roost",
    seed: int = 0,
    traits: Mapping[str, Traits] | None = None,
    faults: Faults | None = None,
) -> Result:
    """Replay a trace. `config` and `hardware` are files, or what those files would hold.

    Rows that name no model are shared out by `seed`, the k-th model in proportion to 1 / k.
    Raises InputError.
    """
    if policy not in POLICIES:
        raise InputError(f"there is no policy {policy!r}; {suggest(policy, POLICIES)}")
    setting = setting_of(config, hardware)
    check_speeds(setting.nodes, hardware)
    setting = replace(setting, seed=seed, traits=traits, faults=faults or Faults())
    for name in traits or ():
        if name not in setting.catalogue.models:
            raise InputError(f"traits: the catalogue has no model {name!r}")
    return run(setting, load_trace(trace).for_models(setting.catalogue, seed).rows, policy)


def run(setting: Setting, trace: Sequence[Arrival], policy: str = "roost") -> Result:
    """A policy with several forms gets the result of its best: fewest failures, then least wait."""
    results = []
    for variant in POLICIES[policy](setting, trace):
        world = World(variant)
        world.play(trace)
        results.append(Result.of(policy, world, setting.traits or ()))
    if len(results) == 1:
        return results[0]
    return min(results, key=lambda result: (result.failures, result.ttft["mean"] or inf))


def setting_of(config: Config, hardware: Machines) -> Setting:
    catalogue = _trusting(load_record(config, Catalogue))
    where = config if isinstance(config, Path | str) else "config"
    if not catalogue.models:
        raise InputError(f"{where}: `models` is empty; list at least one")
    inspections = {name: _inspection(catalogue, name, where) for name in catalogue.models}

    def shapes_of(model: str) -> Mapping[Engine, ModelShape]:
        return inspections[model].shapes

    where = hardware if isinstance(hardware, Path | str) else "hardware"
    if not isinstance(hardware, Snapshot):
        hardware = hypothetical_snapshot(
            load_record(hardware, Hardware), catalogue, shapes_of, str(where)
        )
    if len(hardware.nodes) > MAX_NODES:
        raise InputError(f"{where}: a simulation has at most {MAX_NODES} nodes; list fewer")
    residents = {r.id: r for node in hardware.nodes for r in node.residents}.values()
    demand: defaultdict[str, float] = defaultdict(float)
    for resident in residents:
        demand[resident.placement.model] += resident.requests_per_s
    return Setting(
        demand=demand,
        catalogue=catalogue,
        inspections=inspections,
        nodes=[emptied(node) for node in hardware.nodes],
        resident=[
            r.placement for r in residents if not r.parked and r.placement.model in inspections
        ],
        parked=[r.placement for r in residents if r.parked and r.placement.model in inspections],
    )


def check_speeds(nodes: Iterable[NodeView], hardware: Machines) -> None:
    """A card's size is enough to plan its memory, but not to time it. Live cards have names."""
    where = hardware if isinstance(hardware, Path | str) else "hardware"
    for node in nodes:
        for gpu in node.gpus:
            if not (gpu.name or gpu.flops or gpu.free_bytes is None):
                raise InputError(
                    f"{where}: GPU {gpu.index} of the node {node.name!r} has a size but no speed; "
                    f"name the card, like `name: RTX 4090`, or {STATE_SPEED}"
                )


def _trusting(catalogue: Catalogue) -> Catalogue:
    """Imagined hardware counts as a trusted network."""
    keys = catalogue.policy.model_dump() | {"trusted_network": "127.0.0.0/8"}
    return catalogue.model_copy(update={"policy": type(catalogue.policy)(**keys)})


def _inspection(catalogue: Catalogue, name: str, where: Path | str) -> Inspection:
    spec = catalogue.models[name]
    try:
        inspection = hypothetical_inspection(spec)
    except ModelError as error:
        raise InputError(f"{where}: models.{name}.source: {error}") from None
    if (engine := spec.rules.engine) and engine in inspection.unusable:
        raise InputError(f"{where}: models.{name}.engine: {inspection.unusable[engine]}")
    return replace(inspection, fingerprint=name)


def emptied(node: NodeView) -> NodeView:
    """The node with nothing of Roost's on it."""

    def pool(old: Pool) -> Pool:
        ours = sum(resident.seen.get(old.key, 0) for resident in node.residents)
        if old.free_bytes is None:
            return old
        return replace(old, free_bytes=min(old.total_bytes, old.free_bytes + ours))

    gpus = tuple(map(pool, node.gpus))
    return replace(node, ram=pool(node.ram), gpus=gpus, residents=(), starting_s={})
