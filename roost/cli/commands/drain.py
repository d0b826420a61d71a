"""`roost drain`: move a node's models to other nodes and keep it empty, or undo that."""

import argparse
import time

from placement.errors import RoostError
from placement.protocol.status import ClusterStatus, NodeStatus
from roost.client import Client, add_url_argument

POLL_S = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE", help="its name in `roost status`, or its address")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--undo", action="store_true", help="let it run models again")
    how.add_argument(
        "--force", action="store_true", help="also stop the models that no other node can take"
    )
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    client = Client(args.url)
    name = client.drain(args.node, "undo" if args.undo else "force" if args.force else "drain")
    if args.undo:
        print(f"{name} takes models again.")
        return 0
    announced: set[str] = set()
    while True:
        status = client.status()
        node = node_in(status, name)
        if node is None or node["drain"] == "drained":
            print(f"{name} is drained. Undo that with `roost drain --undo {name}`.")
            return 0
        if node["drain"] is None:
            raise RoostError(f"the drain of {name} has been undone")
        models = {i["model"] for i in status["instances"] if i["node"] == name}
        if models and models <= node["unmovable"].keys() and not args.force:
            reasons = "".join(f"\n  {why}" for why in node["unmovable"].values())
            raise RoostError(
                f"{name} takes no new models, but these go on serving there:{reasons}\n"
                "Stop them with --force, or give the drain up with --undo."
            )
        if models != announced and models:
            print(f"Waiting for {', '.join(sorted(models))} to leave {name}.", flush=True)
        announced = models
        time.sleep(POLL_S)


def node_in(status: ClusterStatus, name: str) -> NodeStatus | None:
    """The named node's status, or None if that node is not in service."""
    return next((n for n in status["nodes"] if n["name"] == name), None)
