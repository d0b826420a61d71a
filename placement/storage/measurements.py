"""What launches really took. A cache: losing it costs only accuracy, and every figure lapses."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from math import inf
from pathlib import Path
from typing import NamedTuple

import msgspec

from fit.launch import Launch, Measured
from placement.storage.files import replace_file

FORMAT_VERSION = 2
LIFE_S = 30 * 86400.0
PEAK_LIFE_S = 86400.0
"""Of RAM held beyond the plan. No later reading lowers it, so it has to lapse sooner."""
SPIKE_LIFE_S = 3600.0
"""Of whatever an instance shows once it has grown far past its plan, as one request can make it."""
FIGURES = tuple(field.name for field in fields(Measured))
UNMEASURED = Measured()


class Setup(NamedTuple):
    """All that a figure depends on beside its launch. Version 1 recorded the files alone."""

    files: str
    settings: str = ""
    build: str = ""
    hardware: str = ""


class Measurements:
    """Its times are on the scheduler's clock."""

    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self.by_setup: dict[Setup, dict[Launch, Measured]] = {}
        self.lapses_at: dict[tuple[Setup, Launch], dict[str, float]] = {}
        """For each figure."""
        self.unsaved = False
        self._next_lapse = inf

    def of(self, setup: Setup) -> dict[Launch, Measured]:
        return self.by_setup.get(setup, {})

    def learn(
        self, setup: Setup, launch: Launch, measured: Measured, last: Measured, bloated: bool
    ) -> None:
        """Take the figures of an instance that are new since its `last` ones."""
        for name in FIGURES:
            if getattr(measured, name) not in (None, getattr(last, name)):
                usual_s = PEAK_LIFE_S if name == "host_bytes" else LIFE_S
                self.keep(setup, launch, measured, name, SPIKE_LIFE_S if bloated else usual_s)
                self.unsaved = True

    def keep(
        self, setup: Setup, launch: Launch, measured: Measured, name: str, life_s: float
    ) -> None:
        known = self.by_setup.setdefault(setup, {})
        known[launch] = replace(known.get(launch, UNMEASURED), **{name: getattr(measured, name)})
        self.lapses_at.setdefault((setup, launch), {})[name] = self.now + life_s
        self._next_lapse = min(self._next_lapse, self.now + life_s)

    def advance(self, now: float) -> None:
        """Forget the figures that have lapsed."""
        self.now = now
        if now < self._next_lapse:
            return
        by_setup, lapses_at = self.by_setup, self.lapses_at
        self.by_setup, self.lapses_at, self._next_lapse = {}, {}, inf
        for (setup, launch), times in lapses_at.items():
            for name, at in times.items():
                if at > now:
                    self.keep(setup, launch, by_setup[setup][launch], name, at - now)


@dataclass(frozen=True, slots=True)
class _Versioned:
    version: int


@dataclass(frozen=True, slots=True)
class _Version1(_Versioned):
    launches: list[tuple[str, Launch, Measured]]


@dataclass(frozen=True, slots=True)
class _Stored(_Versioned):
    launches: list[tuple[Setup, Launch, Measured, dict[str, float]]]
    """The last gives the Unix time at which each figure lapses."""


def load_measurements(
    path: Path, warn: Callable[[str], None] = print, now: float = 0.0
) -> Measurements:
    """A file that cannot be understood is set aside, whole, under another name."""
    measurements = Measurements(now)
    try:
        for setup, launch, measured, lapses_at in _read(path, warn):
            for name in lapses_at.keys() & FIGURES:
                if (life_s := min(lapses_at[name] - time.time(), LIFE_S)) > 0:
                    measurements.keep(setup, launch, measured, name, life_s)
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"{path} cannot be read: {error.strerror}")
    return measurements


def _read(
    path: Path, warn: Callable[[str], None]
) -> list[tuple[Setup, Launch, Measured, dict[str, float]]]:
    content, written = path.read_bytes(), path.stat()
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        if version == FORMAT_VERSION:
            return msgspec.json.decode(content, type=_Stored).launches
        if version != 1:
            raise ValueError(f"format {version} is from a later release")
        # Its sizes may be spikes, or come from other settings, builds or hardware, and parking
        # worked otherwise. A wrong start time refuses nothing, so those are carried over.
        return [
            (Setup(files), launch, measured, {"start_s": written.st_mtime + LIFE_S})
            for files, launch, measured in msgspec.json.decode(content, type=_Version1).launches
        ]
    except (ValueError, msgspec.DecodeError) as error:
        aside = path.replace(path.with_suffix(f".unread-{written.st_mtime_ns}"))
        warn(f"{path} cannot be read ({error}); it was kept as {aside.name}")
        return []


async def save_measurements(
    measurements: Measurements, path: Path, warn: Callable[[str], None] = print
) -> None:
    offset_s = time.time() - measurements.now
    launches = [
        (setup, launch, measurements.of(setup)[launch], {n: at + offset_s for n, at in ats.items()})
        for (setup, launch), ats in measurements.lapses_at.items()
    ]
    measurements.unsaved = False
    try:
        content = msgspec.json.encode(_Stored(FORMAT_VERSION, launches))
        # A disk that is busy with a download can take seconds to sync.
        await asyncio.to_thread(replace_file, path, content)
    except OSError as error:
        warn(f"{path} was not updated: {error.strerror}")
