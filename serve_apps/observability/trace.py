"""The trace of this gateway's requests, as CSV files that `roost simulate` reads.

Each file begins with a header, which also tells the format's version: in version 1 the last column
is `estimated`. Rows are in order of completion.
"""

import asyncio
import contextlib
import csv
import io
import os
import time
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from fit.units import MiB
from serve_apps.observability.recorder import RequestRecord

HEADER = ",".join(("time_s", *RequestRecord._fields[1:])).encode() + b"\n"
FILE_BYTES = 4 * MiB
FOLDER_BYTES = 64 * MiB
BACKLOG_ROWS = 20_000
"""The most rows that wait in memory for a slow disk. Later ones are dropped."""
WRITE_PERIOD_S = 0.5


class TraceWriter:
    def __init__(self, folder: Path, node: str) -> None:
        self.dropped = 0
        """How many rows were lost to a slow or full disk."""
        self._folder = folder
        self._run = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{quote(node, safe='')[:64]}-{os.getpid()}"
        self._began_at = time.monotonic()
        self._part = 0
        self._text = io.StringIO()
        self._csv = csv.writer(self._text, lineterminator="\n")
        self._rows = 0
        self._writer: asyncio.Task[None] | None = None
        self._disk = asyncio.Lock()

    def now_s(self) -> float:
        return time.monotonic() - self._began_at

    def append(self, batch: list[RequestRecord]) -> None:
        if self._rows >= BACKLOG_ROWS:
            self.dropped += len(batch)
            return
        self._rows += len(batch)
        self._csv.writerows(
            (
                f"{record.arrived_at - self._began_at:.3f}",
                record.model,
                record.input_tokens,
                record.output_tokens,
                _seconds(record.first_byte_s),
                _seconds(record.total_s),
                record.outcome,
                int(record.cold),
                int(record.streamed),
                int(record.estimated),
                record.key,
                _seconds(record.queued_s),
                _seconds(record.loading_s),
                _seconds(record.reading_s),
                _seconds(record.writing_s),
            )
            for record in batch
        )
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._keep_writing())

    async def serve(self, request: web.Request) -> web.StreamResponse:
        """Sends all of this run's files as one CSV document."""
        await asyncio.shield(self.save())
        response = web.StreamResponse(headers={"Content-Type": "text/csv; charset=utf-8"})
        await response.prepare(request)
        await response.write(HEADER)
        for part in range(self._part + 1):
            with contextlib.suppress(OSError):
                content = await asyncio.to_thread(self._path(part).read_bytes)
                await response.write(content[len(HEADER) : content.rfind(b"\n") + 1])
        return response

    async def _keep_writing(self) -> None:
        while self._rows:
            await self.save()
            await asyncio.sleep(WRITE_PERIOD_S)

    async def save(self) -> None:
        async with self._disk:
            text, rows, self._rows = self._text.getvalue(), self._rows, 0
            self._text.seek(0)
            self._text.truncate()
            try:
                if rows:
                    await asyncio.to_thread(self._write, text.encode(errors="replace"))
            except OSError:
                self.dropped += rows

    def _write(self, rows: bytes) -> None:
        """Appends all of the rows or none, even if the disk fills during the write."""
        path = self._path(self._part)
        size = path.stat().st_size if path.exists() else 0
        if size and size + len(rows) > FILE_BYTES:
            self._part += 1
            path, size = self._path(self._part), 0
        if not size:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._make_room()
        try:
            with path.open("ab") as file:
                file.write(rows if size else HEADER + rows)
        except OSError:
            os.truncate(path, size)
            raise

    def _make_room(self) -> None:
        """Deletes the oldest traces of any run until a new file fits. Renamed files are kept."""
        ours = self._folder.glob("[0-9]*T[0-9]*Z-*-[0-9][0-9][0-9][0-9][0-9][0-9].csv")
        stats = {path: path.stat() for path in ours}
        kept = FILE_BYTES
        for path in sorted(stats, key=lambda p: (stats[p].st_mtime_ns, p), reverse=True):
            kept += stats[path].st_size
            if kept > FOLDER_BYTES:
                path.unlink(missing_ok=True)

    def _path(self, part: int) -> Path:
        return self._folder / f"{self._run}-{part:06}.csv"


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
