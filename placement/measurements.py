"""What launches really took, by model fingerprint. A cache: losing it costs only accuracy."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import msgspec

from fit.launch import Launch, Measured

FORMAT_VERSION = 1


class Measurements:
    def __init__(self) -> None:
        self.by_fingerprint: dict[str, dict[Launch, Measured]] = {}
        self.unsaved = False

    def of(self, fingerprint: str) -> dict[Launch, Measured]:
        return self.by_fingerprint.get(fingerprint, {})

    def learn(self, fingerprint: str, launch: Launch, measured: Measured) -> None:
        """Take the figures that `measured` has, and keep the earlier ones for the rest."""
        known = self.by_fingerprint.setdefault(fingerprint, {})
        figures = {field.name: getattr(measured, field.name) for field in fields(measured)}
        fresh = {name: figure for name, figure in figures.items() if figure is not None}
        known[launch] = replace(known.get(launch, measured), **fresh)
        self.unsaved = True


@dataclass(frozen=True, slots=True)
class _Versioned:
    version: int


@dataclass(frozen=True, slots=True)
class _Stored(_Versioned):
    launches: list[tuple[str, Launch, Measured]]


def load_measurements(path: Path, warn: Callable[[str], None] = print) -> Measurements:
    """A file that cannot be understood is set aside, whole, under another name."""
    measurements = Measurements()
    if not path.exists():
        return measurements
    try:
        content = path.read_bytes()
        if (version := msgspec.json.decode(content, type=_Versioned).version) != FORMAT_VERSION:
            raise ValueError(f"format {version} is from a later release")
        for fingerprint, launch, measured in msgspec.json.decode(content, type=_Stored).launches:
            measurements.by_fingerprint.setdefault(fingerprint, {})[launch] = measured
    except (ValueError, msgspec.DecodeError) as error:
        aside = path.replace(path.with_suffix(f".unread-{path.stat().st_mtime_ns}"))
        warn(f"{path} cannot be read ({error}); it was kept as {aside.name}")
    return measurements


def save_measurements(
    measurements: Measurements, path: Path, warn: Callable[[str], None] = print
) -> None:
    """Replace the file in one step, so that a full disk or a crash leaves the old one."""
    launches = [
        (fingerprint, launch, measured)
        for fingerprint, known in measurements.by_fingerprint.items()
        for launch, measured in known.items()
    ]
    measurements.unsaved = False
    draft = path.with_suffix(".draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(_Stored(FORMAT_VERSION, launches)))
        draft.replace(path)
    except OSError as error:
        warn(f"{path} was not updated: {error.strerror}")
