"""`roost size`: the cheapest hardware that meets a latency target."""

import argparse
import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from placement.errors import InputError
from roost.cli.options import (
    TRACE_HELP,
    add_config_option,
    add_json_option,
    add_trace_options,
    config_file,
    trace_of,
)
from roost.cli.printing import aligned

PLOT_FORMATS = (".png", ".svg", ".pdf")
SIZE_OPTIONS = "rate requests tokens percentile whole_answer weights repeats thorough seed by_rank"
"""Passed to `roost.size` under the same names, and only if given, so that its defaults apply."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_config_option(parser)
    add("--machines", type=Path, required=True, metavar="FILE", help="candidates, with your prices")
    add(
        "--target", required=True, metavar="TIME", help="the longest time to a first token, like 5s"
    )
    add("--percentile", type=float, help="of the requests that must meet it (default: 95)")
    add("--whole-answer", action="store_true", help="time the last token, and not the first")
    traffic = parser.add_mutually_exclusive_group(required=True)
    traffic.add_argument("--trace", type=Path, metavar="FILE", help=TRACE_HELP)
    traffic.add_argument("--rate", help="make up traffic at this rate, like 400/h or 10000/day")
    add("--requests", type=int, metavar="N", help="how many to make up (default: 3000)")
    add("--tokens", type=int, nargs=2, metavar=("IN", "OUT"), help="their means (default: 256 200)")
    add(
        "--weights",
        metavar="LIST",
        help="quantisations to try, best first, like listed,Q8_0,Q4_K_M; or other catalogues",
    )
    add("--repeats", type=int, metavar="N", help="variations of the traffic to pass (3 to 10)")
    add("--thorough", action="store_true", help="run every repeat of every candidate to its end")
    add("--seed", type=int, help="of the made-up traffic and the variations")
    add(
        "--measured", action="store_true", help="use this machine's selftest for cards like its own"
    )
    add("--workers", type=int, metavar="N", help="simulations at once (default: one for each core)")
    add("--ray-address", metavar="ADDRESS", help="run them on this Ray cluster")
    add("--plot", type=Path, metavar="FILE", help="draw latency against price, as PNG, SVG or PDF")
    add_json_option(parser)
    add_trace_options(parser)


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if no candidate meets the target."""
    from placement.config.catalogue import Catalogue
    from placement.config.yaml_file import load_record
    from roost.api.sizing import size
    from roost.planning import this_machine

    if args.trace and (args.requests or args.tokens):
        raise InputError("--requests and --tokens go with --rate; a trace has its own")
    if args.plot and not (args.plot.suffix.lower() in PLOT_FORMATS and args.plot.parent.is_dir()):
        raise InputError(f"--plot: name a {', '.join(PLOT_FORMATS)} file in a folder that exists")
    if args.plot and not find_spec("matplotlib"):
        raise InputError("--plot needs Matplotlib; run `scripts/install notebooks`")
    given = {
        name: value for name in SIZE_OPTIONS.split() if (value := getattr(args, name)) is not None
    }
    sizing = size(
        config_file(args),
        args.machines,
        trace_of(args) if args.trace else None,
        target=args.target,
        measured=this_machine(load_record(config_file(args), Catalogue)) if args.measured else None,
        workers=args.workers,
        ray_address=args.ray_address,
        **given,
    )
    print(
        json.dumps(sizing.json, indent=2) if args.json else _render(sizing.json, sizing.understood)
    )
    if args.plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 4.8), layout="constrained")
        sizing.plot(figure.subplots())
        figure.savefig(args.plot)
    return 0 if sizing else 1


def _render(answer: dict[str, Any], traffic: Sequence[str]) -> str:
    from placement.sizing import report

    partial = any(candidate["partial"] for candidate in answer["candidates"])
    sections = {
        "Traffic": traffic,
        "Candidates": aligned(*report.candidates_table(answer))
        + ["~ is from a part of the traffic only."] * partial,
        f"Each model on {answer['explained']}": aligned(*report.models_table(answer)),
        "What limits it": [*report.limits(answer), "", *aligned(*report.changes_table(answer))],
        "Assumed": answer["assumptions"],
    }
    blocks = (
        "\n  ".join([title, *lines]).replace("\n  \n", "\n\n") for title, lines in sections.items()
    )
    return "\n\n".join([*blocks, report.headline(answer)])
