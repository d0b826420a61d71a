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
        for served in batch:
            if served.failed or served.total_s >= slow_s:
                times = ((name, getattr(served, f"{name}_s")) for name in ("total", *PHASES))
                self._write(
                    "failed" if served.failed else "slow",
                    key=served.key,
                    model=served.model,
                    outcome=served.outcome,
                    **{name: None if s is None else f"{s:.2f}s" for name, s in times},
                )

    def refused(self, visit: RequestInfo, route: str, code: str) -> None:
        """For a request that was turned away before it could wait for anything."""
        self._write("refused", key=visit.key, model=visit.model, outcome=code, route=route)

    def _write(self, how: str, **fields: str | None) -> None:
        line = " ".join((f"request {how}:", *(f"{k}={_value(v)}" for k, v in fields.items())))
        self._file.write(line)
        self._show(line)


def _value(text: str | None) -> str:
    """Quoted where it must be, as in logfmt."""
    if not text:
        return "-"
    plain = text.isprintable() and not any(character in text for character in ' "=\\')
    return text if plain else json.dumps(text, ensure_ascii=False)
