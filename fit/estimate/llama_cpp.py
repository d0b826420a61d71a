"""llama.cpp's memory: where each tensor and cache goes, and what the process adds."""

from dataclasses import replace
from typing import NamedTuple

from fit.estimate import scratch
from fit.launch import KV_BLOCK_BYTES, MAX_CHECKPOINTS, Engine, Footprint, Launch, Usage
from fit.shape import Blocks, ModelShape
from fit.units import MiB

KV_BLOCK_VALUES = 32
CELL_STEP = 256
MAX_SLOTS = 256

PROCESS_BYTES = {Engine.LLAMA_CPP: 46 * MiB, Engine.LLAMA_CPP_PYTHON: 76 * MiB}
"""Code, threads and the graph's records."""
TOKEN_BYTES = 230
UNIGRAM_TOKEN_BYTES = 560
MERGE_BYTES = 130
CELL_BYTES = 160
"""The host's record of one KV cell, and the server's copies of the token in it."""
CUDA_CONTEXT_BYTES = 300 * MiB
CUDA_HOST_BYTES = 512 * MiB
"""The driver's and cuBLAS's code and tables, in the RAM of a process that uses a GPU."""
RPC_SERVER_BYTES = 32 * MiB


def footprint(shape: ModelShape, launch: Launch) -> Footprint:
    process = PROCESS_BYTES[launch.engine]
    if launch.engine is Engine.LLAMA_CPP:
        process += launch.prompt_cache_bytes
    if launch.cpu_devices:
        # A server receives each tensor whole before it stores it.
        context = RPC_SERVER_BYTES + max(shape.largest_tensor_bytes, shape.output_bytes)
    else:
        context = CUDA_CONTEXT_BYTES
        process += CUDA_HOST_BYTES if launch.gpu_layers else 0
    devices, host, mapped = _model_usage(shape, launch, context, process)
    cautious = not shape.known
    if projector := shape.projector:
        compute = projector.compute_bytes + (0 if launch.flash_attn else projector.score_bytes)
        usage = Usage(weights=projector.weight_bytes, compute=compute)
        if devices:
            devices[0] += usage
        else:
            host += usage
    if draft := shape.draft:
        # It has the same context, and sits whole on the first device.
        whole = (draft.layers + 1,) if devices else ()
        its = _model_usage(draft, replace(launch, gpu_layers=whole, cpu_moe=0), 0, 0)
        if devices:
            devices[0] += its.devices[0]
        host += its.host
        mapped += its.mapped_bytes
        cautious = cautious or not draft.known

    return Footprint(gpus=tuple(devices), host=host, mapped_bytes=mapped, cautious=cautious)


class _ModelUsage(NamedTuple):
    """One model's share of a process."""

    devices: list[Usage]
    host: Usage
    mapped_bytes: int


def _model_usage(
    shape: ModelShape, launch: Launch, device_overhead: int, host_overhead: int
) -> _ModelUsage:
    slots = launch.slots if launch.engine is Engine.LLAMA_CPP else 1
    cells = _round_cells(launch.context)
    window_cells = _round_cells(min(cells, shape.dims.window * slots + launch.ubatch))
    block_bytes = KV_BLOCK_BYTES[launch.kv_type]
    need = scratch.scratch(shape, launch, cells, window_cells)

    def usage(weights: int, blocks: Blocks, compute: int, overhead: int) -> Usage:
        values = blocks.full_values * cells + blocks.window_values * window_cells
        if not launch.flash_attn:
            values += blocks.padding_values * cells
        kv = values * block_bytes // KV_BLOCK_VALUES + 4 * blocks.state_values * slots
        if not shape.known:
            compute, overhead = 2 * compute, overhead + kv // 4
        return Usage(weights=weights, kv=kv, compute=compute, overhead=overhead)

    layers = shape.layers
    start = max(0, layers + 1 - sum(launch.gpu_layers))
    on_cpu = shape.before[min(start, layers)]
    mapped = shape.input_bytes + on_cpu.weight_bytes
    repacked = on_cpu.repack_bytes
    if start > layers:
        mapped += shape.output_bytes - shape.tied_bytes
        repacked += shape.repack_output_bytes
    host_computes = start > 0 or launch.cpu_moe > 0

    devices: list[Usage] = []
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
        if launch.cpu_devices:
            compute = scratch.cpu_bytes(need)
        else:
            compute = scratch.gpu_bytes(need, shape, launch, outputs=outputs)
            if host_computes and not devices:
                # A prompt's batches run on the first GPU even where the weights live in RAM.
                compute += shape.largest_tensor_bytes
        devices.append(usage(weights, blocks, compute, device_overhead))
        start = stop

    compute = scratch.cpu_bytes(need) if host_computes else need.masks + need.embeddings
    if len(devices) > 1:
        compute += (scratch.PIPELINE_COPIES - 1) * (need.masks + need.embeddings)
    overhead = host_overhead + _tables_bytes(shape, launch, slots, cells)
    host = usage(mapped, on_cpu, compute, overhead + (repacked if launch.repack else 0))
    if launch.repack and not devices:
        # The file's ends are unmapped before the caches and scratch are made.
        unmapped = min(shape.repack_end_bytes, host.kv + host.compute)
        host, mapped = replace(host, overhead=host.overhead - unmapped), mapped - unmapped
    return _ModelUsage(devices, host, mapped)


def _tables_bytes(shape: ModelShape, launch: Launch, slots: int, cells: int) -> int:
    """The tokenizer, the cells' records, and the logits with their sampling candidates."""
    per_word = UNIGRAM_TOKEN_BYTES if shape.unigram else TOKEN_BYTES
    # When it embeds, the engine clears room for every token's logits, even if there are none.
    per_word += 4 * min(launch.ubatch, cells) if shape.encoder else 16 * slots
    return shape.dims.vocab * per_word + shape.merges * MERGE_BYTES + cells * CELL_BYTES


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


def _round_cells(tokens: int) -> int:
    return -(-tokens // CELL_STEP) * CELL_STEP
