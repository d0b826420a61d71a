"""The options that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from placement.simulator.traces.trace import Trace

DEFAULT_CONFIG = Path("models.yaml")
TRACE_HELP = "CSV or JSON lines with each request's time, model, input tokens and output tokens"


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def add_config_option(parser: argparse.ArgumentParser, note: str = "") -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"default: ./models.yaml{note}")


def config_file(args: argparse.Namespace) -> Path:
    return Path(args.config or DEFAULT_CONFIG)


def optional_config_file(args: argparse.Namespace) -> Path | None:
    """For a command that works without a file: None if none is named and the default is absent."""
    return config_file(args) if args.config or DEFAULT_CONFIG.exists() else None


def add_trace_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the trace")
    group.add_argument(
        "--column",
        type=_pair,
        action="append",
        default=[],
        metavar="FIELD=NAME",
        help="the column that holds time_s, model, input_tokens, output_tokens or conversation; "
        "for tokens, a number gives every request that many",
    )
    group.add_argument(
        "--time-format",
        metavar="FORMAT",
        help="s, ms, us, ns, min, excel, or a pattern like '%%d/%%m/%%Y %%H:%%M'",
    )
    group.add_argument("--skip-blank", action="store_true", help="leave out rows with a blank cell")
    group.add_argument(
        "--by-rank",
        action="store_true",
        help="the trace's most used model becomes the catalogue's first, and so on",
    )


def _pair(text: str) -> tuple[str, str]:
    field, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write FIELD=NAME, as in model=model_name")
    return field.strip(), name.strip()


def trace_of(args: argparse.Namespace) -> "Trace":
    from placement.simulator.traces.trace import load_trace

    return load_trace(
        args.trace,
        columns=dict(args.column),
        time_format=args.time_format,
        skip_blank=args.skip_blank,
    )
