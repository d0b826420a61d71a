"""`simulate`: turns a user's files or dicts into a `Setting`, runs it, and collects the result."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from fit.snapshot import NodeView, Pool, Snapshot
from placement.config.catalogue import Catalogue
from placement.config.yaml_file import label_of, load_record, suggest
from placement.errors import InputError, ModelError
from placement.hardware.file import STATE_SPEED, Hardware
from placement.hardware.hypothetical import hypothetical_snapshot
from placement.hardware.named_models import hypothetical_inspection
from placement.models.records import Inspection
from placement.simulator.baselines import POLICIES
from placement.simulator.cluster.world import World
from placement.simulator.requests import Arrival
from placement.simulator.results import Result, assumptions, outcome_of
from placement.simulator.setting import Faults, Setting, Traits, with_policy
from placement.simulator.traces.trace import TraceLike, load_trace

MAX_NODES = 1000

ConfigLike = Catalogue | Mapping[str, Any] | Path | str
HardwareLike = Hardware | Snapshot | Mapping[str, Any] | Path | str


def simulate(
    config: ConfigLike,
    hardware: HardwareLike,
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
    _check_speeds(setting.nodes, label_of(hardware, "hardware"))
    setting = replace(setting, seed=seed, traits=traits, faults=faults or Faults())
    for name in traits or ():
        if name not in setting.catalogue.models:
            raise InputError(f"traits: the catalogue has no model {name!r}")
    rows = load_trace(trace).for_models(setting.catalogue, seed).rows
    results = (_run(variant, rows, policy) for variant in POLICIES[policy](setting, rows))
    return min(results, key=lambda result: (result.failures, result.ttft["mean"] or inf))


def _run(setting: Setting, trace: Sequence[Arrival], policy: str) -> Result:
    world = World(setting)
    requests = world.play(trace)
    return Result(
        policy=policy,
        requests=list(map(outcome_of, requests)),
        timeline=world.timeline(),
        decisions=world.env.decisions,
        problems={r.arrival.model: r.message for r in reversed(requests) if r.message},
        assumptions=assumptions(setting.traits or ()),
    )


def setting_of(config: ConfigLike, hardware: HardwareLike) -> Setting:
    # Hypothetical hardware counts as a trusted network, so models may be split across its nodes.
    catalogue = with_policy(load_record(config, Catalogue), trusted_network="127.0.0.0/8")
    where = label_of(config, "config")
    if not catalogue.models:
        raise InputError(f"{where}: `models` is empty; list at least one")
    inspections = {name: _inspection(catalogue, name, where) for name in catalogue.models}
    where = label_of(hardware, "hardware")
    if not isinstance(hardware, Snapshot):
        nodes = load_record(hardware, Hardware)
        hardware = hypothetical_snapshot(nodes, catalogue, lambda m: inspections[m].shapes, where)
    if len(hardware.nodes) > MAX_NODES:
        raise InputError(f"{where}: a simulation has at most {MAX_NODES} nodes; list fewer")
    residents = {r.id: r for node in hardware.nodes for r in node.residents}.values()
    demand: defaultdict[str, float] = defaultdict(float)
    for resident in residents:
        demand[resident.placement.model] += resident.requests_per_s
    listed = [r for r in residents if r.placement.model in inspections]
    return Setting(
        demand=demand,
        catalogue=catalogue,
        inspections=inspections,
        nodes=[emptied(node) for node in hardware.nodes],
        resident=[r.placement for r in listed if not r.parked],
        parked=[r.placement for r in listed if r.parked],
    )


def _check_speeds(nodes: Iterable[NodeView], where: str) -> None:
    """Refuse a GPU that has only a size: that is enough to plan memory, but not to time work."""
    for node in nodes:
        for gpu in node.gpus:
            if not (gpu.name or gpu.flops or gpu.free_bytes is None):
                raise InputError(
                    f"{where}: GPU {gpu.index} of the node {node.name!r} has a size but no speed; "
                    f"name the card, like `name: RTX 4090`, or {STATE_SPEED}"
                )


def _inspection(catalogue: Catalogue, name: str, where: str) -> Inspection:
    spec = catalogue.models[name]
    try:
        inspection = hypothetical_inspection(spec)
    except ModelError as error:
        raise InputError(f"{where}: models.{name}.source: {error}") from None
    if (engine := spec.rules.engine) and engine in inspection.unusable:
        raise InputError(f"{where}: models.{name}.engine: {inspection.unusable[engine]}")
    return replace(inspection, fingerprint=name)


def emptied(node: NodeView) -> NodeView:
    """The node with no instance on it, and the instances' memory free again."""

    def pool(old: Pool) -> Pool:
        ours = sum(resident.seen.get(old.key, 0) for resident in node.residents)
        if old.free_bytes is None:
            return old
        return replace(old, free_bytes=min(old.total_bytes, old.free_bytes + ours))

    gpus = tuple(map(pool, node.gpus))
    return replace(node, ram=pool(node.ram), gpus=gpus, residents=(), starting_s={})
