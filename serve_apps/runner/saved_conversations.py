"""Saves an engine's KV slots when it stops, and restores them when it starts again.

Each slot goes to an unnamed file, in RAM or on disk. Only this user can reach it, and only through
this process, so it disappears when the process ends for any reason.
"""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fit.units import MiB
from serve_apps.engines.interface import EngineProcess, Scales

LEAST_TOKENS = 128
"""A shorter conversation is prefilled about as fast as it is saved and restored."""
MOST_FILES = 256
_SLOWEST_BYTES_S = 100 * MiB


@dataclass(slots=True, eq=False)
class _Saved:
    file: IO[bytes]
    size_bytes: int
    in_ram: bool
    scales: Scales


class Conversations:
    """A `key` identifies everything that KV state depends on: weights, KV type and build."""

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        """Files that go to disk are made on the file system of `folder`."""
        self.budget_bytes = budget_bytes
        self._folder = folder
        self._saved: dict[tuple[Hashable, int], _Saved] = {}
        """By key and slot, the least recently saved first."""
        self._spilling = asyncio.Lock()

    @property
    def ram_bytes(self) -> int:
        return sum(saved.size_bytes for saved in self._saved.values() if saved.in_ram)

    @property
    def _total_bytes(self) -> int:
        return sum(saved.size_bytes for saved in self._saved.values())

    async def save_and_stop(self, engine: EngineProcess, key: Hashable, room_bytes: int) -> None:
        """Save the slots, then kill the engine. Half of `room_bytes`, unclaimed RAM, is usable."""
        try:
            for slot, size_bytes in (await engine.used_slots(LEAST_TOKENS)).items():
                self._drop((key, slot))
                in_ram = self.ram_bytes + size_bytes <= room_bytes // 2
                if self._make_room(size_bytes, in_ram):
                    file = self._new_file(in_ram)
                    if await engine.save(slot, file.fileno(), _timeout_s(size_bytes)):
                        self._drop((key, slot))  # A replica may have saved meanwhile.
                        size, scales = file.seek(0, os.SEEK_END), engine.scales_in(slot)
                        self._saved[key, slot] = _Saved(file, size, in_ram, scales)
                    else:
                        file.close()
        except OSError:
            pass  # A conversation that is not saved just costs a prefill.
        finally:
            engine.kill()

    async def restore(self, engine: EngineProcess, key: Hashable) -> None:
        """Restore the newest first, as the pool may have shrunk. Copies stay in case of a crash."""
        for name in reversed([name for name in self._saved if name[0] == key]):
            if (saved := self._saved.get(name)) and name[1] < engine.concurrency:
                with os.fdopen(os.dup(saved.file.fileno()), "rb") as file:
                    if await engine.set_scales(name[1], saved.scales):
                        await engine.restore(name[1], file.fileno(), _timeout_s(saved.size_bytes))

    async def yield_ram(self, room_bytes: int) -> None:
        """Move the oldest to the disk until those in RAM fit in `room_bytes`."""
        async with self._spilling:
            for name, saved in list(self._saved.items()):
                if self.ram_bytes > room_bytes and saved.in_ram and name in self._saved:
                    await self._spill(name, saved)

    def close(self) -> None:
        for name in list(self._saved):
            self._drop(name)

    async def _spill(self, name: tuple[Hashable, int], saved: _Saved) -> None:
        copy = None
        with contextlib.suppress(OSError), os.fdopen(os.dup(saved.file.fileno()), "rb") as source:
            if self._disk_takes(saved.size_bytes):
                copy = await asyncio.to_thread(self._copy_to_disk, source)
        if copy and self._saved.get(name) is saved:
            saved.file.close()
            saved.file, saved.in_ram = copy, False
        elif copy:
            copy.close()
        elif self._saved.get(name) is saved:
            self._drop(name)

    def _copy_to_disk(self, source: IO[bytes]) -> IO[bytes]:
        copy = self._new_file(in_ram=False)
        source.seek(0)
        shutil.copyfileobj(source, copy, 4 * MiB)
        copy.flush()
        return copy

    def _make_room(self, size_bytes: int, in_ram: bool) -> bool:
        """Drop the oldest until it fits in the budget, and on the disk if it goes there."""

        def fits() -> bool:
            within = self._total_bytes + size_bytes <= self.budget_bytes
            return within and (in_ram or self._disk_takes(size_bytes))

        while self._saved and size_bytes <= self.budget_bytes:
            if fits() and len(self._saved) < MOST_FILES:
                break
            self._drop(next(iter(self._saved)))
        return fits()

    def _disk_takes(self, size_bytes: int) -> bool:
        """Whether this fits on disk while leaving half of the available space to others."""
        ours = self._total_bytes - self.ram_bytes
        return ours + 2 * size_bytes <= shutil.disk_usage(self._folder).free

    def _new_file(self, in_ram: bool) -> IO[bytes]:
        if in_ram:
            return os.fdopen(os.memfd_create("roost-conversation"), "r+b")
        return os.fdopen(os.open(self._folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600), "r+b")

    def _drop(self, name: tuple[Hashable, int]) -> None:
        if saved := self._saved.pop(name, None):
            saved.file.close()


def _timeout_s(size_bytes: int) -> float:
    return 5 + size_bytes / _SLOWEST_BYTES_S
