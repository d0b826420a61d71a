"""A simulated engine process, with the memory that it truly holds and the time that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fit import speed
from fit.engines import DESCRIPTIONS
from fit.estimate import estimate
from fit.gpu_pace import Pace
from fit.plan import Part, Placement, Tier
from fit.planner.timing import Timer
from fit.shape import ModelShape
from fit.snapshot import RAM, NodeView
from placement.simulator.cluster.caches import PromptCache
from placement.simulator.cluster.compute import Batch
from placement.simulator.setting import Traits

RPC_SERVER_START_S = 0.2


@dataclass(frozen=True, slots=True, kw_only=True)
class GroundTruth:
    """The true sizes and times of one part of a launch. The times assume that files are in RAM."""

    ready_bytes: Mapping[str, int]
    tiers: Mapping[bool, Tier]
    """Keyed by whether the tier drops the weights."""
    start_s: float
    load_s: float
    """The last part of `start_s`, in which the engine reads its weights."""
    pin_s: float
    """The extra time of a park that must first pin RAM for the weights."""
    file_bytes: int
    """What a start reads from the disk, or 0 if a measured start time already includes that."""
    token_bytes: int
    """The KV cache of one token."""
    pace: Pace
    decoders: float


@dataclass(slots=True, eq=False, kw_only=True)
class Process:
    instance: str
    placement: Placement
    part: Part
    truth: GroundTruth
    batch: Batch
    held: Mapping[str, int] = field(default_factory=dict)
    tier: Tier | None = None
    """The tier in which the process last parked."""
    state: str = ""
    since: float = 0.0
    dying: bool = False

    @property
    def mapped_bytes(self) -> int:
        """The weights that a CPU engine maps from its file."""
        if self.part.gpus or not (tier := self.truth.tiers.get(False)):
            return 0
        return max(0, self.held.get(RAM, 0) - tier.claims[RAM])


def ground_truth_of(
    shape: ModelShape,
    placement: Placement,
    estimated: Placement,
    part: Part,
    nodes: Mapping[str, NodeView],
    traits: Traits,
) -> GroundTruth:
    """`estimated` is the launch as first planned, before any measurement had changed its claims."""
    launch, parts = placement.launch, placement.parts
    engine, head = DESCRIPTIONS[launch.engine], nodes[parts[0].node]
    gpus = [gpu for p in parts for gpu in nodes[p.node].gpus if gpu.key in p.gpus]
    times = Timer(shape, {}).times(launch, len(parts), head.engines[launch.engine].speeds)
    pace = speed.pace(shape, launch, speed.machine_of(head, gpus, len(parts)))
    is_rpc_server = part is not parts[0] and not engine.ranks
    start_s = _either(traits.start_s, RPC_SERVER_START_S if is_rpc_server else times.start_s)
    reads = not is_rpc_server and traits.start_s is None
    load = engine.gpu_start if launch.uses_gpu else engine.cpu_start

    planned = estimated.parts[parts.index(part)]
    keys = {RAM: RAM, **dict(zip(planned.gpus, part.gpus, strict=True))}
    devices = [key for key in part.gpus if key in part.claims] or [RAM]

    def true_bytes(claims: Mapping[str, int]) -> dict[str, int]:
        sizes = {keys[key]: size for key, size in claims.items()}
        return sizes | {key: int(sizes.get(key, 0) * traits.memory_factor) for key in devices}

    def true_tier(tier: Tier) -> Tier:
        sizes = true_bytes(tier.claims)
        if traits.parked_bytes is not None:
            sizes |= dict.fromkeys(devices, traits.parked_bytes)
        if tier.drops_weights:
            return Tier(sizes, _either(traits.reload_s, times.reload_s), times.drop_s, True)
        # On a CPU a wake takes only the time to read back what the page cache has lost.
        wake_s = _either(traits.wake_s, times.wake_s * launch.uses_gpu)
        return Tier(sizes, wake_s, _either(traits.park_s, speed.park_s(shape, launch)))

    return GroundTruth(
        ready_bytes=true_bytes(planned.claims),
        tiers={tier.drops_weights: true_tier(tier) for tier in estimated.tiers},
        start_s=start_s,
        load_s=min(start_s, shape.weight_bytes / load.bytes_s) if reads else 0.0,
        pin_s=times.park_s - speed.park_s(shape, launch) if traits.park_s is None else 0.0,
        file_bytes=shape.weight_bytes if reads else 0,
        token_bytes=estimate(shape, launch).kv_bytes // launch.pool_tokens,
        decoders=traits.decoders,
        pace=_true_pace(pace, traits),
    )


def prompt_cache_of(placement: Placement, truth: GroundTruth) -> PromptCache:
    launch = placement.launch
    slots = None if DESCRIPTIONS[launch.engine].ranks else launch.slots
    host_tokens = launch.prompt_cache_bytes // truth.token_bytes if truth.token_bytes else 0
    return PromptCache(launch.pool_tokens, slots, host_tokens)


def _true_pace(pace: Pace, traits: Traits) -> Pace:
    """A figure in `traits` replaces every modelled term of its phase, prefill or decode."""
    if traits.prefill_token_s is not None:
        pace = replace(
            pace, prefill_token_s=traits.prefill_token_s, attention_s=0, overhead_s=0, pass_s=0
        )
    if traits.decode_token_s is not None:
        pace = replace(pace, decode_token_s=traits.decode_token_s, context_token_s=0)
    if traits.batch_token_s is not None:
        pace = replace(pace, batch_token_s=traits.batch_token_s, idle_experts_s=0)
    return replace(pace, overhead_s=pace.overhead_s + traits.request_s)


def _either(given: float | None, modelled: float) -> float:
    return modelled if given is None else given
