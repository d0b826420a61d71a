"""The `vllm serve` command line and environment for an order."""

from pathlib import Path

from fit.engines.vllm import VLLM_KV_TYPES, vllm_batch_tokens, vllm_kv_bytes
from fit.units import GiB
from serve_apps.engines.interface import EngineOrder
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.tasks import task_of
from serve_apps.engines.vllm.lora import lora_arguments
from serve_apps.engines.vllm.options import user_arguments
from serve_apps.engines.vllm.parsers import Parsers
from serve_apps.engines.vllm.ranks import network_variables, rank_options

_UTILISATION = 0.01
"""With explicit KV bytes this sizes nothing, but a start still needs this share of a GPU free."""
_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_RUST_FRONTEND": "0",
    "VLLM_SKIP_MODEL_NAME_VALIDATION": "1",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    "PYTHONUNBUFFERED": "1",
}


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
        # No host has this name. With none listed, vLLM fetches any URL that a request holds.
        "allowed-media-domains": "invalid",
    }
    if launch.gpu_count > 1:
        values["distributed-executor-backend"] = "mp"  # Under Ray, Ray would choose the GPUs.
    if order.wiring:
        values |= rank_options(order, order.wiring)
    if task != "generate":
        values["runner"] = "pooling"
    return [
        *("serve", str(order.files.path.absolute())),
        *(f"--{name}={value}" for name, value in values.items()),
        # The variable that mounts the sleep routes would also log the requests that fail.
        *("--no-log-error-stack", "--disable-uvicorn-access-log", "--enable-prompt-tokens-details"),
        *(["--enable-sleep-mode"] if sleeps(order) else []),
        *lora_arguments(order),
        *(["--headless"] if order.rank else []),
        *user_arguments(parsers.merged_into(order.spec.args)),
    ]


def serve_environment(
    order: EngineOrder, binary: Path, scratch: Path, cores: int
) -> dict[str, str]:
    """`scratch` is a private folder for the sockets between its processes."""
    launch = order.placement.launch
    env = engine_environment(order.part.gpus) | _FIXED | network_variables(order.wiring)
    # It compiles kernels with the tools of its own environment.
    env["PATH"] = f"{binary.resolve().parent}:{env.get('PATH', '/usr/bin:/bin')}"
    env["VLLM_RPC_BASE_PATH"] = env["TMPDIR"] = str(scratch)
    if sleeps(order):
        env["VLLM_SERVER_DEV_MODE"] = "1"
    if len(launch.gpu_layers) > 1:
        env["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, launch.gpu_layers))
    if not launch.gpu_layers:
        env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(cores)}
    return env | order.spec.env
