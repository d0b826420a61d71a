"""`roost status`: what runs where, and what waits."""

import argparse
import json

from placement.errors import InputError
from roost.client import Client, add_url_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="keep the view up to date")
    parser.add_argument("--json", action="store_true", help="print the JSON of /roost/status")
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    client = Client(args.url)
    if args.json:
        if args.watch:
            raise InputError("--json prints one document, so it cannot be used with --watch.")
        print(json.dumps(client.status(), indent=2))
        return 0

    from roost.cli import terminal

    if args.watch:
        terminal.follow(client)
    else:
        terminal.show(client.status())
    return 0
