"""vLLM's memory when it is given its KV size: each worker's weights, KV pages and overheads."""

from dataclasses import replace
from math import ceil
from operator import mul

from fit.engines.description import Description
from fit.launch import Footprint, Frame, Launch, Step, Usage
from fit.shape import Blocks, LoraWeights, ModelShape
from fit.snapshot import Capabilities
from fit.units import GiB, MiB, Transfer

VLLM_KV_TYPES = {
    "f16": "auto",
    "bf16": "auto",
    "fp8": "fp8",
    "fp8_e4m3": "fp8_e4m3",
    "fp8_e5m2": "fp8_e5m2",
}
"""The KV types, with the value of `--kv-cache-dtype`."""
LEAST_BATCH_TOKENS = 2048
MEDIA_TOKENS = {"gemma4": 2496}
"""The least batch for models that must take a whole image or video in one batch."""
ONE_STAGE = {"gemma3n"}
"""The architectures, besides encoders, that vLLM cannot split into pipeline stages."""
OFFLOAD_STEPS = 64
PAGE_TOKENS = 128
"""The largest KV page that vLLM chooses. Its default is 64, and was 16 in older releases."""
STATE_PAGES = 3
"""For each sequence and recurrent layer: the running state, the last one, and a checkpoint."""
CUDA_CONTEXT_BYTES = 800 * MiB
"""The context, cuBLAS, and what else lies outside PyTorch's allocator."""
TENSOR_PARALLEL_BYTES = 3 * GiB
PIPELINE_BYTES = 768 * MiB
"""NCCL's and the all-reduce kernels' buffers."""
GRAPH_BYTES = 512 * MiB
GRAPH_LAYER_BYTES = 16 * MiB
SAMPLER_BYTES = 16
"""For each sequence and word of the vocabulary: the logits, and the copies that sorting makes."""
SERVER_BYTES = 2 * GiB
WORKER_BYTES = 3 * GiB
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Vllm(Description):
    file_format = "safetensors"
    kv_types = VLLM_KV_TYPES
    eight_bit_kv_type = "fp8"
    capabilities = Capabilities(
        cpu=False,
        gpu=True,
        layer_offload=True,
        multi_gpu=True,
        multi_node=True,
        parks_on_gpu=True,
        larger_pool=True,
    )
    cpu_start = gpu_start = Transfer(30.0, 2 * GiB)
    pin = Transfer(0.0, 2 * GiB)
    drop = Transfer(0.5, 100 * GiB)
    reload = Transfer(1.0, 2 * GiB)
    tensor_parallel = ranks = applies_loras = True

    def footprint(self, shape: ModelShape, launch: Launch) -> Footprint:
        ranks, dims = launch.tensor_parallel, shape.dims
        stages = launch.gpu_layers or (shape.layers,)
        kv = vllm_kv_bytes(shape, launch)
        overhead = CUDA_CONTEXT_BYTES
        overhead += TENSOR_PARALLEL_BYTES if ranks > 1 else 0
        overhead += PIPELINE_BYTES if len(stages) > 1 else 0
        widest = max(dims.ffn, dims.experts_used * (dims.expert_ffn + dims.width), dims.state_width)
        batch = vllm_batch_tokens(shape, launch)
        activations = 2 * batch * (3 * widest // ranks + 8 * dims.width)
        if not shape.known:
            activations *= 2

        gpus: list[Usage] = []
        offloaded = start = 0
        for count in stages:
            first, last = start == 0, start + count >= shape.layers
            blocks = shape.blocks(start, min(start + count, shape.layers))
            weights = blocks.weight_bytes + _expert_padding_bytes(shape, blocks, ranks)
            left = min(launch.cpu_offload_bytes, weights // ranks)
            weights += _repeated_kv_bytes(shape, blocks, ranks)
            compute = activations
            if first:
                weights += shape.input_bytes
            if last:
                weights += shape.output_bytes - (shape.tied_bytes if first else 0)
                compute += launch.slots * dims.vocab * SAMPLER_BYTES
            if shape.projector:
                weights += shape.projector.weight_bytes
                compute += shape.projector.compute_bytes
            whole = shape.rotary_bytes + _lora_bytes(shape, launch, count)
            usage = Usage(
                weights=weights // ranks + whole - left,
                kv=kv,
                compute=compute,
                overhead=overhead + GRAPH_BYTES + GRAPH_LAYER_BYTES * count,
            )
            gpus += [usage] * ranks
            offloaded += left * ranks
            start += count

        loras = sum(shape.loras.layer_bytes) if shape.loras else 0
        processes = SERVER_BYTES + (WORKER_BYTES + loras) * len(gpus)
        if launch.gpu_layers:
            host = Usage(weights=offloaded, overhead=processes)
            return Footprint(gpus=tuple(gpus), host=host, cautious=not shape.known)
        host = Usage(weights=usage.weights + left, kv=kv, compute=usage.compute, overhead=processes)
        return Footprint(gpus=(), host=host, cautious=not shape.known)

    def problem(self, shape: ModelShape, launch: Launch) -> str | None:
        ranks, dims = launch.tensor_parallel, shape.dims
        if launch.kv_type not in VLLM_KV_TYPES:
            return f"vllm has no KV type {launch.kv_type!r}; use one of {', '.join(VLLM_KV_TYPES)}"
        if dims.heads % ranks:
            return f"tensor parallelism of {ranks} does not divide the {dims.heads} attention heads"
        if not dims.latent and dims.kv_heads % ranks and ranks % dims.kv_heads:
            return (
                f"tensor parallelism of {ranks} neither divides the {dims.kv_heads} KV heads "
                "nor is a multiple of them"
            )
        if dims.ffn % ranks or dims.expert_ffn % ranks:
            width = dims.ffn if dims.ffn % ranks else dims.expert_ffn
            return (
                f"tensor parallelism of {ranks} does not divide the feed-forward width of {width}"
            )
        if launch.gpu_layers and (sum(launch.gpu_layers) != shape.layers or 0 in launch.gpu_layers):
            return f"vllm keeps all {shape.layers} layers on its GPUs, at least one in each stage"
        if len(launch.gpu_layers) > 1 and (shape.architecture in ONE_STAGE or not shape.causal):
            return f"vllm cannot split {shape.architecture} into pipeline stages"
        if launch.cpu_moe:
            return "vllm cannot keep the experts of chosen layers in RAM; use llama.cpp"
        if shape.draft:
            return "a draft model needs llama.cpp"
        return None

    def adjusted(self, shape: ModelShape, launch: Launch) -> Launch:
        return replace(launch, repack=False, prompt_cache_bytes=0)

    def all_layers(self, shape: ModelShape) -> int:
        return shape.layers

    def offload_steps(
        self, shape: ModelShape, context: int, frame: Frame, least_share: float, experts: bool
    ) -> list[Step]:
        """vLLM offloads a number of bytes from each GPU, and only with a single pipeline stage."""
        most = min((1 - least_share) * shape.weight_bytes, shape.before[-1].weight_bytes)
        size = int(most) // (frame.tensor_parallel * OFFLOAD_STEPS)
        counts = range(1, OFFLOAD_STEPS + 1) if size and frame.stages == 1 else ()
        return [Step(context, shape.layers, 0, count * size) for count in counts]

    def gpu_share(self, shape: ModelShape, launch: Launch) -> float:
        return 1 - launch.cpu_offload_bytes * launch.gpu_count / shape.weight_bytes


def vllm_lora_rank(loras: LoraWeights) -> int:
    """The value of `--max-lora-rank`, which must be one of `LORA_RANKS`."""
    return next(rank for rank in LORA_RANKS if rank >= loras.rank)


def _lora_bytes(shape: ModelShape, launch: Launch, layers: int) -> int:
    """The adapters' memory on each GPU. vLLM reserves it in every linear layer, used or not."""
    if shape.loras is None:
        return 0
    dims = shape.dims
    head = dims.key_length + dims.value_length
    attention = 4 * dims.width + (dims.heads + dims.kv_heads) * head
    recurrent = 2 * dims.width + 3 * dims.state_width
    feed_forward = 3 * (dims.width + dims.ffn + dims.experts * (dims.width + dims.expert_ffn))
    sides = layers * (max(attention, recurrent) + feed_forward)
    return 2 * sides * vllm_lora_rank(shape.loras) * min(shape.loras.count, launch.slots)


def vllm_batch_tokens(shape: ModelShape, launch: Launch) -> int:
    """The value of `--max-num-batched-tokens`. An encoder takes a whole text in one batch."""
    unsplit = MEDIA_TOKENS.get(shape.architecture, 0) if shape.causal else launch.context
    return max(LEAST_BATCH_TOKENS, launch.ubatch, launch.slots, unsplit)


def vllm_kv_bytes(shape: ModelShape, launch: Launch) -> int:
    """The value of `--kv-cache-memory-bytes` that holds the launch's pool.

    vLLM sorts the whole model's layers into groups, and gives every stage the same number of
    blocks. A block holds one page for each layer that the stage has of a group. Every worker takes
    the same bytes, so the stage with the largest blocks sets them.
    """
    whole = shape.before[-1]
    groups = _groups(whole)
    most_layers = start = 0
    for count in launch.gpu_layers or (shape.layers,):
        stage = _layer_counts(shape.blocks(start, min(start + count, shape.layers)))
        for layers, among in zip(stage, groups, strict=True):
            most_layers = max(most_layers, ceil(layers / (among or 1)))
        start += count
    page_bytes, pages = _pages(shape, launch)
    blocks = sum(map(mul, groups, pages)) + 1  # vLLM reserves one block.
    return ceil(blocks * most_layers * page_bytes * launch.kv_scale)


def token_bytes(shape: ModelShape, launch: Launch) -> int:
    """The KV bytes of one token, as vLLM's log counts them: once in every group of layers."""
    blocks = shape.blocks(0, launch.gpu_layers[0] if launch.gpu_layers else shape.layers)
    layers = _group_size(blocks) * sum(_groups(blocks))
    return layers * max(_layer_token_bytes(shape, launch))


def _pages(shape: ModelShape, launch: Launch) -> tuple[int, tuple[int, int, int]]:
    """The bytes of a page, and how many a full, a window and a recurrent layer each need."""
    whole, slots = shape.before[-1], launch.slots
    full_bytes, window_bytes = _layer_token_bytes(shape, launch)
    state_bytes = 4 * whole.state_values // max(1, whole.state_layers) // launch.tensor_parallel
    if not (widest := max(full_bytes, window_bytes)):
        return state_bytes, (0, 0, STATE_PAGES * slots)
    # Attention pages grow until one of them holds a layer's whole recurrent state.
    page_tokens = PAGE_TOKENS * max(1, ceil(state_bytes / (widest * PAGE_TOKENS)))

    def pages(tokens: int, layer_bytes: int, spare: int) -> int:
        """A narrower layer fits more tokens in a page, if that fills the page exactly."""
        times = widest // layer_bytes if layer_bytes and widest % layer_bytes == 0 else 1
        return ceil(tokens / (page_tokens * times)) + spare * slots

    # A window's old pages are freed only after the batches under way: one a stage, and one ahead.
    in_flight = vllm_batch_tokens(shape, launch) * (max(1, len(launch.gpu_layers)) + 1)
    window_tokens = min(launch.pool_tokens, shape.dims.window * slots + in_flight)
    # A sequence ends in a part-filled page, and its window also begins in one.
    return page_tokens * widest, (
        pages(launch.pool_tokens, full_bytes, spare=1),
        pages(window_tokens, window_bytes, spare=2),
        STATE_PAGES * slots,
    )


def _layer_counts(blocks: Blocks) -> tuple[int, int, int]:
    return blocks.full_layers, blocks.window_layers, blocks.state_layers


def _group_size(blocks: Blocks) -> int:
    """Layers of one kind are paged in equal groups, padded with empty layers."""
    counts = _layer_counts(blocks)
    fewest, most = min((count for count in counts if count), default=1), max(counts)
    return max(fewest, most) if most < 1.5 * fewest else fewest


def _groups(blocks: Blocks) -> list[int]:
    """The numbers of full, window and recurrent groups."""
    size = _group_size(blocks)
    return [ceil(count / size) for count in _layer_counts(blocks)]


def _layer_token_bytes(shape: ModelShape, launch: Launch) -> tuple[int, int]:
    """What one token takes on one GPU, in a full layer and in a window layer."""
    whole, dims = shape.before[-1], shape.dims
    full = whole.full_values // max(1, whole.full_layers)
    window = whole.window_values // max(1, whole.window_layers)
    size = 1 if launch.kv_type.startswith("fp8") else 2
    if dims.index_length and full:
        # The indexer's keys always have 8 bits. Its attention keeps the rotary part in 16.
        latent = (
            2 * full if size == 2 else _scaled(dims.value_length) + 2 * (full - dims.value_length)
        )
        return latent + _scaled(dims.index_length), window * size
    shards = 1 if dims.latent else min(launch.tensor_parallel, dims.kv_heads)
    # Full layers may have fewer heads than the others, and no GPU holds less than one.
    one_head = min(full, dims.key_length + dims.value_length)
    return max(full // shards, one_head) * size, window // shards * size


def _scaled(values: int) -> int:
    """The bytes of 8-bit values, with a 32-bit scale for every 128."""
    return values + 4 * ceil(values / 128)


def _repeated_kv_bytes(shape: ModelShape, blocks: Blocks, ranks: int) -> int:
    """With more GPUs than KV heads, several GPUs hold the same head's projections."""
    copies = ranks // shape.dims.kv_heads - 1
    return max(0, copies) * 2 * shape.dims.width * (blocks.full_values + blocks.window_values)


def _expert_padding_bytes(shape: ModelShape, blocks: Blocks, ranks: int) -> int:
    """The MXFP4 kernels pad the model's width to 256, and each GPU's part of an expert to 128."""
    dims = shape.dims
    if shape.quantization != "mxfp4" or not dims.expert_ffn:
        return 0
    padded = -(-dims.width // 256) * 256 * -(-dims.expert_ffn // (128 * ranks)) * 128 * ranks
    return blocks.expert_bytes * padded // (dims.width * dims.expert_ffn) - blocks.expert_bytes
