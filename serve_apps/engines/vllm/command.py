"""Builds the `vllm serve` command line and environment for an order."""

import json
import zlib
from pathlib import Path

import psutil

from fit.engines.vllm import VLLM_KV_TYPES, vllm_batch_tokens, vllm_kv_bytes, vllm_lora_rank
from fit.units import GiB
from serve_apps.engines.interface import EngineOrder, PartOrder, Wiring
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.request_checks import task_of
from serve_apps.engines.vllm.options import user_arguments
from serve_apps.engines.vllm.parsers import Parsers

_UTILISATION = 0.01
"""Sizes nothing once KV bytes are explicit, but vLLM needs this share of a GPU free to start."""
_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_RUST_FRONTEND": "0",
    "VLLM_SKIP_MODEL_NAME_VALIDATION": "1",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    "PYTHONUNBUFFERED": "1",
}
_MASTER_PORTS = range(26000, 30000)
"""Rendezvous ports for multi-node launches: above Ray's worker ports, below the ephemeral range."""


def sleeps(order: EngineOrder) -> bool:
    """Sleep mode changes vLLM's allocator, so it is on only where the plan may park."""
    placement = order.placement
    return bool(placement.launch.gpu_layers) and placement.parts[0].parked_claims is not None


def serve_arguments(order: EngineOrder, socket: Path, parsers: Parsers) -> list[str]:
    launch, shape, task = order.placement.launch, order.files.shape, task_of(order)
    values: dict[str, object] = {
        "uds": socket,
        "served-model-name": order.placement.model,
        "max-model-len": launch.context,
        "max-num-seqs": launch.slots,
        "max-num-batched-tokens": vllm_batch_tokens(shape, launch),
        "kv-cache-memory-bytes": vllm_kv_bytes(shape, launch),
        "kv-cache-dtype": VLLM_KV_TYPES[launch.kv_type],
        "gpu-memory-utilization": _UTILISATION,
        "tensor-parallel-size": launch.tensor_parallel,
        "pipeline-parallel-size": len(launch.gpu_layers) or 1,
        "cpu-offload-gb": launch.cpu_offload_bytes / GiB,
        "mm-processor-cache-gb": 0,
        # A domain that cannot exist. With an empty list, vLLM fetches any URL in a request.
        "allowed-media-domains": "invalid",
    }
    if launch.gpu_count > 1:
        values["distributed-executor-backend"] = "mp"  # Under Ray, Ray would choose the GPUs.
    if order.wiring:
        values |= _rank_options(order, order.wiring)
    if task != "generate":
        values["runner"] = "pooling"
    return [
        *("serve", str(order.files.path.absolute())),
        *(f"--{name}={value}" for name, value in values.items()),
        # VLLM_SERVER_DEV_MODE, which sleep needs, would otherwise log the requests that fail.
        *("--no-log-error-stack", "--disable-uvicorn-access-log", "--enable-prompt-tokens-details"),
        *(["--enable-sleep-mode"] if sleeps(order) else []),
        *lora_arguments(order),
        *(["--headless"] if order.rank else []),
        *user_arguments(parsers.merged_into(order.spec.args)),
    ]


def serve_environment(
    order: EngineOrder, binary: Path, scratch: Path, cores: int
) -> dict[str, str]:
    """`scratch` is a private folder for the sockets between vLLM's processes."""
    launch = order.placement.launch
    env = engine_environment(order.part.gpus) | _FIXED | _network_variables(order.wiring)
    # vLLM compiles kernels with tools from its own environment.
    env["PATH"] = f"{binary.resolve().parent}:{env.get('PATH', '/usr/bin:/bin')}"
    env["VLLM_RPC_BASE_PATH"] = env["TMPDIR"] = str(scratch)
    if sleeps(order):
        env["VLLM_SERVER_DEV_MODE"] = "1"
    if len(launch.gpu_layers) > 1:
        env["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, launch.gpu_layers))
    if not launch.gpu_layers:
        env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(cores)}
    return env | order.spec.env


def lora_arguments(order: EngineOrder) -> list[str]:
    """Load each LoRA adapter under its catalogue name, which requests then give as `model`."""
    files = order.files
    if files.shape.loras is None:
        return []
    modules = [
        json.dumps({"name": variant or order.placement.model, "path": str(path.absolute())})
        for variant, loras in order.spec.loras.items()
        if variant not in files.lora_faults
        for path in (files.loras[lora.source] for lora in loras)
    ]
    return [
        "--enable-lora",
        f"--max-loras={min(files.shape.loras.count, order.placement.launch.slots)}",
        f"--max-cpu-loras={len(modules)}",
        f"--max-lora-rank={vllm_lora_rank(files.shape.loras)}",
        *("--lora-modules", *modules),
    ]


def _rank_options(order: PartOrder, wiring: Wiring) -> dict[str, object]:
    """Options for a multi-node launch, in which every node runs the same command.

    Each node derives the port from the instance's id. If the port is taken the load fails, and the
    retry has another id.
    """
    return {
        "nnodes": len(order.placement.parts),
        "node-rank": wiring.rank,
        "master-addr": wiring.first_host,
        "master-port": _MASTER_PORTS[zlib.crc32(order.instance.encode()) % len(_MASTER_PORTS)],
    }


def _network_variables(wiring: Wiring | None) -> dict[str, str]:
    """Keep vLLM's internal traffic on loopback or, across nodes, on the trusted network."""
    host = wiring.host if wiring else "127.0.0.1"
    interfaces = psutil.net_if_addrs().items() if wiring else ()
    owners = (name for name, addresses in interfaces if any(a.address == host for a in addresses))
    interface = next(owners, "lo")
    # Without the "=", NCCL takes the name as a prefix.
    exact = f"={interface}" if wiring else interface
    return {"VLLM_HOST_IP": host, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": exact}
