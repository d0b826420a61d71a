"""The trace of this gateway's requests, as CSV files that `roost simulate` reads.

Each file begins with a header that names its columns, which tells its version: the first ended at
`estimated`. Rows are in order of completion.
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
"""Rows kept while the disk is slow."""
WRITE_PERIOD_S = 0.5


class TraceWriter:
    def __init__(self, folder: Path, node: str) -> None:
        self.dropped = 0
        """Rows that the disk did not take."""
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
                f"{served.arrived_at - self._began_at:.3f}",
                served.model,
                served.input_tokens,
                served.output_tokens,
                _seconds(served.first_byte_s),
                _seconds(served.total_s),
                served.outcome,
                int(served.cold),
                int(served.streamed),
                int(served.estimated),
                served.key,
                _seconds(served.queued_s),
                _seconds(served.loading_s),
                _seconds(served.reading_s),
                _seconds(served.writing_s),
            )
            for served in batch
        )
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._keep_writing())

    async def serve(self, request: web.Request) -> web.StreamResponse:
        """This run's files, as one."""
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
        """Whole rows or nothing, even if the disk fills half way."""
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
        """Delete the oldest files, of any run, until a full new one fits. Copies are left alone."""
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
