"""`roost rm`: take models out of models.yaml, and free what Roost made for them."""

import argparse
import json
import shlex
from pathlib import Path

from fit.units import format_size
from placement.config.catalogue import Catalogue, ModelSpec, catalogue_of, load_catalogue
from placement.config.catalogue.editing import editing
from placement.errors import InputError
from placement.models.store import usage
from roost.cli.catalogue_file import add_file_options, apply_if_served
from roost.cli.options import config_file, optional_config_file
from roost.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a model in the file, or an hf:// source"
    )
    parser.add_argument(
        "--downloads", action="store_true", help="also delete them from the Hugging Face cache"
    )
    parser.add_argument(
        "--unused", action="store_true", help="free the converted models that the file does not use"
    )
    add_file_options(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.names or args.unused):
        raise InputError("name a model, or give --unused")
    file, client = config_file(args), Client(args.url)
    left = load_catalogue(file) if optional_config_file(args) else Catalogue(models={})
    named = [name for name in args.names if left.resolve(name) or not name.startswith("hf://")]
    removed, left = _remove(file, named) if named else ({}, left)
    applied = bool(removed) and apply_if_served(client, file)
    sources = [catalogue_of([name]) for name in args.names if name not in named]
    specs = [*removed.values(), *(spec for each in sources for spec in each.models.values())]
    leaving = [usage.local_files(spec) for spec in specs]
    kept = [usage.local_files(spec) for spec in left.listed.values()]
    folders = [folder for held in leaving for folder in held.conversions]
    folders += usage.unused_conversions(kept) if args.unused else []
    freed = usage.free_conversions(folders, kept)
    spare = [usage.spare_downloads(held.downloaded, kept) for held in leaving]
    files = [file for each in spare for file in each]
    freed += usage.free_downloads(files) if args.downloads else 0
    staying = 0 if args.downloads else usage.files_bytes(files)
    if args.json:
        report = {"removed": list(removed), "applied": applied, "freed_bytes": freed}
        print(json.dumps(report | {"kept_download_bytes": staying}))
        return 0
    if removed:
        print(f"Removed from {file}{' and from the running Roost' * applied}: {', '.join(removed)}")
    print(f"Freed {format_size(freed)}." if freed else "There was nothing of Roost's to free.")
    if any(held.own for held in leaving):
        print("Your own files are left where they are.")
    if staying:
        on_hub = (spec.source for spec, own in zip(specs, spare, strict=True) if own)
        print(
            f"{format_size(staying)} stay in the Hugging Face cache, which other programs share. "
            f"To free that: roost rm --downloads {shlex.join(on_hub)}"
        )
    return 0


def _remove(file: Path, names: list[str]) -> tuple[dict[str, ModelSpec], Catalogue]:
    """Edits the file. Returns the removed models, and the catalogue that is left."""
    with editing(file) as draft:
        before, removed = draft.before, {}
        for name in names:
            if (model := before.resolve_listed(name)) is None:
                raise InputError(f"{file} has no model named {name!r}; `roost list` shows them")
            removed[model] = before.listed[model]
        draft.remove(removed)
        return removed, draft.save()
