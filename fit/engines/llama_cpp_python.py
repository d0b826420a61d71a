"""llama-cpp-python: llama.cpp's library under a Python server that runs one request at a time."""

from dataclasses import replace

from fit.engines.llama_cpp import LlamaCpp
from fit.launch import Launch
from fit.shape import ModelShape
from fit.units import MiB


class LlamaCppPython(LlamaCpp):
    capabilities = replace(
        LlamaCpp.capabilities, expert_offload=False, multi_node=False, larger_pool=False
    )
    shared_pool = prompt_cache = applies_loras = mixes_loras = False
    process_bytes = 76 * MiB
    logits_for_a_batch = True

    def problem(self, shape: ModelShape, launch: Launch) -> str | None:
        if launch.cpu_moe:
            return "llama-cpp-python cannot keep experts in RAM; use llama.cpp"
        if shape.draft:
            return "llama-cpp-python cannot run a draft model; use llama.cpp"
        return super().problem(shape, launch)

    def adjusted(self, shape: ModelShape, launch: Launch) -> Launch:
        return replace(super().adjusted(shape, launch), slots=1)
