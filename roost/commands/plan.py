"""`roost plan`: where a model would go and what would move, or why not. Changes nothing."""

import argparse
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement.errors import InputError
from roost.plan_text import render

if TYPE_CHECKING:
    from fit import Snapshot
    from placement.catalogue import Catalogue

REFUSED = 3
DEFAULT_CONFIG = Path("models.yaml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a model's name or alias")
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: ./models.yaml")
    parser.add_argument(
        "--hardware",
        type=Path,
        metavar="FILE",
        help="plan on imagined hardware (default: the running cluster, else this machine)",
    )
    parser.add_argument(
        "--url", help="of the running Roost (default: ROOST_URL, else the local one)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> int:
    answer = None if args.hardware else _from_the_cluster(args)
    if answer is None:
        answer = _from_files(args.name, args.config or DEFAULT_CONFIG, args.hardware)
    print(json.dumps(answer, indent=2) if args.json else render(answer))
    return 0 if answer["outcome"] == "plan" else REFUSED


def _from_the_cluster(args: argparse.Namespace) -> dict[str, Any] | None:
    """None if no Roost runs and the user named none."""
    from roost.client import Client, NotRunning

    client = Client(args.url)
    try:
        return {**client.plan(args.name), "planned_on": f"the cluster at {client.url}"}
    except NotRunning:
        if args.url:
            raise
        return None


def _from_files(name: str, config: Path, hardware: Path | None) -> dict[str, Any]:
    from fit import Engine, FitRequest, ModelShape, already_running, as_json, plan_fit
    from placement.catalogue import load_catalogue
    from placement.hardware import load_hardware
    from placement.imagined import imagined_policy, imagined_snapshot
    from placement.store import inspect

    catalogue = load_catalogue(config)
    if (model := catalogue.resolve(name)) is None:
        near = ", ".join(catalogue.near(name) or list(catalogue.models)[:10])
        raise InputError(f"{config}: `models` has no {name!r}; name one that it has: {near}")

    @cache
    def shapes_of(model: str) -> Mapping[Engine, ModelShape]:
        spec = catalogue.models[model]
        inspection = inspect(spec)
        if spec.rules.engine and spec.rules.engine in inspection.unusable:
            why = inspection.unusable[spec.rules.engine]
            raise InputError(f"{config}: models.{model}.engine: {why}")
        return inspection.shapes

    if hardware:
        policy = imagined_policy(catalogue)
        snapshot = imagined_snapshot(load_hardware(hardware), catalogue, shapes_of, str(hardware))
    else:
        policy, snapshot = catalogue.policy.fit, _this_machine(catalogue)
    request = FitRequest(model=model, shapes=shapes_of(model), rules=catalogue.models[model].rules)
    outcome = already_running(snapshot, model) or plan_fit(snapshot, request, policy)
    planned_on = f"the hardware in {hardware}" if hardware else "this machine"
    return {**as_json(outcome, snapshot, policy), "planned_on": planned_on}


def _this_machine(catalogue: "Catalogue") -> "Snapshot":
    from socket import gethostname

    from fit import NodeView, Snapshot
    from placement.probes import Prober
    from serve_apps.engines import discover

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
