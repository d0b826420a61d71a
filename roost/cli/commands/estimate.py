"""`roost estimate`: the memory of one launch, from a model's headers."""

import argparse
import json
from typing import Any

from fit.units import format_size
from roost.cli.options import add_json_option
from roost.estimating import add_launch_options, estimate_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_options(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    result = estimate_json(args)
    print(json.dumps(result) if args.json else _render(result))
    return 0


def _render(result: dict[str, Any]) -> str:
    titles = "".join(f"{title:>12}" for title in ("weights", "KV", "compute", "overhead", "total"))
    lines = [result["summary"], "", " " * 8 + titles]
    count = result["gpu_count"]
    rows = {"GPU" if count == 1 else f"{count} x GPU": result["gpu"]} if count else {}
    for name, usage in (rows | {"RAM": result["host"]}).items():
        sizes = (f"{format_size(size) if size else '-':>12}" for size in usage.values())
        lines.append(f"{name:<8}" + "".join(sizes))
    return "\n".join([*lines, "", *result["notes"]]).rstrip()
