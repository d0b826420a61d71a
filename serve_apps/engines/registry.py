"""The list of engine adapters, and the functions that work across all of them."""

from collections.abc import Mapping

from fit.launch import Engine
from fit.snapshot import Capabilities
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.errors import RoostError
from placement.models.records import ConfigReader
from placement.models.store.disk import verify
from serve_apps.engines.adapter import Adapter
from serve_apps.engines.command.adapter import CommandAdapter
from serve_apps.engines.command_lines import CommandReader
from serve_apps.engines.llama_cpp import importing as llama_cpp_importing
from serve_apps.engines.llama_cpp.adapter import LlamaServerAdapter
from serve_apps.engines.llama_cpp_python.adapter import LlamaCppPythonAdapter
from serve_apps.engines.process.environment import check_environment
from serve_apps.engines.vllm import options as vllm_options
from serve_apps.engines.vllm.adapter import VllmAdapter
from serve_apps.engines.vllm.installation import VllmConfigReader

ADAPTERS: dict[Engine, type[Adapter]] = {
    Engine.LLAMA_CPP: LlamaServerAdapter,
    Engine.LLAMA_CPP_PYTHON: LlamaCppPythonAdapter,
    Engine.VLLM: VllmAdapter,
    Engine.GENERIC: CommandAdapter,
}
COMMAND_READERS: dict[Engine, CommandReader] = {
    Engine.LLAMA_CPP: llama_cpp_importing.read_command,
    Engine.VLLM: vllm_options.read_command,
}
"""Parsers of the engines' own command lines, for `roost import`."""


def adapters(settings: Mapping[str, EngineSettings]) -> dict[Engine, Adapter]:
    return {engine: adapter.configured(engine, settings) for engine, adapter in ADAPTERS.items()}


def discover(settings: Mapping[str, EngineSettings]) -> dict[Engine, Capabilities]:
    """The installed engines. Blocks. A broken one is included, so that a load reports its fault."""
    found = {}
    for engine, adapter in adapters(settings).items():
        try:
            verify_binary(adapter.settings)
        except RoostError:
            found[engine] = Capabilities(build="fails its sha256", gpu=True)
        else:
            if capabilities := adapter.capabilities():
                found[engine] = capabilities
    return found


def config_reader(settings: Mapping[str, EngineSettings]) -> ConfigReader:
    """A reader that asks the installed vLLM, if any, about model families unknown to Roost."""
    return VllmConfigReader(settings.get(Engine.VLLM, EngineSettings()), verify_binary)


def verify_binary(settings: EngineSettings) -> None:
    """Raise `RoostError` if a configured `binary` does not match its `sha256`. Blocks."""
    if settings.binary and settings.sha256 and settings.binary.is_file():
        verify(settings.binary, settings.sha256)


def check_settings(spec: ModelSpec, engine: Engine) -> None:
    """Raise `InputError`, beginning with the key, for `args` or `env` that the engine refuses."""
    check_environment(spec.env)
    if adapter := adapters({}).get(engine):
        adapter.check(spec)
