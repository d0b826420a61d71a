"""`roost serve`: check the options and the catalogue, then run Roost until it is stopped."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from fit.units import MiB
from placement.config.catalogue.loading import catalogue_from, load_catalogue
from placement.config.quantities import parse_size
from placement.errors import InputError, RoostError
from placement.models.store.folders import entries_under
from placement.storage.home import roost_home
from roost.cli.options import DEFAULT_CONFIG
from roost.cli.printing import warn
from roost.serving.cluster_options import ClusterOptions
from roost.serving.listener import Listener
from roost.serving.startup import detach, serve_here, serve_on_cluster
from serve_apps.addresses import DEFAULT_PORT
from serve_apps.sockets import SOCKETS_PARENT

START_BYTES = 2 * MiB
"""The free disk space that a start needs in each folder that it writes to."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="FILE.yaml | FOLDER | MODEL",
        help="a catalogue (default: ./models.yaml), folders of models, paths or hf:// sources",
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, help=f"default: {DEFAULT_PORT}; 0 for any")
    parser.add_argument("--ram", metavar="SIZE", help="cap the RAM that a node's engines may hold")
    parser.add_argument(
        "--address", metavar="RAY", help="join the Ray cluster at HOST:PORT, or `auto` on its nodes"
    )
    parser.add_argument(
        "--autoscale",
        action=argparse.BooleanOptionalAction,
        help="ask Ray's autoscaler for nodes (default: if `ray up` was given a range of workers)",
    )
    parser.add_argument("--detach", action="store_true", help="return once it serves")
    parser.add_argument(
        "--replace",
        action="store_true",
        help="with --address and --detach: give the Roost there this file and these options",
    )


def run(args: argparse.Namespace) -> int:
    file = _catalogue_file(args.models)
    catalogue = load_catalogue(file) if file else catalogue_from(entries_under(args.models, warn))
    try:
        ram_limit_bytes = None if args.ram is None else parse_size(args.ram)
    except ValueError as error:
        raise InputError(f"--ram: {error}") from None
    if args.autoscale and not args.address:
        raise InputError("--autoscale needs a cluster; name one with --address")
    if args.replace and not (args.address and args.detach):
        raise InputError("--replace needs --address and --detach")
    listener = Listener(args.host, DEFAULT_PORT if args.port is None else args.port)
    listener.require_keys()
    _require_disk(roost_home(), "Make room, or point ROOST_HOME at another folder.")
    _require_disk(SOCKETS_PARENT, "Roost keeps its sockets there.")
    if args.address:
        options = ClusterOptions(args.host, args.port, ram_limit_bytes, args.autoscale)
        how = {"address": args.address, "detach": args.detach, "replace": args.replace}
        serve_on_cluster(catalogue, options, file=file, **how)
    listener = listener.on_free_port()
    serve = partial(serve_here, catalogue, listener, ram_limit_bytes, file=file)
    if args.detach:
        detach(listener, serve)
    else:
        serve()
    return 0


def _require_disk(folder: Path, advice: str) -> None:
    """Fails now, where Ray would wait half a minute. A real write also detects a full quota."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(START_BYTES))
    except OSError as error:
        raise RoostError(f"cannot write to {folder}: {error.strerror}. {advice}") from None


def _catalogue_file(names: list[str]) -> Path | None:
    """The YAML file to serve, or None if the arguments name models or folders instead."""
    files = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
    if names and not files:
        return None
    if len(names) > 1:
        raise InputError("give one YAML file, or models, but not both")
    if not names and not DEFAULT_CONFIG.exists():
        raise InputError(
            f"there is no {DEFAULT_CONFIG} here; name a YAML file, or a model, as in "
            "`roost serve hf://HuggingFaceTB/SmolLM2-135M-Instruct`"
        )
    return Path(files[0]) if files else DEFAULT_CONFIG
