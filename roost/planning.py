"""Plans without a running Roost. `roost plan` and `roost.plan` both use this."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from socket import gethostname
from typing import Any, NamedTuple

from fit import FitRequest, Plan, Refusal, Snapshot
from fit.explain import as_json
from fit.launch import Engine
from fit.planner import already_running, plan_fit
from fit.shape import ModelShape
from fit.snapshot import NodeView
from placement.config.catalogue import Catalogue
from placement.config.yaml_file import label_of, load_record
from placement.errors import InputError
from placement.hardware.file import Hardware
from placement.hardware.hypothetical import hypothetical_policy, hypothetical_snapshot
from placement.hardware.named_models import hypothetical_inspection
from serve_apps.engines.registry import config_reader

Given = Mapping[str, Any] | Path | str
"""A file, or what it would hold."""


class Planned(NamedTuple):
    outcome: Plan | Refusal
    json: dict[str, Any]
    request: FitRequest
    snapshot: Snapshot


def plan(name: str, config: Given, hardware: Given | Snapshot | None) -> Planned:
    """With no `hardware`, on this machine."""
    catalogue, where = load_record(config, Catalogue), label_of(config, "config")
    if (model := catalogue.resolve(name)) is None:
        raise InputError(f"{where}: `models` has no {name!r}; {catalogue.advice_on(name)}")

    @cache
    def shapes_of(model: str) -> Mapping[Engine, ModelShape]:
        spec = catalogue.models[model]
        inspection = hypothetical_inspection(spec, config_reader(catalogue.engines))
        if spec.rules.engine and spec.rules.engine in inspection.unusable:
            why = inspection.unusable[spec.rules.engine]
            raise InputError(f"{where}: models.{model}.engine: {why}")
        return inspection.shapes

    if hardware is None or isinstance(hardware, Snapshot):
        policy, snapshot = catalogue.policy.fit, hardware or this_machine(catalogue)
    else:
        policy, nodes = hypothetical_policy(catalogue), load_record(hardware, Hardware)
        label = label_of(hardware, "hardware")
        snapshot = hypothetical_snapshot(nodes, catalogue, shapes_of, label)
    request = FitRequest(model=model, shapes=shapes_of(model), rules=catalogue.models[model].rules)
    outcome = already_running(snapshot, model) or plan_fit(snapshot, request, policy)
    return Planned(outcome, as_json(outcome, snapshot, policy), request, snapshot)


def this_machine(catalogue: Catalogue) -> Snapshot:
    from placement.probes import Prober
    from serve_apps.engines.registry import discover

    sample = Prober(ram_limit_bytes=None).sample({})
    node = NodeView(
        name=gethostname(),
        ram=sample.ram,
        gpus=sample.gpus,
        unified=sample.unified,
        cores=sample.cores,
        engines=discover(catalogue.engines),
    )
    return Snapshot(nodes=(node,))
