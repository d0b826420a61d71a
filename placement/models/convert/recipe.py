"""What one model's GGUF file must hold, worked out before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import gguf
import numpy as np
from numpy.typing import NDArray

from placement.models.convert.support import Config


@dataclass(frozen=True, slots=True)
class TargetTensor:
    name: str
    shape: tuple[int, ...]
    rotary_rows: int = 0
    """Rows in each head whose two halves llama.cpp wants interleaved; 0 for none."""
    keep_float32: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufRecipe:
    targets: Mapping[str, TargetTensor]
    """By safetensors name. Each must be there, and no other tensor but the `unused`."""
    unused: tuple[str, ...] = ()
    """Endings of the names of tensors that take no part in inference."""
    computed: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)


def add_dimensions(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
