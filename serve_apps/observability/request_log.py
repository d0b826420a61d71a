"""One line for each request that failed or was slow. A line holds names, codes and figures only."""

import json
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from placement.storage.home import roost_home
from placement.storage.log_file import LogFile
from serve_apps.gateway.access import RequestInfo
from serve_apps.observability.recorder import PHASES, RequestRecord


def log_path(node: str) -> Path:
    return roost_home() / "logs" / f"requests-{quote(node, safe='')[:64]}.log"


class RequestLog:
    def __init__(
        self, file: LogFile, show: Callable[[str], None], slow_s: Callable[[], float]
    ) -> None:
        """`show` puts a line on the console of `roost serve`."""
        self._file, self._show, self._slow_s = file, show, slow_s

    def finished(self, batch: list[RequestRecord]) -> None:
        slow_s = self._slow_s()
        for record in batch:
            if record.failed or record.total_s >= slow_s:
                times = ((name, getattr(record, f"{name}_s")) for name in ("total", *PHASES))
                self._write(
                    "failed" if record.failed else "slow",
                    key=record.key,
                    model=record.model,
                    outcome=record.outcome,
                    **{name: None if s is None else f"{s:.2f}s" for name, s in times},
                )

    def refused(self, request: RequestInfo, route: str, code: str) -> None:
        """Logs a request that was refused before routing, which therefore has no times."""
        self._write("refused", key=request.key, model=request.model, outcome=code, route=route)

    def _write(self, kind: str, **fields: str | None) -> None:
        line = " ".join((f"request {kind}:", *(f"{k}={_value(v)}" for k, v in fields.items())))
        self._file.write(line)
        self._show(line)


def _value(text: str | None) -> str:
    """A value as logfmt writes it: quoted only if it has to be."""
    if not text:
        return "-"
    plain = text.isprintable() and not any(character in text for character in ' "=\\')
    return text if plain else json.dumps(text, ensure_ascii=False)
