"""`roost logs`: what a model's engines printed at their latest starts."""

import argparse
import json
import time
from socket import gethostname
from typing import Any

from placement.config.catalogue import load_catalogue
from placement.errors import InputError, RoostError
from placement.storage.home import roost_home
from roost.cli.options import DEFAULT_CONFIG, add_json_option
from roost.cli.printing import printable
from roost.client import Client, NotRunning, add_url_argument
from serve_apps.engines.process.log import read_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "-n", "--lines", type=int, default=200, help="of each start; default: %(default)s"
    )
    add_json_option(parser)
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.lines < 1:
        raise InputError("--lines must be 1 or more")
    client = Client(args.url)
    try:
        found = client.logs(args.model, args.lines)
    except NotRunning as error:
        if not client.local:
            raise
        found = _from_disk(args.model, args.lines)
        if not found["logs"]:
            raise RoostError(f"This machine has no log of {args.model}. {error}") from None
    if args.json:
        print(json.dumps(found))
        return 0
    for log in found["logs"]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(log["modified"]))
        print(printable(f"==> {found['model']} on {log['node']}, {log['instance']}, {when} <=="))
        print(*map(printable, log["text"].expandtabs().splitlines()), sep="\n")
    for node in found["unanswered"]:
        print(printable(f"==> {node} did not answer <=="))
    if not found["logs"]:
        models = client.status()["models"]
        problem = next((m["problem"] for m in models if m["name"] == found["model"]), None)
        message = f"No engine has been started for {found['model']}. {problem or ''}"
        print(printable(message).strip())
    return 0


def _from_disk(name: str, lines: int) -> dict[str, Any]:
    """This machine's log files, in the form that a running Roost would return them."""
    logs = read_logs(roost_home() / "logs", name, lines)
    if not logs and DEFAULT_CONFIG.exists():
        name = load_catalogue(DEFAULT_CONFIG).resolve(name) or name
        logs = read_logs(roost_home() / "logs", name, lines)
    here = [{"node": gethostname(), **log} for log in logs]
    return {"model": name, "logs": here, "unanswered": []}
