"""`roost unload`: let a model finish its requests, and stop it."""

import argparse

from roost.client import Client, add_url_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="NAME")
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    unloaded = Client(args.url).unload(args.model)
    print(f"{unloaded['model']} is {unloaded['state']}")
    return 0
