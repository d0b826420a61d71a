"""Derives models' and cards' real speeds from the trace that a live Roost has recorded."""

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import fmean, median, quantiles
from typing import TYPE_CHECKING, Any

from fit import speed
from fit.gpu_pace import slowed
from fit.launch import Engine
from fit.snapshot import RAM, GpuSpeed, NodeView, Pool, Speeds
from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record
from placement.hardware.named_models import hypothetical_inspection
from placement.simulator import Traits
from roost.api.snapshots import Snapshot

if TYPE_CHECKING:
    import pandas as pd


LEAST_SAMPLES = 3


def measured_traits(trace: "pd.DataFrame", snapshot: Snapshot) -> dict[str, Traits]:
    """Each model's real speeds, for `simulate(traits=...)`. What was not seen is assumed.

    Start, wake and park times and parked sizes are those of the snapshot's instances. Token speeds
    come from warm streams that overlapped no other request: the simulator adds contention itself.
    """
    figures = {
        str(model): _token_speeds(rows)
        for model, rows in _lone_streams(trace).groupby("model")
        if len(rows) >= LEAST_SAMPLES
    }
    for resident in (resident for node in snapshot.nodes for resident in node.residents):
        placement = resident.placement
        times = {"start_s": placement.start_s}
        if not (kept := placement.parked_as(False)).drops_weights:
            times |= {"wake_s": kept.wake_s, "park_s": kept.park_s}
        if (dropped := placement.parked_as(True)).drops_weights:
            times["reload_s"] = dropped.wake_s
        found = figures.setdefault(placement.model, {})
        found.update({name: seconds for name, seconds in times.items() if seconds})
        if resident.parked:
            on_gpus = [size for pool, size in resident.claims.items() if pool != RAM]
            found["parked_bytes"] = max(on_gpus, default=resident.claims.get(RAM))
    known = snapshot.config["models"]
    return {model: Traits(**found) for model, found in figures.items() if model in known}


def _lone_streams(trace: "pd.DataFrame") -> "pd.DataFrame":
    """The warm, streamed requests of a recorded trace that overlapped no other."""
    trace = trace.sort_values("time_s")
    ends = trace["time_s"] + trace["total_s"]
    alone = ~(ends.cummax().shift(1) > trace["time_s"]) & ~(trace["time_s"].shift(-1) < ends)
    return trace[alone & trace["streamed"] & ~trace["cold"] & ~trace["estimated"]]


def _token_speeds(rows: "pd.DataFrame") -> dict[str, Any]:
    tokens, first_s = rows["input_tokens"].clip(lower=1), rows["first_byte_s"]
    token_s = tokens.cov(first_s) / tokens.var() if tokens.max() >= 2 * tokens.min() else 0.0
    fixed_s = fmean(first_s) - token_s * fmean(tokens)
    if token_s <= 0 or fixed_s < 0:  # Too little spread to tell a fixed cost from the tokens'.
        token_s, fixed_s = fmean(first_s) / fmean(tokens), 0.0
    speeds = {"prefill_token_s": float(token_s), "request_s": float(fixed_s)}
    if steps := (rows["output_tokens"] - 1).clip(lower=0).sum():
        speeds["decode_token_s"] = float((rows["total_s"] - first_s).sum() / steps)
    return speeds


def measured_speeds(trace: "pd.DataFrame", snapshot: Snapshot) -> Snapshot:
    """A copy of the snapshot, with each kind of card as fast as the trace shows it to be."""
    streams, catalogue = _lone_streams(trace), load_record(snapshot.config, Catalogue)
    streams = streams.query("output_tokens > 1 and total_s > first_byte_s")
    placed = [(node, each.placement) for node in snapshot.nodes for each in node.residents]
    parts = Counter(placement.model for _, placement in placed)
    slowdowns: defaultdict[tuple[Engine, str], list[tuple[float, float]]] = defaultdict(list)
    cards: dict[str, Pool] = {}
    for node, placement in placed:
        model, launch = placement.model, placement.launch
        gpus = [gpu for gpu in node.gpus if gpu.key in placement.parts[0].gpus]
        own = streams[streams["model"] == model]
        if own.empty or parts[model] > 1 or len({gpu.name for gpu in gpus}) != 1:
            continue
        shape = hypothetical_inspection(catalogue.models[model]).shapes[launch.engine]
        if any(speed.ram_shares(shape, launch)):
            continue
        pace = speed.pace(shape, launch, speed.machine_of(node, gpus)._replace(speeds=()))
        cards[gpus[0].name] = gpus[0]
        columns = ["input_tokens", "output_tokens", "first_byte_s", "total_s"]
        slowdowns[launch.engine, gpus[0].name] += [
            (
                first_s / pace.prefill_s(read),
                (total_s - first_s) / (written - 1) / pace.decode_step_s(1, read + written / 2),
            )
            for read, written, first_s, total_s in own[columns].itertuples(index=False)
        ]
    found: defaultdict[Engine, list[GpuSpeed]] = defaultdict(list)
    for (engine, name), pairs in slowdowns.items():
        if len(pairs) >= LEAST_SAMPLES:
            prefills, decodes = zip(*pairs, strict=True)
            # The upper quartile, because a prompt whose start was cached looks too fast.
            prefill = quantiles(prefills, method="inclusive")[-1]
            found[engine].append(slowed(engine, cards[name], prefill, median(decodes)))
    return replace(snapshot, nodes=tuple(_with_speeds(node, found) for node in snapshot.nodes))


def _with_speeds(node: NodeView, found: dict[Engine, list[GpuSpeed]]) -> NodeView:
    """The node with new speeds. The memory overhead that a selftest measured is kept."""
    engines = dict(node.engines)
    for engine in engines.keys() & found.keys():
        old = engines[engine].speeds or Speeds()
        gpus = {gpu.name: gpu for gpu in old.gpus}
        for gpu in found[engine]:
            gpus[gpu.name] = replace(gpu, excess_bytes=gpus.get(gpu.name, gpu).excess_bytes)
        engines[engine] = replace(engines[engine], speeds=replace(old, gpus=(*gpus.values(),)))
    return replace(node, engines=engines)
