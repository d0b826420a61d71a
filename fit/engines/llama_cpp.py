"""llama.cpp's memory: where each tensor and cache goes, and what the process adds to them."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fit.engines.description import Description
from fit.launch import Footprint, Frame, Launch, Step, Usage
from fit.shape import Blocks, ModelShape
from fit.snapshot import Capabilities
from fit.units import GiB, MiB, Transfer

KV_BLOCK_BYTES = {
    "f32": 128,
    "f16": 64,
    "bf16": 64,
    "q8_0": 34,
    "q5_1": 24,
    "q5_0": 22,
    "q4_1": 20,
    "q4_0": 18,
    "iq4_nl": 18,
}
"""The KV types, with the bytes that 32 values take."""
KV_BLOCK_VALUES = 32
CELL_STEP = 256
MAX_SLOTS = 256
MAX_CHECKPOINTS = 4
"""The most context checkpoints that one slot keeps."""
FLASH_HEADS = (40, 64, 72, 80, 96, 112, 128, 256)
"""The head sizes for which CUDA has flash attention, if keys and values are of one size."""
GROUPED_FLASH_HEADS = {(192, 128): 8, (320, 256): 32, (512, 512): 1, (576, 512): 1}
"""Key and value sizes whose kernels need query heads that share a KV head, in such multiples."""

TOKEN_BYTES = 230
UNIGRAM_TOKEN_BYTES = 560
MERGE_BYTES = 130
CELL_BYTES = 160
"""The host's record of one KV cell, and the server's copies of the token in it."""
CUDA_CONTEXT_BYTES = 300 * MiB
CUDA_HOST_BYTES = 512 * MiB
"""The driver's and cuBLAS's code and tables, in the RAM of a process that uses a GPU."""
RPC_SERVER_BYTES = 32 * MiB
RPC_GPU_SERVER_BYTES = 640 * MiB
"""The RAM of an RPC server that drives GPUs."""
PIPELINE_COPIES = 4
"""A model split over several devices keeps the inputs of this many batches in flight."""


class LlamaCpp(Description):
    file_format = "gguf"
    kv_types = KV_BLOCK_BYTES
    eight_bit_kv_type = "q8_0"
    capabilities = Capabilities(
        gpu=True,
        layer_offload=True,
        expert_offload=True,
        multi_gpu=True,
        multi_node=True,
        parks_on_cpu=True,
        larger_pool=True,
    )
    cpu_start = Transfer(0.25, 8 * GiB)
    gpu_start = Transfer(1.0, 4 * GiB)
    shared_pool = prompt_cache = repacks = applies_loras = mixes_loras = True
    process_bytes = 46 * MiB
    """Code, threads and the graph's records."""
    logits_for_a_batch = False
    """Whether logits are reserved for each token of a batch. That costs memory only on a GPU."""

    def footprint(self, shape: ModelShape, launch: Launch) -> Footprint:
        process = self.process_bytes + (launch.prompt_cache_bytes if self.prompt_cache else 0)
        if launch.cpu_devices:
            # An RPC server receives each tensor whole before it stores it.
            context = RPC_SERVER_BYTES + max(shape.largest_tensor_bytes, shape.output_bytes)
        else:
            context = CUDA_CONTEXT_BYTES
            process += CUDA_HOST_BYTES if launch.gpu_layers else 0
        devices, host, mapped = self._model_usage(shape, launch, context, process)
        cautious = not shape.known
        if projector := shape.projector:
            compute = projector.compute_bytes + (0 if launch.flash_attn else projector.score_bytes)
            usage = Usage(weights=projector.weight_bytes, compute=compute)
            if devices:
                devices[0] += usage
            else:
                host += usage
        if loras := shape.loras:
            # Adapter weights go to their layer's device. Those for the embeddings stay in RAM.
            start = max(0, shape.layers + 1 - sum(launch.gpu_layers))
            in_ram = sum(loras.layer_bytes[: min(shape.layers, max(start, launch.cpu_moe))])
            host += Usage(weights=in_ram + loras.layer_bytes[-1])
            for at, count in enumerate(launch.gpu_layers):
                devices[at] += Usage(weights=sum(loras.layer_bytes[start : start + count]))
                start += count
        if draft := shape.draft:
            # The draft model has the same context, and sits whole on the first device.
            whole = replace(launch, gpu_layers=(draft.layers + 1,) if devices else (), cpu_moe=0)
            draft_devices, draft_host, draft_mapped = self._model_usage(draft, whole, 0, 0)
            if devices:
                devices[0] += draft_devices[0]
            host += draft_host
            mapped += draft_mapped
            cautious = cautious or not draft.known

        # Without flash attention, CUDA's scratch pool follows the length of the longest prompt.
        grows = not launch.flash_attn or shape.projector is not None
        return Footprint(
            gpus=tuple(devices), host=host, mapped_bytes=mapped, grows=grows, cautious=cautious
        )

    def _model_usage(
        self, shape: ModelShape, launch: Launch, device_overhead: int, host_overhead: int
    ) -> tuple[list[Usage], Usage, int]:
        """One model's share of the process: on each device, in RAM, and the mapped part of that."""
        slots = launch.slots if self.shared_pool else 1
        cells = _round_cells(launch.pool_tokens)
        window_cells = _round_cells(min(cells, shape.dims.window * slots + launch.ubatch))
        block_bytes = KV_BLOCK_BYTES[launch.kv_type]
        need = _scratch(shape, launch, cells, window_cells)
        logits = 4 * launch.ubatch * shape.dims.vocab if self.logits_for_a_batch else need.logits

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
                compute = need.cpu_bytes()
            else:
                compute = need.gpu_bytes(launch, logits if outputs else None)
                if host_computes and not devices:
                    # A prompt's batches run on the first GPU even where the weights live in RAM.
                    compute += shape.largest_tensor_bytes
            devices.append(usage(weights, blocks, compute, device_overhead))
            start = stop

        compute = need.cpu_bytes() if host_computes else need.masks + need.embeddings
        if len(devices) > 1:
            compute += (PIPELINE_COPIES - 1) * (need.masks + need.embeddings)
        overhead = host_overhead + _tables_bytes(shape, launch, slots, cells)
        host = usage(mapped, on_cpu, compute, overhead + (repacked if launch.repack else 0))
        if launch.repack and not devices:
            # The file's ends are unmapped before the caches and scratch are made.
            unmapped = min(shape.repack_end_bytes, host.kv + host.compute)
            host, mapped = replace(host, overhead=host.overhead - unmapped), mapped - unmapped
        return devices, host, mapped

    def problem(self, shape: ModelShape, launch: Launch) -> str | None:
        kv_type, dims = launch.kv_type, shape.dims
        if kv_type not in KV_BLOCK_BYTES:
            known = ", ".join(self.kv_types)
            return f"{launch.engine} has no KV type {kv_type!r}; use one of {known}"
        if kv_type[0] in "qi":
            if launch.uses_gpu and not _cuda_has_flash_attention(shape, kv_type):
                other = "q4_0" if _cuda_has_flash_attention(shape, "q4_0") else "f16"
                return (
                    f"a {kv_type} KV cache needs flash attention, and CUDA has no kernel for it "
                    f"with head sizes of {dims.key_length} and {dims.value_length}; use {other}"
                )
            if not launch.flash_attn:
                return f"a {kv_type} KV cache needs flash attention; turn it on, or use f16"
            if dims.key_length % KV_BLOCK_VALUES or dims.value_length % KV_BLOCK_VALUES:
                return (
                    f"a {kv_type} KV cache needs head sizes that are multiples of "
                    f"{KV_BLOCK_VALUES}, and this model's are {dims.key_length} and "
                    f"{dims.value_length}; use f16"
                )
        if launch.slots > MAX_SLOTS:
            return f"llama.cpp runs at most {MAX_SLOTS} slots, not {launch.slots}"
        if launch.tensor_parallel != 1:
            return f"{launch.engine} splits a model by layers; tensor parallelism needs vllm"
        return None

    def adjusted(self, shape: ModelShape, launch: Launch) -> Launch:
        """Turns flash attention off where CUDA has no kernel, as it would run on the CPU."""
        if launch.uses_gpu and not _cuda_has_flash_attention(shape, launch.kv_type):
            return replace(launch, flash_attn=False)
        return launch

    def all_layers(self, shape: ModelShape) -> int:
        return shape.layers + 1

    def offload_steps(
        self, shape: ModelShape, context: int, frame: Frame, least_share: float, experts: bool
    ) -> list[Step]:
        """Moves experts to RAM first, so that KV and the other tensors stay on the GPU."""
        layers = self.all_layers(shape)
        experts = experts and self.capabilities.expert_offload
        cpu_moe = shape.layers if experts and shape.expert_bytes else 0
        steps = [Step(context, layers, count) for count in range(1, cpu_moe + 1)]
        most = layers if frame.cpu_devices else layers - 1
        fewest = bisect_left(range(layers), least_share, key=partial(_dense_share, shape))
        counts = range(most, max(fewest, frame.stages) - 1, -1)
        return steps + [Step(context, count, cpu_moe) for count in counts]

    def gpu_share(self, shape: ModelShape, launch: Launch) -> float:
        return _dense_share(shape, sum(launch.gpu_layers))

    def later_host_bytes(self, launch: Launch, first_host_bytes: int) -> int:
        return 0 if launch.cpu_devices else RPC_GPU_SERVER_BYTES


def _dense_share(shape: ModelShape, gpu_layers: int) -> float:
    """The share of non-expert weights on GPUs, not counting input embeddings, which stay in RAM."""
    if gpu_layers == 0:
        return 0.0
    every, left = shape.before[-1], shape.before[shape.layers + 1 - gpu_layers]
    total = every.weight_bytes - every.expert_bytes + shape.output_bytes
    return 1 - (left.weight_bytes - left.expert_bytes) / total


def _cuda_has_flash_attention(shape: ModelShape, kv_type: str) -> bool:
    """Mirrors `ggml_cuda_get_best_fattn_kernel`. A model with no attention needs no kernel."""
    dims = shape.dims
    sizes, group = (dims.key_length, dims.value_length), dims.heads // dims.kv_heads
    if kv_type == "iq4_nl":
        return False
    if sizes in GROUPED_FLASH_HEADS:
        return group > 1 and group % GROUPED_FLASH_HEADS[sizes] == 0
    return dims.key_length == dims.value_length and dims.key_length in (0, *FLASH_HEADS)


def _tables_bytes(shape: ModelShape, launch: Launch, slots: int, cells: int) -> int:
    """The tokenizer, the cells' records, and the logits with their sampling candidates."""
    per_word = UNIGRAM_TOKEN_BYTES if shape.unigram else TOKEN_BYTES
    # When it embeds, the engine clears room for every token's logits, even if there are none.
    per_word += 4 * min(launch.ubatch, cells) if shape.encoder else 16 * slots
    return shape.dims.vocab * per_word + shape.merges * MERGE_BYTES + cells * CELL_BYTES


def host_caches(shape: ModelShape, launch: Launch) -> tuple[int, int]:
    """Divides `prompt_cache_bytes` into (checkpoints for each slot, MiB of saved conversations).

    A sliding window or a recurrent state cannot be wound back, so such a model reuses a prompt only
    from a checkpoint. Checkpoints therefore come first.
    """
    blocks = shape.before[-1]
    window_cells = min(_round_cells(launch.context), shape.dims.window)
    window_bytes = blocks.window_values * window_cells * KV_BLOCK_BYTES[launch.kv_type]
    each = launch.slots * (window_bytes // KV_BLOCK_VALUES + 4 * blocks.state_values)
    checkpoints = min(MAX_CHECKPOINTS, launch.prompt_cache_bytes // each) if each else 0
    return checkpoints, (launch.prompt_cache_bytes - checkpoints * each) // MiB


def _round_cells(tokens: int) -> int:
    return -(-tokens // CELL_STEP) * CELL_STEP


class _Scratch(NamedTuple):
    """The compute buffers: the bytes alive at the widest point of one batch's graph."""

    masks: int
    embeddings: int
    activations: int
    logits: int
    """They are on the device that holds the output layer."""
    cpu_operands: int
    """A CPU converts a product's operand to the type of the weights."""
    gpu_operands: int
    """A GPU does so too, and converts one layer's KV to f16."""

    def cpu_bytes(self) -> int:
        """Only touched pages count, and a batch fills one of the two inputs for embeddings."""
        graph = max(self.activations, self.logits + self.embeddings)
        return self.masks + self.embeddings // 2 + graph + self.cpu_operands

    def gpu_bytes(self, launch: Launch, logits: int | None) -> int:
        """`logits` is None unless the device has the output layer."""
        copies = PIPELINE_COPIES if len(launch.gpu_layers) > 1 else 1
        graph = max(self.activations, 0 if logits is None else logits + self.embeddings)
        return copies * (self.masks + self.embeddings) + graph + self.gpu_operands


def _scratch(shape: ModelShape, launch: Launch, cells: int, window_cells: int) -> _Scratch:
    """Activations are 32-bit. The multiples of `width` are what the engine's allocator leaves
    around the widest tensors, as read from the buffer sizes that it logs."""
    dims, blocks = shape.dims, shape.before[-1]
    tokens = min(launch.ubatch, cells)
    if not (blocks.full_layers or blocks.window_layers):
        cells = tokens
    queries, keys = dims.heads * dims.key_length, dims.kv_heads * dims.key_length
    scores = 0 if launch.flash_attn else dims.heads * cells
    experts = dims.experts_used * max(3 * dims.expert_ffn, 2 * dims.width) + dims.width
    # The last layer feeds forward only the tokens whose output is wanted.
    feeds_all = shape.layers > 1 or shape.encoder
    widest = max(
        (3 if dims.latent else 2) * queries + 2 * keys + scores,
        max(3 * dims.ffn, experts) if feeds_all else 0,
        4 * dims.state_width,
    )
    operand = max(dims.ffn, dims.experts_used * dims.expert_ffn, queries)
    if shape.loras:  # An adapter's product lies beside the one to which it is added.
        widest += operand
    # A recurrent layer gathers every slot's state, and writes a new one beside it.
    states = 2 * launch.slots * blocks.state_values // max(1, blocks.state_layers)
    columns = cells + (window_cells if dims.window else 0)
    expanded = 4 * keys * cells if launch.flash_attn and launch.kv_type != "f16" else 0
    return _Scratch(
        masks=tokens * columns * (2 if launch.flash_attn else 4),
        embeddings=4 * tokens * 2 * dims.width,
        activations=4 * (tokens * (widest + 3 * dims.width) + states),
        # A decoder that embeds makes logits for every token; one that generates, for each slot.
        logits=4 * tokens * dims.vocab if shape.encoder and blocks.full_layers else 0,
        cpu_operands=2 * tokens * max(operand, scores),
        gpu_operands=2 * tokens * max(operand, scores) + expanded,
    )
