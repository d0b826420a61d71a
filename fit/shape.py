"""A model's shape: the figures from its headers that decide its memory and speed."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Blocks(NamedTuple):
    """Sums over a run of consecutive blocks."""

    weight_bytes: int = 0
    expert_bytes: int = 0
    """The part of `weight_bytes` in routed experts."""
    repack_bytes: int = 0
    """The part of `weight_bytes` that llama.cpp can rearrange for a CPU."""
    repack_expert_bytes: int = 0
    full_layers: int = 0
    full_values: int = 0
    """Keys and values cached for each token of the whole context."""
    window_layers: int = 0
    window_values: int = 0
    """Keys and values cached for each token of a sliding window."""
    padding_values: int = 0
    """The values for each token that pad every layer's cache to the widest layer's."""
    state_layers: int = 0
    state_values: int = 0
    """Recurrent state for each sequence."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Dimensions:
    """The widths that decide scratch memory and how a model can be split, for its largest layer."""

    width: int = 0
    vocab: int = 0
    heads: int = 1
    kv_heads: int = 1
    key_length: int = 0
    value_length: int = 0
    latent: bool = False
    """Attention caches one compressed vector for each token (MLA)."""
    index_length: int = 0
    """The key that a sparse attention's indexer caches for each token, beside `full_values`."""
    window: int = 0
    ffn: int = 0
    experts: int = 0
    experts_used: int = 0
    expert_ffn: int = 0
    state_width: int = 0
    """The channels of a recurrent layer's convolution."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Projector:
    """An image or audio encoder that feeds the language model."""

    weight_bytes: int
    compute_bytes: int
    score_bytes: int = 0
    """The attention scores of its largest input, which only flash attention avoids."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraWeights:
    """The LoRA adapters that one instance holds."""

    count: int
    rank: int
    """vLLM: the largest rank among the adapters."""
    layer_bytes: tuple[int, ...]
    """The adapters' bytes in each block, then one entry for everything outside the blocks."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelShape:
    architecture: str
    layers: int
    train_context: int
    weight_bytes: int
    """Without the projector and the draft model."""
    expert_bytes: int = 0
    """The part of `weight_bytes` in routed experts."""
    active_bytes: int
    """Weights read to decode one token."""
    encoder: bool = False
    """It embeds or ranks, and cannot generate."""
    pooling: str = ""
    """What the model declares: "none", "mean", "cls", "last" or "rank"; empty if it does not."""
    known: bool = True
    """The architecture's caches and graph are understood. If not, estimates lean high."""
    weights_from: Literal["files", "config", "guess"] = "files"
    """A guess is from a config that is not fully understood, and leans high."""
    dims: Dimensions = Dimensions()
    before: tuple[Blocks, ...] = ()
    """`before[i]` sums the blocks ahead of block i, so it has `layers + 1` entries."""
    input_bytes: int = 0
    output_bytes: int = 0
    """All that the output layer reads, tied embeddings included."""
    tied_bytes: int = 0
    """The part of `output_bytes` that is also in `input_bytes`."""
    repack_output_bytes: int = 0
    repack_end_bytes: int = 0
    """Repacked weights at the two ends of the file, which llama.cpp unmaps once it has loaded."""
    tiled: bool = False
    """llama.cpp reads prompts faster without repacking such weights: K-quants, on x86."""
    largest_tensor_bytes: int = 0
    """The largest tensor inside the blocks."""
    merges: int = 0
    """The number of the tokenizer's merge rules."""
    unigram: bool = False
    """The tokenizer is a unigram model, which is searched through a large trie."""
    quantization: str = ""
    """vLLM: the checkpoint's method, where that changes its layout in memory."""
    rotary_bytes: int = 0
    """vLLM: position tables, which every GPU holds whole."""
    projector: Projector | None = None
    draft: "ModelShape | None" = None
    loras: LoraWeights | None = None

    @property
    def repack_share(self) -> float:
        """The share of the blocks' and output layer's weights that llama.cpp can repack."""
        blocks = self.before[-1]
        repacked = blocks.repack_bytes + self.repack_output_bytes
        return repacked / (blocks.weight_bytes + self.output_bytes)

    @property
    def causal(self) -> bool:
        """Whether tokens see only earlier ones, so that the model keeps a KV cache or a state."""
        whole = self.before[-1]
        return bool(whole.full_layers or whole.window_layers or whole.state_layers)

    def blocks(self, start: int, stop: int) -> Blocks:
        if start == 0:
            return self.before[stop]
        return Blocks._make(map(int.__sub__, self.before[stop], self.before[start]))


@dataclass(frozen=True, slots=True, kw_only=True)
class DeclaredShape(ModelShape):
    """A command's model, known only by the memory that its user declares."""

    ram_bytes: int
    gpu_bytes: int


def declared_shape(ram_bytes: int, gpu_bytes: int) -> DeclaredShape:
    """Presents declared memory as one layer, whose weights are all that the server holds."""
    size = gpu_bytes or ram_bytes
    return DeclaredShape(
        architecture="",
        layers=1,
        train_context=0,
        weight_bytes=size,
        active_bytes=size,
        before=(Blocks(), Blocks(weight_bytes=size)),
        ram_bytes=ram_bytes,
        gpu_bytes=gpu_bytes,
    )
