"""Runs each engine's checks, which are in the `checks` module next to its adapter."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Protocol, cast

from fit.launch import Engine
from fit.snapshot import Capabilities
from placement.config.catalogue import Catalogue, EngineSettings
from placement.errors import RoostError
from placement.probes import Prober, Sample
from serve_apps.engines.checks import Finding
from serve_apps.engines.registry import ADAPTERS, adapters, discover, verify_binary


class Checks(Protocol):
    """What an engine's `checks` module provides.

    It may also define `notice(sample, settings, found)`, which returns a line for `roost serve` to
    print at start, or None.
    """

    INSTALL: tuple[str, ...]
    """The command that installs the engine."""

    def check(
        self, sample: Sample, catalogue: Catalogue, found: Capabilities | None
    ) -> Iterator[Finding]:
        """`found` is None if the engine is not installed. A `binary` has passed its checksum."""


def checks_of(engine: Engine) -> Checks:
    return cast(Checks, import_module("..checks", ADAPTERS[engine].__module__))


def start_notices(settings: Mapping[str, EngineSettings]) -> Iterator[str]:
    """The lines that `roost serve` prints at start when a better engine build is available."""
    sample = Prober().sample({})
    for engine, found in discover(settings).items():
        notice = getattr(checks_of(engine), "notice", None)
        if notice and (line := notice(sample, settings.get(engine, EngineSettings()), found)):
            yield line


def check_engine(
    engine: Engine, sample: Sample, catalogue: Catalogue, found: Capabilities | None
) -> list[Finding]:
    """Check one engine. A configured `binary` is run only if it exists and passes its checksum."""
    settings = adapters(catalogue.engines)[engine].settings
    binary = settings.binary
    if binary and not binary.is_file():
        message = f"{binary} does not exist. Correct `engines.{engine}.binary`."
        return [Finding("error", engine, message, ("which", "-a", binary.name))]
    try:
        verify_binary(settings)
    except RoostError as error:
        return [Finding("error", engine, str(error), ("sha256sum", str(binary)))]
    return list(checks_of(engine).check(sample, catalogue, found))
