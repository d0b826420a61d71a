"""The `roost doctor` check of user-supplied commands. It looks them up, and runs none."""

from collections.abc import Iterator

from fit.launch import Engine
from fit.snapshot import Capabilities
from placement.config.catalogue import Catalogue
from placement.probes import Sample
from serve_apps.engines.checks import Finding
from serve_apps.engines.command.adapter import problem_with

SUBJECT = str(Engine.GENERIC)
INSTALL = ("roost", "doctor")
"""Roost cannot install these servers; the doctor can only say which one is missing."""


def check(sample: Sample, catalogue: Catalogue, found: Capabilities | None) -> Iterator[Finding]:
    for name, settings in catalogue.engines.items():
        if settings.command and (problem := problem_with(name, settings)):
            yield Finding("error", name, problem, ("which", "-a", settings.command[0]))
        elif settings.command:
            yield Finding("ok", name, f"It runs {settings.command[0]}.")
