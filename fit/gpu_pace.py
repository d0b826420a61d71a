"""How fast a GPU reads a prompt and writes an answer.

Decoding is bound by memory bandwidth and reading a prompt by compute, and each layer adds a fixed
time. How near an engine comes to a card's peak is fitted to published results by
`benchmarks/published_speeds`; docs/results/speeds.md gives the sources and the errors.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from fit.cards import Card, card_of
from fit.engines import DESCRIPTIONS
from fit.launch import Engine, Launch
from fit.shape import Blocks, Dimensions, ModelShape
from fit.snapshot import GpuSpeed, Pool
from fit.units import GB

TILE_TOKENS = 512
SAFETENSORS_BATCH_TOKENS = 2048
LATENT_HEAD_LENGTH = 160
"""The mean width of a head's keys and values in MLA, once they are expanded from the cache."""


@dataclass(frozen=True, slots=True)
class Pace:
    """One instance's times, in seconds. The first two are for a short request that is alone."""

    prefill_token_s: float
    decode_token_s: float
    batch_token_s: float
    """What each further request adds to a step of decoding, apart from more experts to read."""
    context_token_s: float = 0.0
    """What each token of context adds to a step of decoding."""
    attention_s: float = 0.0
    """What each earlier token adds to the reading of one token of a prompt."""
    overhead_s: float = 0.0
    """For each request, whatever its length."""
    pass_s: float = 0.0
    """The time to read all the weights once, which even a short prompt takes."""
    idle_experts_s: float = 0.0
    """The time to read all the experts that the first request of a batch does not use."""
    experts_missed: float = 1.0
    """The share of those that each further request leaves unused too."""

    def prefill_s(self, tokens: int, cached: int = 0) -> float:
        """The time to read `tokens` of a prompt that follow `cached` ones."""
        token_s = self.prefill_token_s + self.attention_s * (cached + tokens / 2)
        return self.overhead_s + max(self.pass_s, tokens * token_s)

    def decode_step_s(self, batch: int, context_tokens: float = 0) -> float:
        """The time of one token for `batch` requests whose contexts sum to `context_tokens`."""
        return (
            self.decode_token_s
            + (batch - 1) * self.batch_token_s
            + (1 - self.experts_missed ** (batch - 1)) * self.idle_experts_s
            + context_tokens * self.context_token_s
        )

    def request_s(self, input_tokens: int, output_tokens: int) -> float:
        step_s = self.decode_step_s(1, input_tokens + output_tokens / 2)
        return self.prefill_s(input_tokens) + output_tokens * step_s


class Efficiency(NamedTuple):
    """One engine's fitted figures. Those without a unit are shares of a card's peak."""

    bandwidth: float
    kv_bandwidth: float
    tensor: float
    attention: float
    expert_slowdown: float
    """The time to multiply by experts, over that for dense weights of the same size."""
    prefill_shader: float
    """Shader operations for each weight and token of a prompt, beside the tensor cores' work."""
    decode_unpack: float
    """Shader operations to unpack each 4-bit or GGUF weight in a step of decoding."""
    layer_s: float
    expert_layer_s: float
    """What a layer adds to a step, and what routing to experts adds to that."""
    batch_slowdown: float
    """The time of a further request's token in a decoding step, over that of a prompt token."""
    novelty: float
    """The experts that a further request adds, over what independent choices would add."""
    overhead_s: float
    pass_slowdown: float
    """The time of a prompt's pass through the weights, over a decoding step's for as many bytes."""
    sync_s: float
    """Tensor parallelism: what each layer adds to a step."""
    nvlink_bytes_s: float
    bus_bytes_s: float
    """The speed of PCIe 4. `bus_of` scales it to a card's generation."""
    ram_slowdown: float
    """The time to read experts from RAM, over that for dense weights."""

    def bus_of(self, card: Card) -> float:
        return self.bus_bytes_s * 2.0 ** (card.pcie - 4)


FITTED = {
    "gguf": Efficiency(
        bandwidth=0.94,
        kv_bandwidth=0.61,
        tensor=4.0,
        attention=0.483,
        expert_slowdown=1.62,
        prefill_shader=0.497,
        decode_unpack=5.0,
        layer_s=2.71e-05,
        expert_layer_s=3.14e-05,
        batch_slowdown=3.6,
        novelty=1.04,
        overhead_s=0.00247,
        pass_slowdown=3.58,
        sync_s=3e-05,
        nvlink_bytes_s=200 * GB,
        bus_bytes_s=16.1 * GB,
        ram_slowdown=1.57,
    ),
    "safetensors": Efficiency(
        bandwidth=0.879,
        kv_bandwidth=1.0,
        tensor=0.642,
        attention=0.75,
        expert_slowdown=4.5,
        prefill_shader=0.0343,
        decode_unpack=4.53,
        layer_s=6.14e-05,
        expert_layer_s=1.37e-05,
        batch_slowdown=1.79,
        novelty=0.699,
        overhead_s=0.0259,
        pass_slowdown=0.221,
        sync_s=6.87e-06,
        nvlink_bytes_s=217 * GB,
        bus_bytes_s=25 * GB,
        ram_slowdown=1.0,
    ),
}
"""By file format: llama.cpp's kernels run GGUF, and vLLM's run safetensors.

The figures for what an engine cannot do, such as tensor parallelism in llama.cpp, are unused.
"""


SELFTEST_SHAPE = ModelShape(
    architecture="llama",
    layers=28,
    train_context=131072,
    weight_bytes=1_807_000_000,
    active_bytes=1_807_000_000,
    output_bytes=222_000_000,
    dims=Dimensions(width=3072, heads=24, key_length=128, value_length=128, ffn=8192),
    before=(Blocks(full_layers=28, full_values=28 * 2048),),
)
"""The model that `roost selftest` times on each card, as far as its speed depends on it."""
SELFTEST_PROMPT_TOKENS = 512
GPU_STEP_S = 0.001
"""The part of a step that `GpuSpeed.decode_bytes_s` leaves out."""


@lru_cache(maxsize=256)
def efficiency(engine: Engine, card: Card, measured: GpuSpeed | None) -> Efficiency:
    """The fitted figures, scaled so that they give what was measured on the card, if anything."""
    # Most servers that Roost knows nothing of are built on PyTorch, as vLLM is.
    fitted = FITTED.get(DESCRIPTIONS[engine].file_format, FITTED["safetensors"])
    if measured is None:
        return fitted
    prefill_s, decode_s = _selftest_s(engine, card)
    size = SELFTEST_SHAPE.active_bytes
    prefill = size / measured.prefill_bytes_s / prefill_s
    decode = (GPU_STEP_S + size / measured.decode_bytes_s) / decode_s
    return fitted._replace(
        tensor=fitted.tensor / prefill,
        attention=fitted.attention / prefill,
        prefill_shader=fitted.prefill_shader * prefill,
        overhead_s=fitted.overhead_s * prefill,
        pass_slowdown=fitted.pass_slowdown * prefill / decode,
        bandwidth=fitted.bandwidth / decode,
        kv_bandwidth=fitted.kv_bandwidth / decode,
        decode_unpack=fitted.decode_unpack * decode,
        layer_s=fitted.layer_s * decode,
        expert_layer_s=fitted.expert_layer_s * decode,
    )


def slowed(engine: Engine, gpu: Pool, prefill: float, decode: float) -> GpuSpeed:
    """What a selftest would find on a card that takes these multiples of the modelled times."""
    prefill_s, decode_s = _selftest_s(engine, card_of(gpu))
    size, step_s = SELFTEST_SHAPE.active_bytes, decode * decode_s
    return GpuSpeed(
        name=gpu.name,
        prefill_bytes_s=size / (prefill * prefill_s),
        decode_bytes_s=size / max(step_s / 10, step_s - GPU_STEP_S),
        excess_bytes=0,
    )


def _selftest_s(engine: Engine, card: Card) -> tuple[float, float]:
    """The modelled times for each token of the selftest's prompt, and of its answer."""
    launch, tokens = Launch(engine=engine, context=0), SELFTEST_PROMPT_TOKENS
    modelled = gpu_pace(
        SELFTEST_SHAPE, launch, card, WeightsInRam(), efficiency(engine, card, None)
    )
    return modelled.prefill_s(tokens) / tokens, modelled.decode_token_s


class WeightsInRam(NamedTuple):
    """The shares of a model's weights that are in RAM, and the time to read a byte there."""

    dense: float = 0.0
    experts: float = 0.0
    byte_s: float = 0.0


def gpu_pace(
    shape: ModelShape, launch: Launch, card: Card, offload: WeightsInRam, fitted: Efficiency
) -> Pace:
    """A launch's times on `card`. Stages run in sequence, so only tensor parallelism is faster."""
    dims, blocks, ranks = shape.dims, shape.before[-1], launch.tensor_parallel
    gguf = DESCRIPTIONS[launch.engine].file_format == "gguf"
    used = min(1.0, dims.experts_used / dims.experts) if shape.expert_bytes and dims.experts else 1
    dense_bytes = shape.active_bytes - used * shape.expert_bytes
    dense_values, expert_values = _multiplied_values(shape)
    value_bytes = (shape.active_bytes - shape.output_bytes) / (dense_values + expert_values)

    byte_s = 1 / (card.bandwidth_bytes_s * fitted.bandwidth * ranks)
    dense_s = dense_bytes * _mean(byte_s, offload.byte_s, offload.dense)
    in_ram_s = offload.byte_s * fitted.ram_slowdown
    experts_s = shape.expert_bytes * _mean(byte_s, in_ram_s, offload.experts)
    packed = gguf or value_bytes < 0.8
    shader_s = 1 / (card.shader_flops * ranks)
    layer_s = fitted.layer_s + fitted.expert_layer_s * (used < 1) + fitted.sync_s * (ranks > 1)
    unpack_s = packed * (dense_values + expert_values) * shader_s * fitted.decode_unpack
    decode_s = dense_s + used * experts_s + unpack_s + shape.layers * layer_s

    eight_bit = card.fp8 and not packed and value_bytes < 1.3
    flops = card.flops * ranks
    value_s = 2 / (flops * fitted.tensor * (1 + eight_bit)) + shader_s * fitted.prefill_shader
    compute_s = (dense_values + expert_values * fitted.expert_slowdown) * value_s
    bus_bytes_s = fitted.bus_of(card)
    # Twice in each layer the ranks sum a token's 16-bit activations, by sending them out and back.
    shared_bytes = 8 * shape.layers * dims.width * (ranks - 1) / ranks
    compute_s += shared_bytes / (fitted.nvlink_bytes_s if card.nvlink else bus_bytes_s)
    # For a prompt, the weights in RAM cross the bus, and the GPU does the work.
    bus_bytes = offload.dense * dense_bytes + offload.experts * shape.expert_bytes
    read_s = byte_s * fitted.pass_slowdown
    pass_s = (dense_bytes + shape.expert_bytes) * read_s + bus_bytes / (bus_bytes_s * ranks)
    pass_tokens = launch.ubatch if gguf else max(launch.ubatch, SAFETENSORS_BATCH_TOKENS)
    # Within a larger batch, dense weights are read again for each tile.
    compute_s += dense_bytes * read_s * max(0.0, 1 / TILE_TOKENS - 1 / pass_tokens)

    kv_bytes = blocks.full_values * _value_bytes(launch.kv_type)
    kv_byte_s = 1 / (card.bandwidth_bytes_s * fitted.kv_bandwidth * ranks)
    scores = 2 * blocks.full_layers * dims.heads * (dims.key_length + dims.value_length)
    return Pace(
        prefill_token_s=compute_s + pass_s / pass_tokens,
        decode_token_s=decode_s,
        batch_token_s=compute_s * fitted.batch_slowdown,
        # llama.cpp keeps the cache of an offloaded layer in RAM. vLLM offloads only weights.
        context_token_s=kv_bytes * _mean(kv_byte_s, offload.byte_s, offload.dense * gguf),
        attention_s=scores / (flops * fitted.attention),
        overhead_s=fitted.overhead_s,
        pass_s=pass_s,
        idle_experts_s=(1 - used) * experts_s,
        experts_missed=(1 - used) ** fitted.novelty,
    )


@lru_cache
def _value_bytes(kv_type: str) -> float:
    """Every type's name gives its bits, as in f16, q8_0 and fp8_e4m3."""
    return int(re.findall(r"\d+", kv_type)[0]) / 8


def _mean(on_gpu: float, in_ram: float, ram_share: float) -> float:
    return on_gpu + (in_ram - on_gpu) * ram_share


def _multiplied_values(shape: ModelShape) -> tuple[float, float]:
    """How many dense weights, and how many expert weights, one token is multiplied by.

    They are counted from the layers' widths, because not all quantised files say how many they
    hold.
    """
    dims, blocks = shape.dims, shape.before[-1]
    head = 2 * LATENT_HEAD_LENGTH if dims.latent else dims.key_length + dims.value_length
    attention_layers = blocks.full_layers + blocks.window_layers or shape.layers
    mixing = attention_layers * dims.heads * head + blocks.full_values + blocks.window_values
    mixing += 2 * blocks.state_layers * dims.state_width
    matrices = shape.layers * (2 if shape.encoder else 3)
    if shape.expert_bytes:
        dense, experts = mixing, matrices * dims.experts_used * dims.expert_ffn
    else:
        dense, experts = mixing + matrices * dims.ffn, 0
    # Where layers differ, the widths are the largest layer's. No weight takes under two bits.
    most = 4 * (shape.active_bytes - shape.output_bytes)
    if not 0 < dims.width * (dense + experts) <= most:
        return most / 2, 0.0
    return dims.width * dense, dims.width * experts
