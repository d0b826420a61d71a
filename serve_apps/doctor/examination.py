"""Every check, in the order in which faults should be mended."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fit.launch import Engine
from fit.snapshot import NodeView
from placement.catalogue import Catalogue, EngineSettings
from placement.errors import RoostError
from placement.probes import Prober
from serve_apps.doctor.findings import Finding
from serve_apps.doctor.llama import check_llama_cpp, check_llama_cpp_python
from serve_apps.doctor.machine import check_machine
from serve_apps.doctor.vllm import check_vllm
from serve_apps.engines.registry import discover, verify_binary
from serve_apps.engines.vllm.installation import vllm_binary


def examine(catalogue: Catalogue, config: Path | None) -> list[Finding]:
    """`config` is the catalogue's file, if it has one. Changes nothing and needs no network."""
    sample, engines = Prober().sample({}), discover(catalogue.engines)
    settings = {engine: catalogue.engines.get(engine, EngineSettings()) for engine in Engine}
    checks = {
        Engine.LLAMA_CPP: check_llama_cpp(sample, engines, settings[Engine.LLAMA_CPP].binary),
        Engine.LLAMA_CPP_PYTHON: check_llama_cpp_python(sample, engines),
        Engine.VLLM: check_vllm(sample, vllm_binary(settings[Engine.VLLM])),
    }
    findings = list(check_machine(sample, catalogue.policy))
    with ThreadPoolExecutor() as pool:
        for found in pool.map(lambda e: list(_if_trusted(e, settings[e], checks[e])), Engine):
            findings += found
    if config:
        from serve_apps.doctor.models import check_models  # Slow to import.

        node = NodeView(
            name="this machine",
            ram=sample.ram,
            gpus=sample.gpus,
            unified=sample.unified,
            cores=sample.cores,
            engines=engines,
        )
        findings += check_models(catalogue, config, node)
    return findings


def _if_trusted(
    engine: Engine, settings: EngineSettings, check: Iterable[Finding]
) -> Iterator[Finding]:
    """A named binary is run only if it is there and passes its checksum."""
    binary = settings.binary
    if binary and not binary.is_file():
        message = f"{binary} does not exist. Correct `engines.{engine}.binary`."
        yield Finding("error", engine, message, ("which", "-a", binary.name))
        return
    try:
        verify_binary(settings)
    except RoostError as error:
        yield Finding("error", engine, str(error), ("sha256sum", str(binary)))
    else:
        yield from check
