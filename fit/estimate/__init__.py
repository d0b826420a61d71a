"""The memory that one launch of one model takes, in each device and in host RAM."""

from fit.estimate import llama_cpp, vllm
from fit.estimate.llama_cpp import host_caches
from fit.estimate.vllm import vllm_kv_bytes
from fit.launch import Engine, Footprint, Launch
from fit.shape import ModelShape

__all__ = ["estimate", "host_caches", "launch_problem", "vllm_kv_bytes"]


def estimate(shape: ModelShape, launch: Launch) -> Footprint:
    """The peak of a launch that has no `launch_problem`. It never falls as the context grows."""
    if launch.engine is Engine.VLLM:
        return vllm.footprint(shape, launch)
    return llama_cpp.footprint(shape, launch)


def launch_problem(shape: ModelShape, launch: Launch) -> str | None:
    """Why the engine would refuse these settings for this model; None if it takes them."""
    if launch.engine is Engine.VLLM:
        return vllm.problem(shape, launch)
    return llama_cpp.problem(shape, launch)
