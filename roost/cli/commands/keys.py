"""`roost keys`: a key for each user, and what each has used."""

import argparse
import json
import os
import sys
import time
from typing import Any

from placement.storage.home import roost_state
from placement.storage.named_keys import KeyStore, digest, new_key
from roost.cli.options import add_json_option
from roost.client import Client, NotRunning, add_url_argument

ACTIONS = {
    "add": "make a key, and print it once",
    "list": "show each key's requests and tokens",
    "revoke": "stop accepting a key",
}
COUNTS = ("requests", "failed", "input_tokens", "output_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for action, summary in ACTIONS.items():
        subparser = actions.add_parser(action, help=summary, description=summary)
        if action != "list":
            subparser.add_argument("name", metavar="NAME")
        add_json_option(subparser)
        add_url_argument(subparser)


def run(args: argparse.Namespace) -> int:
    client, name = Client(args.url), getattr(args, "name", "")
    try:
        answer = client.keys() if args.action == "list" else client.change_key(args.action, name)
    except NotRunning:
        # If the user named a Roost, editing the local file instead could report a key as revoked
        # while that Roost still accepts it.
        if args.url or os.environ.get("ROOST_URL"):
            raise
        store = KeyStore(roost_state())
        _note(f"No Roost answers at {client.url}, so this uses {store.path}.")
        answer = _offline(store, args.action, name)
    if args.json:
        print(json.dumps(answer, indent=2))
    elif args.action == "list":
        _show(answer["keys"])
    elif args.action == "add":
        _note(f"This is the key of {name}. It is shown only once.")
        print(answer["key"])
    else:
        print(f"The key of {name} is revoked.")
    if nodes := ", ".join(answer["unreached"]):
        lag = "Their latest use is missing" if args.action == "list" else "They learn of this later"
        _note(f"These nodes did not answer: {nodes}. {lag}.")
    return 0


def _offline(store: KeyStore, action: str, name: str) -> dict[str, Any]:
    """Works on the key file directly, and returns the JSON that a running Roost would."""
    if action == "list":
        return {"keys": store.listing(), "unreached": []}
    if action == "revoke":
        store.revoke(name)
        return {"name": name, "unreached": []}
    store.add(name, digest(key := new_key()).hex())
    return {"name": name, "key": key, "unreached": []}


def _show(keys: list[dict[str, Any]]) -> None:
    if not keys:
        print("There are no keys. Make one with `roost keys add NAME`.")
        return
    from roost.cli import terminal

    heads = ("name", "state", "made", "last used", *(count.replace("_", " ") for count in COUNTS))
    terminal.show_table([_row(key) for key in keys], heads)


def _row(key: dict[str, Any]) -> list[str]:
    times = _when(key["created_at"]), _when(key["last_used_at"])
    return [key["name"], key["state"], *times, *(f"{key[count]:,}" for count in COUNTS)]


def _when(unix_time: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_time)) if unix_time else "-"


def _note(line: str) -> None:
    print(line, file=sys.stderr)
