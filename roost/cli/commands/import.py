"""`roost import`: add the models of an Ollama store or a llama-swap config to models.yaml."""

import argparse
import json
from pathlib import Path

from placement.config.catalogue.editing import CatalogueEdit, editing
from placement.config.catalogue.names import folded
from placement.errors import InputError
from placement.storage.files import replace_file
from roost.cli.catalogue_file import add_file_options, apply_if_served, next_step
from roost.cli.options import config_file
from roost.cli.printing import printable
from roost.client import Client
from roost.importing import llama_swap, ollama
from roost.importing.imported import Imported

TEMPLATES = "chat-templates"
"""The folder beside models.yaml that holds the templates translated from Ollama's."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "origin",
        nargs="?",
        type=Path,
        metavar="STORE | CONFIG.yaml",
        help="Ollama's folder of models, or llama-swap's config; default: this machine's Ollama",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the file, and write nothing")
    add_file_options(parser)


def run(args: argparse.Namespace) -> int:
    origin = args.origin or ollama.default_store()
    file, client = config_file(args), Client(args.url)
    if origin.is_dir():
        imported = ollama.read_store(origin, file.absolute().parent / TEMPLATES)
    else:
        imported = llama_swap.read_config(origin)
    if not imported.models:
        raise InputError("\n".join([f"{origin} has no model to import.", *_notes(imported)]))
    with editing(file, create=True) as draft:
        _drop_conflicts(draft, imported)
        draft.add("models", imported.models)
        draft.add("engines", imported.engines)
        draft.checked()
        if saves := bool(imported.models) and not args.dry_run:
            for path, text in imported.files.items():
                if path in draft.text and not Path(path).exists():
                    replace_file(Path(path), text.encode())
            draft.save()
    if not args.json:
        count, verb = len(imported.models), "Would add" if args.dry_run else "Added"
        print(draft.text.rstrip() + "\n\n" if args.dry_run else "", end="")
        print(f"{verb} {count} model{'s' * (count != 1)} from {origin} to {file}", end="")
        print(f": {', '.join(imported.models)}" if count else ".", *_notes(imported), sep="\n")
    applied = saves and apply_if_served(client, file)
    if args.json:
        report = {"file": str(file), "models": imported.models, "not_carried": imported.notes}
        print(json.dumps(report | {"applied": applied}))
    elif saves:
        print(next_step(file, applied))
    return 0


def _drop_conflicts(draft: CatalogueEdit, imported: Imported) -> None:
    """Drops whatever would change the file's own entries. Of two equal names, the first wins."""
    before, taken = draft.before, set()

    def take(name: str) -> bool:
        free = not (folded(name) in taken or before.resolve(name) or before.resolve_profile(name))
        taken.add(folded(name))
        return free

    for name in [name for name in imported.models if not take(name)]:
        del imported.models[name]
        imported.notes = [note for note in imported.notes if note["model"] != name]
        imported.note(name, "not imported: another model already has this name")
    for name, entry in imported.models.items():
        for alias in [a for a in entry.get("aliases", ()) if folded(a) != folded(name)]:
            if not take(alias):
                entry["aliases"].remove(alias)
                imported.note(name, f"the alias {alias} is left out: it means another model")
    used = {entry.get("engine") for entry in imported.models.values()}
    for engine, settings in list(imported.engines.items()):
        # Setting an engine's binary would also change how the file's own models run.
        binary = settings.get("binary") if before.models else None
        if binary and engine not in before.engines:
            imported.note(None, f"to go on with {binary}, set `engines.{engine}.binary`")
        if binary or engine in before.engines or ("command" in settings and engine not in used):
            del imported.engines[engine]


def _notes(imported: Imported) -> list[str]:
    lines = [": ".join(filter(None, (note["model"], note["message"]))) for note in imported.notes]
    return ["Not carried over:", *(f"  {printable(line)}" for line in lines)] if lines else []
