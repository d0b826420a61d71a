"""A description of each engine, with no I/O. Other code asks it instead of naming an engine."""

from collections.abc import Mapping

from fit.engines.command import Command
from fit.engines.description import Description, FileFormat
from fit.engines.llama_cpp import LlamaCpp
from fit.engines.llama_cpp_python import LlamaCppPython
from fit.engines.vllm import Vllm
from fit.launch import Engine

DESCRIPTIONS: Mapping[Engine, Description] = {
    Engine.LLAMA_CPP: LlamaCpp(),
    Engine.LLAMA_CPP_PYTHON: LlamaCppPython(),
    Engine.VLLM: Vllm(),
    Engine.GENERIC: Command(),
}
BUILT_IN = tuple(engine for engine, each in DESCRIPTIONS.items() if each.file_format != "any")
"""The engines whose memory is estimated from a model's files, and not declared."""
KV_TYPES = tuple({name: None for each in DESCRIPTIONS.values() for name in each.kv_types})


def preferred_engines(named: Engine | None, *, gpu: bool) -> list[Engine]:
    """The engines that may run a model, best first. None stands for `engine: auto`."""
    if named is not None:
        return [named]
    return [Engine.VLLM, Engine.LLAMA_CPP] if gpu else [Engine.LLAMA_CPP, Engine.VLLM]


def readers_of(file_format: FileFormat) -> list[Engine]:
    return [engine for engine, each in DESCRIPTIONS.items() if each.file_format == file_format]
