"""`roost load`: make a model ready now."""

import argparse
from urllib.parse import unquote

from roost.client import Client, add_url_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="NAME")
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    loaded = Client(args.url).load(args.model)
    print(f"{loaded['model']} is ready ({unquote(loaded['placement']).partition('; ')[2]})")
    return 0
