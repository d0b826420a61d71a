"""What limits a machine: the same traffic again, with one thing changed at a time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from fit.cards import card_of
from fit.snapshot import Capabilities, NodeView, Pool
from placement.simulator.cluster.storage import DISK_BYTES_S
from placement.sizing.runs import SizingJob

LEAST_GAIN = 0.1
"""A change that cuts the latency by less is not called a limit."""


def _grown(factor: int, pool: Pool) -> Pool:
    free_bytes = pool.free_bytes and pool.free_bytes + (factor - 1) * pool.total_bytes
    return replace(pool, total_bytes=factor * pool.total_bytes, free_bytes=free_bytes)


def _more_ram(node: NodeView) -> NodeView:
    return replace(_more_vram(node, 4) if node.unified else node, ram=_grown(4, node.ram))


def _more_vram(node: NodeView, factor: int = 2) -> NodeView:
    return replace(node, gpus=tuple(_grown(factor, gpu) for gpu in node.gpus))


def _faster_gpus(factor: float, node: NodeView) -> NodeView:
    def faster(gpu: Pool) -> Pool:
        card = card_of(gpu)
        bytes_s, flops = card.bandwidth_bytes_s * factor, card.flops * factor
        return replace(gpu, bandwidth_bytes_s=bytes_s, flops=flops)

    def as_measured(able: Capabilities) -> Capabilities:
        gpus = tuple(
            replace(
                gpu,
                prefill_bytes_s=gpu.prefill_bytes_s * factor,
                decode_bytes_s=gpu.decode_bytes_s * factor,
            )
            for gpu in (able.speeds.gpus if able.speeds else ())
        )
        return replace(able, speeds=able.speeds and replace(able.speeds, gpus=gpus))

    engines = {engine: as_measured(able) for engine, able in node.engines.items()}
    return replace(node, gpus=tuple(map(faster, node.gpus)), engines=engines)


def _faster_disk(node: NodeView) -> NodeView:
    return replace(node, disk_bytes_s=2 * (node.disk_bytes_s or DISK_BYTES_S))


UPGRADES: Mapping[str, tuple[str, Callable[[NodeView], NodeView]]] = {
    "four times the RAM": ("host RAM", _more_ram),
    "twice the GPU memory": ("GPU memory", _more_vram),
    "GPUs twice as fast": ("GPU speed", partial(_faster_gpus, 2.0)),
    "a disk twice as fast": ("disk speed", _faster_disk),
}
"""By change: the limit that it lifts, and the node with that change."""


def changed_jobs(job: SizingJob) -> dict[str, SizingJob]:
    """The upgrades, then two ways in which reality could be worse than the simulation."""

    def on_nodes(change: Callable[[NodeView], NodeView]) -> SizingJob:
        return job._replace(setting=replace(job.setting, nodes=[*map(change, job.setting.nodes)]))

    jobs = {name: on_nodes(change) for name, (_, change) in UPGRADES.items()}
    jobs["GPUs a quarter slower"] = on_nodes(partial(_faster_gpus, 0.75))
    busier = [row._replace(time_s=row.time_s / 1.5) for row in job.rows]
    jobs["half as much traffic again"] = job._replace(rows=busier)
    return {name: changed for name, changed in jobs.items() if changed != job}


def limit_of(latency_s: float, changed_s: Mapping[str, float]) -> str | None:
    """What the most useful upgrade lifts."""
    best = min((name for name in changed_s if name in UPGRADES), key=changed_s.__getitem__)
    return UPGRADES[best][0] if changed_s[best] < latency_s * (1 - LEAST_GAIN) else None
