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
        from roost.planning import plan

        where = f"the hardware in {args.hardware}" if args.hardware else "this machine"
        answer = plan(args.name, config_file(args), args.hardware).json | {"planned_on": where}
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
