"""How fast each kind of card really runs each engine, from a live Roost's recorded trace."""

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import median, quantiles
from typing import TYPE_CHECKING

from fit import Engine, NodeView, Pool, speed
from fit.gpu_pace import slowed
from fit.snapshot import GpuSpeed, Speeds
from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record
from placement.hardware.named_models import hypothetical_inspection
from roost.api.snapshots import Snapshot
from roost.api.traces import LEAST_SAMPLES, lone_streams

if TYPE_CHECKING:
    import pandas as pd


def measured_speeds(trace: "pd.DataFrame", snapshot: Snapshot) -> Snapshot:
    """The snapshot, with its cards' modelled speeds scaled to those of its lone, warm streams."""
    streams, catalogue = lone_streams(trace), load_record(snapshot.config, Catalogue)
    streams = streams[
        (streams["output_tokens"] > 1) & (streams["total_s"] > streams["first_byte_s"])
    ]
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
    return replace(snapshot, nodes=tuple(_with(node, found) for node in snapshot.nodes))


def _with(node: NodeView, found: dict[Engine, list[GpuSpeed]]) -> NodeView:
    """What a selftest found of a card's memory stays."""
    engines = dict(node.engines)
    for engine in engines.keys() & found.keys():
        old = engines[engine].speeds or Speeds()
        gpus = {gpu.name: gpu for gpu in old.gpus}
        for gpu in found[engine]:
            gpus[gpu.name] = replace(gpu, excess_bytes=gpus.get(gpu.name, gpu).excess_bytes)
        engines[engine] = replace(engines[engine], speeds=replace(old, gpus=(*gpus.values(),)))
    return replace(node, engines=engines)
