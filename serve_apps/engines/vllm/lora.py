"""LoRA adapters in vLLM: each is loaded under its entry's name, which a request then gives."""

import json

from fit.engines.vllm import vllm_lora_rank
from serve_apps.engines.interface import EngineOrder


def lora_arguments(order: EngineOrder) -> list[str]:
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
