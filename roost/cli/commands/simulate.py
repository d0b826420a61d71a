"""`roost simulate`: replay a trace on hypothetical hardware."""

import argparse
import json
from pathlib import Path
from typing import Any

from roost.cli.options import (
    TRACE_HELP,
    add_config_option,
    add_json_option,
    add_trace_options,
    config_file,
    trace_of,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser, "; a source may be a shape such as named:llama-3.1-8b:Q4_K_M")
    parser.add_argument("--hardware", type=Path, required=True, metavar="FILE")
    parser.add_argument("--trace", type=Path, required=True, metavar="FILE", help=TRACE_HELP)
    add_trace_options(parser)
    parser.add_argument(
        "--policy",
        type=str.lower,
        default="roost",
        help="roost (default), roost-no-parking, lru-sleep, lru-sleep-1, lru, count-lru, static, "
        "floor, or all",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="assigns models to the rows of a trace that names none"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    from placement.config.catalogue import Catalogue
    from placement.config.yaml_file import load_record
    from placement.simulator import POLICIES, simulate

    config = config_file(args)
    trace = trace_of(args).for_models(load_record(config, Catalogue), args.seed, args.by_rank)
    summaries = [
        simulate(config, args.hardware, trace, policy=policy, seed=args.seed).summary()
        | {"trace": trace.summary()}
        for policy in (POLICIES if args.policy == "all" else [args.policy])
    ]
    if args.json:
        print(json.dumps(summaries if args.policy == "all" else summaries[0], indent=2))
    else:
        print("Trace", *(f"  {line}" for line in trace.describe()), "", render(summaries), sep="\n")
    return 0


def render(summaries: list[dict[str, Any]]) -> str:
    rows = [["policy", "failures", "loads", "wakes", *summaries[0]["ttft"]]]
    for summary in summaries:
        times = ["-" if s is None else f"{s:.3f}" for s in summary["ttft"].values()]
        rows.append([*(str(summary[key]) for key in rows[0][:4]), *times])
    width = max(len(row[0]) for row in rows)
    lines = [f"Simulated seconds to first token, {summaries[0]['requests']:,} requests", ""]
    lines += [row[0].ljust(width) + "".join(cell.rjust(10) for cell in row[1:]) for row in rows]
    for summary in summaries:
        if errors := ", ".join(f"{count} {code}" for code, count in summary["errors"].items()):
            lines += ["", f"Failed under {summary['policy']}: {errors}"]
            lines += [f"  {problem}" for problem in list(summary["problems"].values())[:3]]
    lines += ["", "Assumed", *(f"  {line}" for line in summaries[0]["assumptions"])]
    return "\n".join(lines)
