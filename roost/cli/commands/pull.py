"""`roost pull`: download, verify and convert models ahead of their first request."""

import argparse
import json
import sys
from functools import cache
from pathlib import Path

from fit.engines import preferred_engines
from fit.launch import Engine
from fit.units import format_size
from placement.config.catalogue import Catalogue, ModelSpec, catalogue_of, load_catalogue
from placement.config.catalogue.source import HubSource, parse_source
from placement.errors import InputError, ModelError
from placement.models.store.fetching import fetch, verified_digest
from placement.models.store.inspection import inspect
from placement.models.store.sources import errors_naming
from roost.cli.options import add_config_option, add_json_option, config_file
from serve_apps.engines.registry import config_reader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a model in the file, or a source; default: all"
    )
    add_config_option(parser)
    parser.add_argument(
        "--update", action="store_true", help="move hf:// sources to their newest commit"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    """One model's failure does not stop the others."""
    catalogue, models = _chosen(args.names, config_file(args))
    installed = cache(lambda engine: _is_installed(engine, catalogue))
    read_config = config_reader(catalogue.engines)
    results: list[dict[str, object]] = []
    for name, spec in models.items():
        try:
            if args.update:
                _update(spec)
            usable = inspect(spec, read_config).shapes
            # Fetch for the best engine that can run the model here, else for the last resort.
            *better, last = preferred_engines(spec.rules.engine, gpu=True)
            better = [] if spec.device == "cpu" else [each for each in better if each in usable]
            engine = next(filter(installed, better), last)
            files = fetch(spec, engine, read_config)
            sha256 = verified_digest(spec)
        except ModelError as error:
            print(f"roost: {name}: {str(error).removeprefix(f'{name}: ')}", file=sys.stderr)
            results.append({"model": name, "error": str(error)})
            continue
        size = sum(path.stat().st_size for path in files.weights)
        path = str(files.path)
        results.append(
            {"model": name, "engine": engine, "path": path, "bytes": size, "sha256": sha256}
        )
        if not args.json:
            print(f"{name}: ready for {engine}, {format_size(size)}")
            print(f"  path: {path}\n  sha256: {sha256}", flush=True)
    if args.json:
        print(json.dumps({"models": results}))
    return ModelError.exit_code if any("error" in result for result in results) else 0


def _chosen(names: list[str], config: Path) -> tuple[Catalogue, dict[str, ModelSpec]]:
    sources = [name for name in names if name.startswith("hf://") or Path(name).exists()]
    needs_file = config.exists() or not names or sources != names
    catalogue = load_catalogue(config) if needs_file else Catalogue(models={})
    models = {}
    for name in names or catalogue.listed:
        if (model := catalogue.resolve_listed(name)) is not None:
            models[model] = catalogue.listed[model]
        elif name in sources:
            (models[name],) = catalogue_of([name]).models.values()
        else:
            raise InputError(f"{config} has no model named {name!r}; {catalogue.advice_on(name)}")
    return catalogue, models


def _is_installed(engine: Engine, catalogue: Catalogue) -> bool:
    from serve_apps.engines.registry import adapters, verify_binary

    if (adapter := adapters(catalogue.engines).get(engine)) is None:
        return False
    verify_binary(adapter.settings)
    return adapter.capabilities() is not None


def _update(spec: ModelSpec) -> None:
    from placement.models.store import hub

    for source in spec.sources:
        if isinstance(parsed := parse_source(source), HubSource):
            with errors_naming(source):
                hub.refresh(parsed)
