"""Builds the llama-server command line for an order."""

import os
from collections.abc import Callable
from pathlib import Path

from fit.engines.llama_cpp import host_caches
from fit.estimate import estimate
from fit.launch import Launch
from fit.units import MiB
from serve_apps.engines.interface import EngineOrder
from serve_apps.engines.llama_cpp.lora import lora_arguments
from serve_apps.engines.llama_cpp.options import user_arguments
from serve_apps.engines.request_checks import task_of

PER_SLOT_CONTEXT = "--kv-unified-per-slot"
"""Caps each request at the context. Without it, one request could fill a larger KV pool."""
# "trace", the first level at which llama.cpp says where it put the layers.
_PLACEMENT_VERBOSITY = 4


def server_arguments(
    order: EngineOrder, socket: Path, threads: int, knows: Callable[[str], bool]
) -> list[str]:
    """`knows(word)` tells whether this build's `--help` lists an option or value."""
    launch = order.placement.launch
    checkpoints, cache_mib = host_caches(order.files.shape, launch)
    if order.spec.variants:
        cache_mib = 0  # Older builds give a cached prompt to a request with other adapters.
    # Keep batches small: progress, cancellation and new requests all wait for a batch to end. Only
    # a pipeline over several devices gains from several micro-batches in one batch.
    batch = launch.ubatch * (4 if len(launch.gpu_layers) > 1 else 1)
    # llama.cpp aborts unless a batch has room for a token from each slot.
    batch = max(batch, launch.slots)
    slots = launch.slots if task_of(order) == "generate" else min(launch.slots, launch.ubatch)
    values = {
        "model": order.files.path.absolute(),
        # llama.cpp splits aliases at commas.
        "alias": order.placement.model.replace(",", "_"),
        "host": socket,
        "ctx-size": launch.pool_tokens,
        "parallel": slots,
        "cache-type-k": launch.kv_type,
        "cache-type-v": launch.kv_type,
        "flash-attn": _flash_attention(launch),
        "batch-size": batch,
        "ubatch-size": launch.ubatch,
        "threads": threads,
        "threads-batch": threads,
        "threads-http": launch.slots + 4,
    }
    # These are safe to omit: a build without the option also lacks the feature that it controls.
    if_known = (
        ("--cache-ram", str(cache_mib)),
        ("--ctx-checkpoints", str(checkpoints)),
        ("--fit", "off"),
        (PER_SLOT_CONTEXT, str(launch.context)),
        ("--slot-save-path", f"/proc/{os.getpid()}/fd"),
        ("--log-colors", "off"),
        ("--repack" if launch.repack else "--no-repack",),
        (_idle_slots(order, cache_mib),),
        *zip(("--kv-unified", "--no-warmup", "--no-context-shift", "--offline", "--no-webui")),
    )
    return [
        *(word for name, value in values.items() for word in (f"--{name}", str(value))),
        *(word for option in if_known if knows(option[0]) for word in option),
        *("--jinja", "--slots"),
        *_devices(order),
        *_companions(order, knows),
        *lora_arguments(order),
        *_task(order),
        *user_arguments(order.spec.args),
    ]


def _flash_attention(launch: Launch) -> str:
    """Prefer "auto": "on" runs on the CPU if CUDA has no kernel. A quantised cache needs "on"."""
    if not launch.flash_attn:
        return "off"
    return "auto" if launch.gpu_layers and launch.kv_type in ("f16", "bf16", "f32") else "on"


def _idle_slots(order: EngineOrder, cache_mib: int) -> str:
    """Choose whether idle conversations move from their slots to the prompt cache in RAM.

    Only a conversation in a slot can be saved, but a full pool silently drops idle ones. So they
    move only if the pool is a single context and the prompt cache can hold all of it.
    """
    launch = order.placement.launch
    pool_bytes = estimate(order.files.shape, launch).kv_bytes
    moves = launch.pool_tokens == launch.context and cache_mib * MiB > pool_bytes
    return "--cache-idle-slots" if moves else "--no-cache-idle-slots"


def _devices(order: EngineOrder) -> list[str]:
    """Name the devices, so that a missing GPU is an error and not a silent fallback to the CPU."""
    launch = order.placement.launch
    if not launch.gpu_layers:
        return ["--device", "none"]
    return [
        # --rpc must come before --device, because it defines the names of the remote devices.
        *(("--rpc", ",".join(order.wiring.peers)) if order.wiring else ()),
        *("--device", ",".join(_device_names(order))),
        *("--gpu-layers", str(sum(launch.gpu_layers))),
        *("--split-mode", "layer", "--tensor-split", ",".join(map(str, launch.gpu_layers))),
        *(("--n-cpu-moe", str(launch.cpu_moe)) if launch.cpu_moe else ()),
        *("--verbosity", str(_PLACEMENT_VERBOSITY)),
    ]


def _device_names(order: EngineOrder) -> list[str]:
    count = len(order.placement.launch.gpu_layers)
    here = len(order.part.gpus) if order.wiring else count
    return [*(f"CUDA{n}" for n in range(here)), *(f"RPC{n}" for n in range(count - here))]


def _companions(order: EngineOrder, knows: Callable[[str], bool]) -> list[str]:
    """Options for the projector and the draft model, which go whole on the first device."""
    files, launch = order.files, order.placement.launch
    words = []
    if files.projector:
        words += ["--mmproj", str(files.projector.absolute())]
        words += [] if launch.gpu_layers else ["--no-mmproj-offload"]
    if files.draft:
        words += ["--model-draft", str(files.draft.absolute())]
        words += ["--cache-type-k-draft", launch.kv_type, "--cache-type-v-draft", launch.kv_type]
        words += ["--device-draft", _device_names(order)[0] if launch.gpu_layers else "none"]
        words += ["--gpu-layers-draft", "all"] if launch.gpu_layers else []
        if knows("draft-simple") and "--spec-type" not in user_arguments(order.spec.args):
            words += ["--spec-type", "draft-simple"]
    return words


def _task(order: EngineOrder) -> list[str]:
    task, shape = task_of(order), order.files.shape
    if task == "generate":
        return []
    if task == "rerank":
        return ["--reranking"]
    if shape.pooling in ("mean", "cls", "last"):  # A converted file may not say so itself.
        return ["--embeddings", "--pooling", shape.pooling]
    if shape.pooling not in ("", "none"):
        return ["--embeddings"]
    return ["--embeddings", "--pooling", "last" if shape.causal else "mean"]
