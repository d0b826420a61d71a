"""Checks of a catalogue's models: their settings, their files, and whether they can ever fit."""

from collections.abc import Iterator
from pathlib import Path

from fit import FitRequest, Refusal, Snapshot, describe, plan_fit
from fit.engines import preferred_engines
from fit.snapshot import NodeView
from placement.config.catalogue import Catalogue, ModelSpec
from placement.config.catalogue.source import parse_source
from placement.errors import InputError, ModelError
from placement.models.store.inspection import inspect
from roost.doctor.engines import checks_of
from serve_apps.engines.checks import Finding
from serve_apps.engines.registry import check_settings, config_reader


def check_models(catalogue: Catalogue, config: Path, node: NodeView) -> Iterator[Finding]:
    for name, spec in catalogue.listed.items():
        try:
            yield _check(name, spec, catalogue, config, node)
        except InputError as error:
            message = f"{config}: models.{name}.{error}"
            yield Finding("error", name, message, ("sh", "-c", '${EDITOR:-vi} "$0"', str(config)))
        except ModelError as error:
            yield Finding("error", name, str(error), _roost("pull", name, config))


def _check(
    name: str, spec: ModelSpec, catalogue: Catalogue, config: Path, node: NodeView
) -> Finding:
    engine = spec.rules.engine
    if engine:
        check_settings(spec, engine)
    if engine and engine not in node.engines:
        command = checks_of(engine).INSTALL
        return Finding("error", name, f"It needs {engine}, which is not installed.", command)
    if not all(isinstance(parse_source(source), Path) for source in spec.sources):
        return Finding("ok", name, "It comes from the Hub; `roost pull` checks its files.")
    inspection = inspect(spec, config_reader(catalogue.engines))
    faults = [inspection.unusable.get(each, "") for each in preferred_engines(engine, gpu=False)]
    if all(faults) and (fault := next((f for f in faults if f.startswith("lora: ")), None)):
        raise InputError(fault)
    if engine and engine in inspection.unusable:
        raise InputError(f"engine: {inspection.unusable[engine]}")
    request = FitRequest(model=name, shapes=inspection.shapes, rules=spec.rules)
    outcome = plan_fit(Snapshot(nodes=(node,)), request, catalogue.policy.fit)
    if isinstance(outcome, Refusal):
        # Only a warning, because another node of a cluster may have room for it.
        return Finding("warning", name, describe(outcome), _roost("plan", name, config))
    check_settings(spec, outcome.placement.launch.engine)
    return Finding("ok", name, describe(outcome))


def _roost(command: str, name: str, config: Path) -> tuple[str, ...]:
    return ("roost", command, "--config", str(config), name)
