"""`roost apply`: give a running Roost a new catalogue."""

import argparse
from pathlib import Path

from placement.catalogue import load_catalogue
from roost.client import Client, add_url_argument
from roost.profiles import profile_notices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path)
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    catalogue = load_catalogue(args.file)
    changes = Client(args.url).apply(catalogue.model_dump(mode="json"))
    lines = [f"{kind}: {', '.join(names)}" for kind, names in changes.items() if names]
    print("\n".join(lines) or "Applied; no model changed.")
    for notice in profile_notices(catalogue):
        print(notice)
    return 0
