"""llama.cpp's memory: where each tensor and cache goes, and what the process adds."""

from dataclasses import replace

from fit.estimate.scratch import cpu_scratch_bytes, gpu_scratch_bytes, input_bytes
from fit.launch import KV_BLOCK_BYTES, MAX_CHECKPOINTS, Engine, Footprint, Launch, Usage
from fit.shape import Blocks, ModelShape
from fit.units import MiB

KV_BLOCK_VALUES = 32
CELL_STEP = 256
MAX_SLOTS = 256

PROCESS_BYTES = {Engine.LLAMA_CPP: 64 * MiB, Engine.LLAMA_CPP_PYTHON: 128 * MiB}
TOKEN_BYTES = 170
MERGE_BYTES = 130
CELL_BYTES = 160
"""The host's record of one KV cell, and the server's copies of the token in it."""
CUDA_CONTEXT_BYTES = 300 * MiB
CUDA_HOST_BYTES = 512 * MiB
"""The driver's and cuBLAS's code and tables, in the RAM of a process that uses a GPU."""


def footprint(shape: ModelShape, launch: Launch) -> Footprint:
    slots = _slots(launch)
    cells = _round_cells(launch.context)
    window_cells = _round_cells(min(cells, shape.dims.window * slots + launch.ubatch))
    block_bytes = KV_BLOCK_BYTES[launch.kv_type]

    def kv_bytes(blocks: Blocks) -> int:
        values = blocks.full_values * cells + blocks.window_values * window_cells
        if not launch.flash_attn:
            values += blocks.padding_values * cells
        return values * block_bytes // KV_BLOCK_VALUES + 4 * blocks.state_values * slots

    layers = shape.layers
    start = max(0, layers + 1 - sum(launch.gpu_layers))
    on_cpu = shape.before[min(start, layers)]
    mapped = shape.input_bytes + on_cpu.weight_bytes
    repacked = on_cpu.repack_bytes
    if start > layers:
        mapped += shape.output_bytes - shape.tied_bytes
        repacked += shape.repack_output_bytes
    borrows = start > 0 or launch.cpu_moe > 0
    projector = shape.projector

    gpus: list[Usage] = []
    for count in launch.gpu_layers:
        stop = start + count
        start, end = min(start, layers), min(stop, layers)
        blocks = shape.blocks(start, end)
        weights = blocks.weight_bytes
        if launch.cpu_moe > start:
            left = shape.blocks(start, min(launch.cpu_moe, end))
            weights -= left.expert_bytes
            mapped += left.expert_bytes
            repacked += left.repack_expert_bytes
        outputs = count > 0 and stop > layers
        if outputs:
            weights += shape.output_bytes
        compute = gpu_scratch_bytes(shape, launch, cells, window_cells, outputs=outputs)
        if not gpus:
            # A prompt's batches run on the first GPU even where the weights live in RAM.
            compute += shape.largest_tensor_bytes if borrows else 0
            if projector:
                weights += projector.weight_bytes
                compute += projector.compute_bytes
        gpus.append(
            Usage(
                weights=weights, kv=kv_bytes(blocks), compute=compute, overhead=CUDA_CONTEXT_BYTES
            )
        )
        start = stop

    weights = mapped
    overhead = PROCESS_BYTES[launch.engine] + _tables_bytes(shape, slots, cells)
    if launch.engine is Engine.LLAMA_CPP:
        overhead += launch.prompt_cache_bytes
    if launch.repack:
        overhead += repacked
    if gpus:
        overhead += CUDA_HOST_BYTES
    if gpus and not borrows:
        compute = input_bytes(shape, launch, cells, window_cells)
    else:
        compute = cpu_scratch_bytes(shape, launch, cells, window_cells)
    if projector and not gpus:
        weights += projector.weight_bytes
        compute += projector.compute_bytes
    if not shape.known:
        gpus = [_lean_high(usage) for usage in gpus]
    host = Usage(weights=weights, kv=kv_bytes(on_cpu), compute=compute, overhead=overhead)
    whole = Footprint(
        gpus=tuple(gpus),
        host=host if shape.known else _lean_high(host),
        mapped_bytes=mapped,
        cautious=not shape.known,
    )
    return _with_draft(whole, shape.draft, launch) if shape.draft else whole


def problem(shape: ModelShape, launch: Launch) -> str | None:
    kv_type, dims = launch.kv_type, shape.dims
    if kv_type not in KV_BLOCK_BYTES:
        return f"{launch.engine} has no KV type {kv_type!r}; use one of {', '.join(KV_BLOCK_BYTES)}"
    if kv_type[0] in "qi":
        if not launch.flash_attn:
            return f"a {kv_type} KV cache needs flash attention; turn it on, or use f16"
        if dims.key_length % KV_BLOCK_VALUES or dims.value_length % KV_BLOCK_VALUES:
            return (
                f"a {kv_type} KV cache needs head sizes that are multiples of {KV_BLOCK_VALUES}, "
                f"and this model's are {dims.key_length} and {dims.value_length}; use f16"
            )
    if launch.slots > MAX_SLOTS:
        return f"llama.cpp runs at most {MAX_SLOTS} slots, not {launch.slots}"
    if launch.tensor_parallel != 1:
        return f"{launch.engine} splits a model by layers; tensor parallelism needs vllm"
    if launch.engine is Engine.LLAMA_CPP_PYTHON:
        if launch.cpu_moe:
            return "llama-cpp-python cannot keep experts in RAM; use llama.cpp"
        if shape.draft:
            return "llama-cpp-python cannot run a draft model; use llama.cpp"
    return None


def host_caches(shape: ModelShape, launch: Launch) -> tuple[int, int]:
    """Share `prompt_cache_bytes` out: (checkpoints for each slot, MiB of saved conversations).

    A sliding window or a recurrent state cannot be wound back, so such a model reuses a prompt
    only from a checkpoint. Checkpoints therefore come first.
    """
    blocks = shape.before[-1]
    window_cells = min(_round_cells(launch.context), shape.dims.window)
    window_bytes = blocks.window_values * window_cells * KV_BLOCK_BYTES[launch.kv_type]
    each = launch.slots * (window_bytes // KV_BLOCK_VALUES + 4 * blocks.state_values)
    checkpoints = min(MAX_CHECKPOINTS, launch.prompt_cache_bytes // each) if each else 0
    return checkpoints, (launch.prompt_cache_bytes - checkpoints * each) // MiB


def _slots(launch: Launch) -> int:
    return launch.slots if launch.engine is Engine.LLAMA_CPP else 1


def _round_cells(tokens: int) -> int:
    return -(-tokens // CELL_STEP) * CELL_STEP


def _tables_bytes(shape: ModelShape, slots: int, cells: int) -> int:
    """The tokenizer, the cells' records, and each slot's logits and sampling candidates."""
    per_token = TOKEN_BYTES + (0 if shape.encoder else 16 * slots)
    return shape.dims.vocab * per_token + shape.merges * MERGE_BYTES + cells * CELL_BYTES


def _lean_high(usage: Usage) -> Usage:
    return replace(usage, compute=2 * usage.compute, overhead=usage.overhead + usage.kv // 4)


def _with_draft(main: Footprint, draft: ModelShape, launch: Launch) -> Footprint:
    """The draft model has the same context, and sits whole on the first GPU if there is one."""
    alone = replace(
        launch,
        gpu_layers=(draft.layers + 1,) if main.gpus else (),
        cpu_moe=0,
        prompt_cache_bytes=0,
    )
    extra = footprint(draft, alone)
    process = PROCESS_BYTES[launch.engine] + (CUDA_HOST_BYTES if main.gpus else 0)
    gpus = main.gpus
    if gpus:
        gpus = (_add(gpus[0], extra.gpus[0], CUDA_CONTEXT_BYTES), *gpus[1:])
    return Footprint(
        gpus=gpus,
        host=_add(main.host, extra.host, process),
        mapped_bytes=main.mapped_bytes + extra.mapped_bytes,
        cautious=main.cautious or extra.cautious,
    )


def _add(first: Usage, second: Usage, shared_bytes: int) -> Usage:
    return Usage(
        weights=first.weights + second.weights,
        kv=first.kv + second.kv,
        compute=first.compute + second.compute,
        overhead=first.overhead + second.overhead - shared_bytes,
    )
