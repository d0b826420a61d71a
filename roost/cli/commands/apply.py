"""`roost apply`: give a running Roost a new catalogue, or the one that it had before."""

import argparse
import json
from pathlib import Path
from typing import Any

from placement.config.catalogue import Catalogue
from placement.config.yaml_file import file_digest, load_yaml
from placement.errors import InputError
from roost.cli.profiles import profile_notices
from roost.client import Client, Refused, add_url_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("file", nargs="?", metavar="FILE", type=Path)
    what.add_argument("--undo", action="store_true", help="go back to the catalogue before")
    parser.add_argument("--dry-run", action="store_true", help="check, and say what would change")
    parser.add_argument("--force", action="store_true", help="skip the check on the nodes")
    parser.add_argument(
        "--syntax-only", action="store_true", help="only read the file; needs no running Roost"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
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
        print(describe(changes, args.dry_run))
        for notice in profile_notices(catalogue) if catalogue else ():
            print(notice)
    return 0


def as_written(file: Path) -> Catalogue:
    """Its paths are those of Roost's machines, which this one may not be."""
    return load_yaml(file, Catalogue, as_written=True)


def send(
    client: Client, file: Path, catalogue: Catalogue, *, dry_run: bool = False, force: bool = False
) -> dict[str, Any]:
    body = catalogue.model_dump(mode="json")
    where = {"file": file.absolute(), "sha256": file_digest(file) or ""}
    try:
        return client.apply(body, dry_run=dry_run, force=force, **where)
    except Refused as error:
        if not error.error.get("problems"):
            raise
        raise InputError(f"{error}\nMend {file}, or run `roost apply --force {file}`.") from None


def describe(changes: dict[str, Any], dry_run: bool = False) -> str:
    prefix = "would be " if dry_run else ""
    lines = [f"{prefix}{kind}: {', '.join(names)}" for kind, names in changes.items() if names]
    return "\n".join(lines) or (
        "No model would change." if dry_run else "Applied; no model changed."
    )
