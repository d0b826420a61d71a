"""Every check, in the order in which faults should be mended."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fit.launch import Engine
from fit.snapshot import NodeView
from placement.config.catalogue import Catalogue, EngineSettings
from placement.probes import Prober
from roost.doctor.engines import check_engine, checks_of
from roost.doctor.machine import check_machine
from serve_apps.engines.checks import Finding
from serve_apps.engines.registry import discover


def examine(catalogue: Catalogue, config: Path | None) -> list[Finding]:
    """`config` is the catalogue's file, if it has one. Changes nothing and needs no network."""
    sample, engines = Prober().sample({}), discover(catalogue.engines)

    def check(engine: Engine) -> list[Finding]:
        settings = catalogue.engines.get(engine, EngineSettings())
        if check_catalogue := getattr(checks_of(engine), "check_catalogue", None):
            return list(check_catalogue(catalogue))
        offer = getattr(checks_of(engine), "offer", None)
        if offer and (finding := offer(catalogue, sample)):
            return [finding]
        return check_engine(engine, sample, settings, engines.get(engine))

    findings = list(check_machine(sample, catalogue.policy))
    with ThreadPoolExecutor() as pool:
        for found in pool.map(check, Engine):
            findings += found
    if config:
        from roost.doctor.models import check_models  # Slow to import.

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
