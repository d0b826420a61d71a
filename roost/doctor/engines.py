"""The checks of each engine, which are in the module `checks` beside its adapter."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Protocol, cast

from fit.launch import Engine
from fit.snapshot import Capabilities
from placement.config.catalogue import EngineSettings
from placement.errors import RoostError
from placement.probes import Prober, Sample
from serve_apps.engines.checks import Finding
from serve_apps.engines.registry import ADAPTERS, discover, verify_binary


class Checks(Protocol):
    """It may also have `notice`, which takes what `check` does and gives a line or None, and
    `offer`, which takes the catalogue and the sample and gives the finding that installs it.
    One whose settings are under other names has `check_catalogue` in place of `check`."""

    INSTALL: tuple[str, ...]
    """The command that installs the engine."""

    def check(
        self, sample: Sample, settings: EngineSettings, found: Capabilities | None
    ) -> Iterator[Finding]:
        """`found` is None if it is not installed. A named binary has passed its checksum."""


def checks_of(engine: Engine) -> Checks:
    return cast(Checks, import_module("..checks", ADAPTERS[engine].__module__))


def start_notices(settings: Mapping[str, EngineSettings]) -> Iterator[str]:
    """What `roost serve` says at once, of engines that could serve this machine better."""
    sample = Prober().sample({})
    for engine, found in discover(settings).items():
        notice = getattr(checks_of(engine), "notice", None)
        if notice and (line := notice(sample, settings.get(engine, EngineSettings()), found)):
            yield line


def check_engine(
    engine: Engine, sample: Sample, settings: EngineSettings, found: Capabilities | None
) -> list[Finding]:
    """A named binary is run only if it is there and passes its checksum."""
    binary = settings.binary
    if binary and not binary.is_file():
        message = f"{binary} does not exist. Correct `engines.{engine}.binary`."
        return [Finding("error", engine, message, ("which", "-a", binary.name))]
    try:
        verify_binary(settings)
    except RoostError as error:
        return [Finding("error", engine, str(error), ("sha256sum", str(binary)))]
    return list(checks_of(engine).check(sample, settings, found))
