"""The measured memory and times of launches. A cache: figures expire, and are safe to lose."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from math import inf
from pathlib import Path
from typing import NamedTuple

import msgspec

from fit.launch import Launch, Measured
from placement.storage.files import format_version, replace_file

FORMAT_VERSION = 2
LIFE_S = 30 * 86400.0
PEAK_LIFE_S = 86400.0
"""For RAM held beyond the plan. No later reading lowers it, so it has to expire sooner."""
SPIKE_LIFE_S = 3600.0
"""For any figure of an instance far past its plan, which a single request can cause."""
FIGURES = tuple(field.name for field in fields(Measured))
UNMEASURED = Measured()


class Setup(NamedTuple):
    """Everything besides the launch that a figure depends on. Version 1 recorded only `files`."""

    files: str
    settings: str = ""
    build: str = ""
    hardware: str = ""


class Measurements:
    """The figures by setup and launch. Times are on the scheduler's clock."""

    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self.by_setup: dict[Setup, dict[Launch, Measured]] = {}
        self.expires_at: dict[tuple[Setup, Launch], dict[str, float]] = {}
        """When each figure expires, by its field name in `Measured`."""
        self.unsaved = False
        self._next_expiry = inf

    def of(self, setup: Setup) -> dict[Launch, Measured]:
        return self.by_setup.get(setup, {})

    def learn(
        self, setup: Setup, launch: Launch, measured: Measured, last: Measured, bloated: bool
    ) -> None:
        """Store the figures of `measured` that differ from the instance's `last` ones."""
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
        self.expires_at.setdefault((setup, launch), {})[name] = self.now + life_s
        self._next_expiry = min(self._next_expiry, self.now + life_s)

    def advance(self, now: float) -> None:
        """Set the clock, and forget the figures that have expired."""
        self.now = now
        if now < self._next_expiry:
            return
        by_setup, expires_at = self.by_setup, self.expires_at
        self.by_setup, self.expires_at, self._next_expiry = {}, {}, inf
        for (setup, launch), times in expires_at.items():
            for name, at in times.items():
                if at > now:
                    self.keep(setup, launch, by_setup[setup][launch], name, at - now)


_StoredLaunch = tuple[Setup, Launch, Measured, dict[str, float]]
"""The last item gives the Unix time at which each figure expires."""


@dataclass(frozen=True, slots=True)
class _Version1:
    launches: list[tuple[str, Launch, Measured]]


@dataclass(frozen=True, slots=True)
class _Version2:
    launches: list[_StoredLaunch]


def load_measurements(
    path: Path, warn: Callable[[str], None] = print, now: float = 0.0
) -> Measurements:
    """Read the file. One that cannot be understood is renamed, not overwritten."""
    measurements = Measurements(now)
    try:
        for setup, launch, measured, expires_at in _read(path, warn):
            for name in expires_at.keys() & FIGURES:
                if (life_s := min(expires_at[name] - time.time(), LIFE_S)) > 0:
                    measurements.keep(setup, launch, measured, name, life_s)
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"{path} cannot be read: {error.strerror}")
    return measurements


def _read(path: Path, warn: Callable[[str], None]) -> list[_StoredLaunch]:
    content, written = path.read_bytes(), path.stat()
    try:
        version = format_version(content)
        if version == FORMAT_VERSION:
            return msgspec.json.decode(content, type=_Version2).launches
        if version != 1:
            raise ValueError(f"format {version} is from a later release")
        # Keep only start times, which cannot cause a refusal. Version 1's sizes may be spikes or
        # come from other settings, builds or hardware, and it parked engines differently.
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
        for (setup, launch), ats in measurements.expires_at.items()
    ]
    measurements.unsaved = False
    try:
        content = msgspec.json.encode({"version": FORMAT_VERSION, "launches": launches})
        # A disk that is busy with a download can take seconds to sync.
        await asyncio.to_thread(replace_file, path, content)
    except OSError as error:
        warn(f"{path} was not updated: {error.strerror}")
