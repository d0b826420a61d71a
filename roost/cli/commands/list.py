"""`roost list`: the models, their state, and what they take on disk."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fit.units import format_size
from placement.config.catalogue import load_catalogue
from placement.errors import InputError
from placement.models.store.usage import files_bytes, folder_bytes, local_files, unused_conversions
from placement.storage.home import roost_home
from roost.cli.catalogue_file import add_file_options, is_served
from roost.cli.options import config_file
from roost.cli.printing import aligned, printable
from roost.client import Client, NotRunning, Refused

Json = dict[str, Any]
add_arguments = add_file_options


def run(args: argparse.Namespace) -> int:
    client = Client(args.url)
    file: Path | None = config_file(args)
    if not args.config and (args.url or not client.local or not config_file(args).exists()):
        file = client.served_file()
    if file and (args.config or file.exists()):
        listed = _from_file(file, client)
    else:
        listed = _from_status(client)
    print(json.dumps(listed) if args.json else _render(listed))
    return 0


def _from_status(client: Client) -> Json:
    """The list from status alone, for a Roost on another machine or one started with no file."""
    try:
        models = client.status()["models"]
    except NotRunning as error:
        raise InputError(f"{error} Or name a models.yaml with --config.") from None
    rows = [{"name": m["name"], "state": m["state"], "problem": m["problem"]} for m in models]
    return {"models": rows}


def _from_file(file: Path, client: Client) -> Json:
    catalogue, live = load_catalogue(file), {}
    with suppress(NotRunning, Refused):
        if is_served(client, file):
            live = {model["name"]: model for model in client.status()["models"]}
    held = {name: local_files(spec) for name, spec in catalogue.listed.items()}
    models = []
    for name, spec in catalogue.listed.items():
        own, now = held[name], live.get(catalogue.resolve(name) or name)
        models.append(
            {
                "name": name,
                "state": now["state"] if now else "not applied" if live else None,
                "problem": (now and now["problem"]) or own.lacking,
                "source": spec.source,
                "bytes": files_bytes(own.own + own.downloaded),
                "converted_bytes": sum(map(folder_bytes, own.conversions)),
            }
        )
    made = {name: folder_bytes(roost_home() / name) for name in ("converted", "builds")}
    disk = {
        "own_bytes": files_bytes(file for each in held.values() for file in each.own),
        "downloaded_bytes": files_bytes(file for each in held.values() for file in each.downloaded),
        "converted_bytes": made["converted"],
        "unused_bytes": sum(map(folder_bytes, unused_conversions(held.values()))),
        "builds_bytes": made["builds"],
        "other_bytes": max(0, folder_bytes(roost_home()) - sum(made.values())),
    }
    return {"file": str(file), "models": models, "home": str(roost_home()), "disk": disk}


def _render(listed: Json) -> str:
    heads = {"name": "NAME", "state": "STATE", "bytes": "SIZE", "converted_bytes": "CONVERTED"}
    heads |= {"source": "SOURCE", "problem": "NOTE"}
    keys = [key for key in heads if any(model.get(key) for model in listed["models"])]
    rows = [[_cell(model[key]) for key in keys] for model in listed["models"]]
    empty = ["There are no models. `roost add` adds one."]
    lines = aligned([heads[key] for key in keys], rows) if keys else empty
    return "\n".join(lines + _disk(listed))


def _cell(value: str | int | None) -> str:
    if isinstance(value, int):
        return format_size(value) if value else ""
    return printable(" ".join((value or "").split("\n")))


def _disk(listed: Json) -> list[str]:
    disk, home = listed.get("disk", {}), listed.get("home")
    labels = {
        "own_bytes": "your own files",
        "downloaded_bytes": "downloads, in the Hugging Face cache",
        "converted_bytes": f"converted models, in {home}",
        "unused_bytes": "of those, unused: `roost rm --unused` frees them",
        "builds_bytes": f"engine builds, in {home}",
        "other_bytes": f"logs, traces and records, in {home}",
    }
    lines = [f"{format_size(disk[k]):>10}  {label}" for k, label in labels.items() if disk.get(k)]
    return ["", "On disk:", *lines] if lines else []
