"""What `roost list`, `add`, `rm` and `import` share: the file, and the Roost that serves it."""

import argparse
from pathlib import Path

from placement.errors import InputError, RoostError
from roost.cli.commands import DEFAULT_CONFIG
from roost.cli.commands.apply import as_written, send
from roost.client import Client, NotRunning, Refused, add_url_argument


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: ./models.yaml")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    add_url_argument(parser)


def chosen_file(args: argparse.Namespace) -> Path:
    return Path(args.config or DEFAULT_CONFIG)


def served_file(client: Client) -> Path | None:
    """The file of the Roost that runs on this machine, if one does and will say."""
    try:
        return client.served_file()
    except (NotRunning, Refused):
        return None


def is_served(client: Client, file: Path) -> bool:
    served = served_file(client)
    return served is not None and served.resolve() == file.resolve()


def apply_if_served(client: Client, file: Path) -> bool:
    """A Roost that was started with this file takes up its change at once."""
    if not is_served(client, file):
        return False
    try:
        send(client, file, as_written(file))
    except RoostError as error:
        raise InputError(f"{file} is saved, but the running Roost refused it. {error}") from None
    return True


def next_step(file: Path, applied: bool) -> str:
    if applied:
        return "The running Roost has taken up the change."
    return f"Run `roost serve {file}`, or `roost apply {file}` if Roost is running."
