"""llama.cpp's compute buffers: the tensors alive at the widest point of one batch's graph."""

from fit.launch import Engine, Launch
from fit.shape import ModelShape

PIPELINE_COPIES = 4


def input_bytes(shape: ModelShape, launch: Launch, cells: int, window_cells: int) -> int:
    """The batch's embeddings and attention masks, which the host builds."""
    columns = cells + (window_cells if shape.dims.window else 0)
    mask = columns * (2 if launch.flash_attn else 4)
    return min(launch.ubatch, cells) * (mask + 8 * shape.dims.width)


def cpu_scratch_bytes(shape: ModelShape, launch: Launch, cells: int, window_cells: int) -> int:
    tokens = min(launch.ubatch, cells)
    return input_bytes(shape, launch, cells, window_cells) + 4 * tokens * _live(
        shape, launch, cells
    )


def gpu_scratch_bytes(
    shape: ModelShape, launch: Launch, cells: int, window_cells: int, *, outputs: bool
) -> int:
    tokens = min(launch.ubatch, cells)
    live = _live(shape, launch, cells)
    if outputs and launch.engine is Engine.LLAMA_CPP_PYTHON:
        live = max(live, shape.dims.vocab + shape.dims.width)
    copies = PIPELINE_COPIES if len(launch.gpu_layers) > 1 else 1
    return copies * input_bytes(shape, launch, cells, window_cells) + 4 * tokens * live


def _live(shape: ModelShape, launch: Launch, cells: int) -> int:
    dims = shape.dims
    attention = dims.heads * (2 * dims.key_length + dims.value_length)
    if not launch.flash_attn:
        attention += dims.heads * cells
    experts = dims.experts_used * (3 * dims.expert_ffn + dims.width)
    return 2 * dims.width + max(attention, 3 * dims.ffn, experts, 6 * dims.state_width)
