"""`roost add`: put a model, or a folder of them, in models.yaml."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import yaml

from placement.config.catalogue import Catalogue
from placement.config.catalogue.editing import editing
from placement.config.catalogue.source import parse_source
from placement.config.yaml_file import load_record
from placement.config.yaml_tree import TreeError, read_tree
from placement.errors import InputError, ModelError
from placement.models.store.folders import entries_under
from placement.models.store.inspection import inspect
from roost.cli.catalogue_file import add_file_options, apply_if_served, next_step
from roost.cli.options import config_file
from roost.cli.printing import printable, warn
from roost.client import Client
from serve_apps.engines.registry import config_reader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="default: its file's name")
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder or hf://org/repo")
    parser.add_argument("--name", dest="named", metavar="NAME", help=argparse.SUPPRESS)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="such as context=8192"
    )
    parser.add_argument("--force", action="store_true", help="add it without reading its header")
    add_file_options(parser)


def run(args: argparse.Namespace) -> int:
    file, client, settings = config_file(args), Client(args.url), dict(map(_setting, args.set))
    found = entries_under([args.source], warn)
    if name := args.name or args.named:
        if len(found) > 1:
            raise InputError(f"{args.source} holds {len(found)} models, so it cannot have one name")
        found = dict.fromkeys([name], *found.values())
    with editing(file, create=True) as draft:
        added, problems = {}, []
        for name, entry in found.items():
            paths = {
                key: _path(entry[key], file) for key in ("source", "projector") if key in entry
            }
            if problem := _problem(name, paths | settings, draft.before, file, args.force):
                problems.append(problem)
            else:
                added[name] = paths | settings
        if not added:
            raise InputError("\n".join(map(printable, problems)))
        draft.add("models", added)
        draft.save()
    for problem in problems:
        warn(problem)
    applied = apply_if_served(client, file)
    report = {"file": str(file), "added": list(added), "applied": applied}
    message = f"Added to {file}: {', '.join(added)}\n{next_step(file, applied)}"
    print(json.dumps(report) if args.json else message)
    return 0


def _problem(
    name: str, entry: dict[str, Any], before: Catalogue, file: Path, force: bool
) -> str | None:
    """Why this model cannot be added. A bad --set raises instead, as it affects every model."""
    if before.resolve(name) or before.resolve_profile(name):
        return f"{file} already has {name!r}; to add it again, run `roost add NAME SOURCE`"
    alone = {"models": {name: entry}, "engines": before.engines}
    (spec,) = load_record(alone, Catalogue, folder=file.absolute().parent).models.values()
    try:
        if not force:
            inspect(spec, config_reader(before.engines))
    except ModelError as error:
        return f"{name} was not added: {error}"
    return None


def _path(source: str, file: Path) -> str:
    """Rewrites a path typed in this folder so that it names the same file from models.yaml."""
    if not isinstance(path := parse_source(source), Path):
        return source
    # Symbolic links stay unresolved, because a model's other shards are found by this one's name.
    path, folder = Path(os.path.expanduser(path)).absolute(), file.absolute().parent  # noqa: PTH111
    return f"./{path.relative_to(folder)}" if path.is_relative_to(folder) else str(path)


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    try:
        parsed = read_tree(value.encode(errors="replace"))
    except (TreeError, yaml.YAMLError):
        parsed = None
    if not (key and equals and parsed):
        raise InputError(f"--set {text!r}: write KEY=VALUE, with the value as in models.yaml")
    return key, parsed.value
