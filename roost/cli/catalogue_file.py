"""Sending models.yaml to a running Roost, and telling the user what that changed.

`roost apply` sends it on request. `add`, `rm` and `import` send it if Roost was started with it.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from placement.config.catalogue import Catalogue
from placement.config.catalogue.profiles import Unbounded, longest_chars
from placement.config.yaml_file import file_digest, load_yaml
from placement.errors import InputError, RoostError
from roost.cli.options import add_config_option, add_json_option
from roost.client import Client, Refused, add_url_argument


def add_file_options(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    add_json_option(parser)
    add_url_argument(parser)


def as_written(file: Path) -> Catalogue:
    """Reads the file without resolving its paths, which may be on another machine than this."""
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
        raise InputError(f"{error}\nFix {file}, or run `roost apply --force {file}`.") from None


def describe_changes(changes: dict[str, Any], dry_run: bool = False) -> str:
    prefix = "would be " if dry_run else ""
    lines = [f"{prefix}{kind}: {', '.join(names)}" for kind, names in changes.items() if names]
    return "\n".join(lines) or (
        "No model would change." if dry_run else "Applied; no model changed."
    )


def is_served(client: Client, file: Path) -> bool:
    served = client.served_file()
    return served is not None and served.resolve() == file.resolve()


def apply_if_served(client: Client, file: Path) -> bool:
    """Applies the file if the local Roost was started with it. Returns whether it was applied."""
    if not is_served(client, file):
        return False
    try:
        send(client, file, as_written(file))
    except RoostError as error:
        raise InputError(f"{file} is saved, but the running Roost refused it. {error}") from None
    return True


def next_step(file: Path, applied: bool) -> str:
    if applied:
        return "The running Roost has taken up the change."
    return f"Run `roost serve {file}`, or `roost apply {file}` if Roost is running."


def profile_notices(catalogue: Catalogue) -> Iterator[str]:
    """Each profile's digest, and a warning if its schema allows more than its max_tokens."""
    for name, profile in catalogue.profiles.items():
        yield f"Profile {name} uses {catalogue.model_of(name)}; digest {catalogue.digests[name]}"
        if profile.json_schema is None:
            continue
        try:
            # At worst, as for digits and rare words, each character takes one token.
            if (chars := longest_chars(profile.json_schema)) <= profile.max_tokens:
                continue
            reason = f"{chars:,} characters, each of which may take a token"
        except Unbounded as place:
            reason = str(place)
        yield (
            f"Profile {name}: its schema allows more output than max_tokens "
            f"({profile.max_tokens}) holds: {reason}. Such output fails with output_truncated."
        )
