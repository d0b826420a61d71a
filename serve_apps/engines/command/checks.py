"""What `roost doctor` checks of the commands under `engines`. It runs none of them."""

from collections.abc import Iterator

from fit.launch import Engine
from placement.config.catalogue import Catalogue
from serve_apps.engines.checks import Finding
from serve_apps.engines.command.adapter import problem_with

SUBJECT = str(Engine.GENERIC)
INSTALL = ("roost", "doctor")
"""Roost installs no such server, and can only say which is missing."""


def check_catalogue(catalogue: Catalogue) -> Iterator[Finding]:
    for name, settings in catalogue.engines.items():
        if settings.command and (problem := problem_with(name, settings)):
            yield Finding("error", name, problem, ("which", "-a", settings.command[0]))
        elif settings.command:
            yield Finding("ok", name, f"It runs {settings.command[0]}.")
