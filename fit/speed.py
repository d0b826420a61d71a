"""Modelled times to start, park, wake, prefill and decode, used until they have been measured.

The CPU figures come from llama.cpp on two EPYC cores. A GPU's token speeds are fitted to published
results, in `fit.gpu_pace`. Its times to start, park and wake are assumptions.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fit.cards import Card, card_of
from fit.engines import DESCRIPTIONS
from fit.gpu_pace import Efficiency, Pace, WeightsInRam, efficiency, gpu_pace
from fit.launch import Engine, Launch
from fit.shape import ModelShape
from fit.snapshot import NodeView, Pool, Speeds
from fit.units import GB, GiB, Transfer

REPACK = Transfer(0.0, 1.5 * GiB)
GPU_PARK_OR_WAKE = Transfer(0.3, 12 * GiB)
DOWNLOAD = Transfer(1.0, 0.1 * GB)
BETWEEN_NODES = Transfer(0.0003, 1 * GB)

DEFAULT_RAM_BYTES_S = 60 * GB
CORE_DECODE_BYTES_S = 13 * GB
CORE_PREFILL_BYTES_S = 54 * GB
REPACK_GAINS = {True: (0.65, 1.2), False: (1.5, 1.3)}
"""Prefill and decode speed with repacking over that without, by `ModelShape.tiled`."""
ASSUMED = (
    "A GPU's token speeds come from a model fitted to published llama.cpp and vLLM results, "
    "unless they were measured on that card."
)
_UNMEASURED = Speeds()


class Machine(NamedTuple):
    """The hardware under one instance, as far as its speed depends on it."""

    card: Card = card_of(None)
    ram_bytes_s: float = DEFAULT_RAM_BYTES_S
    cores: int = 1
    nodes: int = 1
    gpu_name: str = ""
    speeds: tuple[tuple[Engine, Speeds], ...] = ()


def machine_of(head: NodeView, gpus: Sequence[Pool] = (), nodes: int = 1) -> Machine:
    """The hardware for an instance on `gpus`. A split runs at the speed of its slowest GPU."""
    slowest = min(gpus, key=lambda gpu: card_of(gpu).bandwidth_bytes_s, default=None)
    speeds = tuple([(engine, each.speeds) for engine, each in head.engines.items() if each.speeds])
    return Machine(
        card_of(slowest),
        head.ram.bandwidth_bytes_s or DEFAULT_RAM_BYTES_S,
        head.cores,
        nodes,
        slowest.name if slowest and speeds else "",
        speeds,
    )


def start_s(
    shape: ModelShape, launch: Launch, nodes: int = 1, speeds: Speeds | None = None
) -> float:
    """The time from the start order to ready, with the files already on the node's disk."""
    engine = DESCRIPTIONS[launch.engine]
    start = engine.gpu_start if launch.uses_gpu else engine.cpu_start
    if speeds and (fixed_s := speeds.gpu_start_s if launch.uses_gpu else speeds.cpu_start_s):
        start = start._replace(fixed_s=fixed_s)
    seconds = start.seconds(shape.weight_bytes)
    if launch.repack:
        dense, experts = ram_shares(shape, launch)
        in_ram = dense * (shape.weight_bytes - shape.expert_bytes) + experts * shape.expert_bytes
        seconds += REPACK.seconds(in_ram)
    if nodes > 1 and not engine.ranks:
        seconds += BETWEEN_NODES.seconds(shape.weight_bytes * (nodes - 1) / nodes)
    return seconds


def park_s(shape: ModelShape, launch: Launch) -> float:
    """Parking on a CPU takes no time: the process is only left idle."""
    return GPU_PARK_OR_WAKE.seconds(shape.weight_bytes) if launch.uses_gpu else 0.0


def wake_s(shape: ModelShape, launch: Launch) -> float:
    """On a CPU, the next request reads back the mapped weights, as fast as a start reads them."""
    if launch.uses_gpu:
        return GPU_PARK_OR_WAKE.seconds(shape.weight_bytes)
    mapped = shape.weight_bytes * (1 - shape.repack_share * launch.repack)
    return mapped / DESCRIPTIONS[launch.engine].cpu_start.bytes_s


def pace(
    shape: ModelShape, launch: Launch, machine: Machine, fitted: Efficiency | None = None
) -> Pace:
    """A launch's prefill and decode times. `fitted` overrides the shipped GPU figures."""
    speeds = dict(machine.speeds).get(launch.engine, _UNMEASURED)
    if launch.uses_gpu:
        measured = next((gpu for gpu in speeds.gpus if gpu.name == machine.gpu_name), None)
        fitted = fitted or efficiency(launch.engine, machine.card, measured)
        shares, byte_s = ram_shares(shape, launch), 0.0
        if launch.cpu_offload_bytes:
            byte_s = 1 / (fitted.bus_of(machine.card) * launch.tensor_parallel)
        elif any(shares):
            byte_s = _cpu_token_s(shape, launch, machine, speeds)[1] / shape.active_bytes
        found = gpu_pace(shape, launch, machine.card, WeightsInRam(*shares, byte_s), fitted)
    else:
        prefill_s, decode_s = _cpu_token_s(shape, launch, machine, speeds)
        found = Pace(prefill_s, decode_s, batch_token_s=2 * prefill_s)
    if machine.nodes == 1:
        return found
    hops_s = 2 * BETWEEN_NODES.fixed_s * (machine.nodes - 1)
    return replace(found, decode_token_s=found.decode_token_s + hops_s)


def _cpu_token_s(
    shape: ModelShape, launch: Launch, machine: Machine, speeds: Speeds
) -> tuple[float, float]:
    """The times to prefill and to decode a token on the CPU, measured if a selftest has run."""

    def rates(repack: bool) -> tuple[float, float]:
        if rows := [r for r in speeds.cpu if (r.tiled, r.repack) == (shape.tiled, repack)]:
            row = min(rows, key=lambda row: abs(row.ubatch - launch.ubatch))
            return row.prefill_bytes_s, row.decode_bytes_s
        prefill_gain, decode_gain = REPACK_GAINS[shape.tiled] if repack else (1.0, 1.0)
        decode = min(machine.ram_bytes_s, machine.cores * CORE_DECODE_BYTES_S)
        return machine.cores * CORE_PREFILL_BYTES_S * prefill_gain, decode * decode_gain

    prefill, decode = rates(False)
    if not launch.repack:
        return shape.active_bytes / prefill, shape.active_bytes / decode
    repacked = shape.active_bytes * shape.repack_share
    plain, (repacked_prefill, repacked_decode) = shape.active_bytes - repacked, rates(True)
    return (
        plain / prefill + repacked / repacked_prefill,
        plain / decode + repacked / repacked_decode,
    )


def ram_shares(shape: ModelShape, launch: Launch) -> tuple[float, float]:
    """The shares of its dense weights, and of its experts, that a launch leaves in RAM."""
    if not launch.uses_gpu:
        return 1.0, 1.0
    if launch.cpu_offload_bytes:
        share = min(1.0, launch.cpu_offload_bytes * launch.gpu_count / shape.weight_bytes)
        return share, share
    layers = DESCRIPTIONS[launch.engine].all_layers(shape)
    dense = max(0.0, 1 - sum(launch.gpu_layers) / layers)
    return dense, min(1.0, max(dense, launch.cpu_moe / shape.layers))
