"""Runs all of the doctor's checks, in the order in which problems should be fixed."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fit.launch import Engine
from fit.snapshot import NodeView
from placement.config.catalogue import Catalogue
from placement.probes import Prober
from roost.doctor.engines import check_engine
from roost.doctor.machine import check_machine
from serve_apps.engines.checks import Finding
from serve_apps.engines.registry import discover


def examine(catalogue: Catalogue, config: Path | None) -> list[Finding]:
    """`config` is the catalogue's file, if it has one. Changes nothing and needs no network."""
    sample, engines = Prober().sample({}), discover(catalogue.engines)

    def check(engine: Engine) -> list[Finding]:
        return check_engine(engine, sample, catalogue, engines.get(engine))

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
