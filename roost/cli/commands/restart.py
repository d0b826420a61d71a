"""`roost restart`: start Roost again on one node after another, with the code installed there."""

import argparse
import time
from contextlib import suppress

from placement.errors import RoostError
from roost.cli.commands.drain import POLL_S, node_in
from roost.client import Client, NotRunning, Refused, add_url_argument

RETURN_S = 180.0
"""How long a node may be out of service. The time that its drain takes does not count."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "nodes",
        nargs="*",
        metavar="NODE",
        help="default: those on which Roost has been installed again since it started",
    )
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    client = Client(args.url)
    status = client.status()
    outdated = [node["name"] for node in status["nodes"] if node["outdated"]]
    if outdated:
        from placement.protocol.pickling import require_protocol

        require_protocol(status.get("protocol", 0))
    nodes = args.nodes or outdated
    if not nodes:
        print("Every node runs what is installed on it.")
    for node in nodes:
        _restart(client, node)
    return 0


def _restart(client: Client, node: str) -> None:
    boots = {each["name"]: each["boot"] for each in client.status()["nodes"]}
    name = client.drain(node, "restart")
    print(f"Draining {name}, and restarting it.", flush=True)
    deadline = time.monotonic() + RETURN_S
    while time.monotonic() < deadline:
        time.sleep(POLL_S)
        # Errors are expected: the restart may take down this very gateway, or the controller.
        with suppress(NotRunning, Refused):
            if found := node_in(client.status(), name):
                if found["boot"] != boots.get(name):
                    print(f"{name} is back.", flush=True)
                    return
                deadline = time.monotonic() + RETURN_S
    raise RoostError(
        f"{name} has not come back in {RETURN_S:.0f} s, so no other node is restarted. "
        "`roost status` and `serve status` say why."
    )
