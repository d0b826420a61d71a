"""`roost apply`: give a running Roost a new catalogue, or the one that it had before."""

import argparse
import json
from pathlib import Path
from typing import Any

from placement.errors import InputError
from roost.cli.catalogue_file import as_written, describe_changes, profile_notices, send
from roost.cli.options import add_json_option
from roost.client import Client, add_url_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("file", nargs="?", metavar="FILE", type=Path)
    what.add_argument("--undo", action="store_true", help="go back to the catalogue before")
    parser.add_argument("--dry-run", action="store_true", help="check, and say what would change")
    parser.add_argument("--force", action="store_true", help="skip the check on the nodes")
    parser.add_argument(
        "--syntax-only", action="store_true", help="only read the file; needs no running Roost"
    )
    add_json_option(parser)
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    client, catalogue = Client(args.url), None
    changes: dict[str, Any] = {}
    if args.undo:
        if args.syntax_only:
            raise InputError("--syntax-only reads a file, so it cannot be used with --undo")
        changes = client.undo(dry_run=args.dry_run)
    else:
        catalogue = as_written(args.file)
        if not args.syntax_only:
            changes = send(client, args.file, catalogue, dry_run=args.dry_run, force=args.force)
    if args.json:
        print(json.dumps(changes))
    elif not args.syntax_only:
        print(describe_changes(changes, args.dry_run))
        for notice in profile_notices(catalogue) if catalogue else ():
            print(notice)
    return 0
