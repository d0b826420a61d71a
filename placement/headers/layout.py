"""The records that every header reader produces, and `assemble`, which sums them to a shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from fit.shape import Blocks, Dimensions, ModelShape
from placement.headers.fields import HeaderError


class Cache(NamedTuple):
    """One block's cache: the key and value numbers per token, and recurrent state per sequence."""

    keys: int = 0
    values: int = 0
    windowed: bool = False
    state: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    architecture: str
    known: bool
    encoder: bool
    train_context: int
    dims: Dimensions
    caches: tuple[Cache, ...]
    """One for each block."""
    pooling: str


class End(Enum):
    """Where a weight belongs if it is in no block."""

    INPUT = "input"
    OUTPUT = "output"
    TIED = "tied"
    """Embeddings that the output layer reads too."""


class Weight(NamedTuple):
    place: int | End
    size_bytes: int
    expert: bool = False
    repacks: bool = False
    tiled: bool = False


def assemble(layout: Layout, weights: Iterable[Weight]) -> ModelShape:
    layers, dims = len(layout.caches), layout.dims
    # The first four fields of `Blocks`: all bytes, expert bytes, repacked bytes, repacked experts.
    sums = {place: [0, 0, 0, 0] for place in (*range(layers), *End)}
    largest = 0
    tiled_lead = {True: 0, False: 0}  # Tiled bytes minus untiled bytes, keyed by `repacks`.
    for place, size, expert, repacks, tiled in weights:
        if (row := sums.get(place)) is None:
            raise HeaderError(f"a tensor belongs to layer {place}, but the model has {layers}")
        row[0] += size
        row[1] += size * expert
        row[2] += size * repacks
        row[3] += size * (expert and repacks)
        if isinstance(place, int):
            largest = max(largest, size)
            tiled_lead[repacks] += size if tiled else -size

    widest = max(cache.values for cache in layout.caches)
    blocks = (_block(sums[index], cache, widest) for index, cache in enumerate(layout.caches))
    before = tuple(accumulate(blocks, _add, initial=Blocks()))
    body, tied = before[-1], sums[End.TIED][0]
    input_bytes, output_bytes = sums[End.INPUT][0] + tied, sums[End.OUTPUT][0] + tied
    if not body.weight_bytes:
        raise HeaderError("the model has no weights in its layers")
    used = min(dims.experts_used, dims.experts)
    idle = body.expert_bytes * (dims.experts - used) // max(1, dims.experts)
    return ModelShape(
        architecture=layout.architecture,
        layers=layers,
        train_context=layout.train_context,
        weight_bytes=input_bytes + body.weight_bytes + output_bytes - tied,
        expert_bytes=body.expert_bytes,
        active_bytes=body.weight_bytes - idle + output_bytes,
        encoder=layout.encoder,
        pooling=layout.pooling,
        known=layout.known,
        dims=dims,
        before=before,
        input_bytes=input_bytes,
        output_bytes=output_bytes,
        tied_bytes=tied,
        repack_output_bytes=sums[End.OUTPUT][2] + sums[End.TIED][2],
        tiled=tiled_lead[body.repack_bytes > 0] > 0,
        largest_tensor_bytes=largest,
    )


def _block(sizes: list[int], cache: Cache, widest_values: int) -> Blocks:
    cached = cache.keys + cache.values
    full, window = (0, cached) if cache.windowed else (cached, 0)
    return Blocks(*sizes)._replace(
        full_layers=int(full > 0),
        full_values=full,
        window_layers=int(window > 0),
        window_values=window,
        padding_values=widest_values - cache.values if cache.values else 0,
        state_layers=int(cache.state > 0),
        state_values=cache.state,
    )


def _add(first: Blocks, second: Blocks) -> Blocks:
    return Blocks._make(map(int.__add__, first, second))
