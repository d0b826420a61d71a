"""`roost plan`: where a model would go and what would move, or why not. Changes nothing."""

import argparse
import json
from pathlib import Path
from typing import Any

from roost.cli.options import add_config_option, add_json_option, config_file
from roost.cli.plan_text import render

EXIT_REFUSED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a model's name or alias")
    add_config_option(parser)
    parser.add_argument(
        "--hardware",
        type=Path,
        metavar="FILE",
        help="plan on hypothetical hardware (default: the running cluster, else this machine)",
    )
    parser.add_argument(
        "--url", help="of the running Roost (default: ROOST_URL, else the local one)"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    answer = None if args.hardware else _from_the_cluster(args)
    if answer is None:
        answer = _from_files(args.name, config_file(args), args.hardware)
    print(json.dumps(answer, indent=2) if args.json else render(answer))
    return 0 if answer["outcome"] == "plan" else EXIT_REFUSED


def _from_the_cluster(args: argparse.Namespace) -> dict[str, Any] | None:
    """The running Roost's answer. None if none runs and --url was not given."""
    from roost.client import Client, NotRunning

    client = Client(args.url)
    try:
        return {**client.plan(args.name), "planned_on": f"the cluster at {client.url}"}
    except NotRunning:
        if args.url:
            raise
        return None


def _from_files(name: str, config: Path, hardware: Path | None) -> dict[str, Any]:
    from roost.planning import plan

    planned_on = f"the hardware in {hardware}" if hardware else "this machine"
    return {**plan(name, config, hardware).json, "planned_on": planned_on}
