"""The dashboard: its page, and the figures for its plots.

The style and the script are inlined, so that the page is the only file served without a key.
"""

import base64
import hashlib
from collections.abc import Callable, Iterator
from importlib.resources import files
from string import Template
from typing import Any

from aiohttp import web

from fit.units import format_duration, format_size
from serve_apps.calls import ApiError
from serve_apps.observability.overview import format_age

Json = dict[str, Any]
MIN_SPAN_S = 300.0
MIN_WAIT_AXIS_S = 1.0
"""The wait plot's axis reaches at least this, so that a short wait does not look long."""


class Dashboard:
    def __init__(self) -> None:
        static = files("serve_apps.observability") / "static"
        page, style, script = (
            (static / f"dashboard.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
        )
        self._page = Template(page).substitute(style=style, script=script).encode()
        policy = (
            "default-src 'none'",
            f"script-src {_csp_hash(script)}",
            f"style-src {_csp_hash(style)}",
            "img-src data:",
            "connect-src 'self'",
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            # With no policy allowed, the browser itself refuses to turn any string into markup.
            "require-trusted-types-for 'script'",
            "trusted-types 'none'",
        )
        self._headers = {
            "Content-Type": "text/html; charset=utf-8",
            "Content-Security-Policy": "; ".join(policy),
            "X-Frame-Options": "DENY",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-cache",
        }

    async def serve(self, _: web.Request) -> web.Response:
        return web.Response(body=self._page, headers=self._headers)


async def lead_to_dashboard(request: web.Request) -> web.Response:
    """Redirects a browser that opens /v1. The location is relative, so it works behind a proxy."""
    if "text/html" not in request.headers.get("Accept", ""):
        raise ApiError("not_found", "This is the base of the API's routes, such as /v1/models.")
    return web.Response(
        status=302, headers={"Location": "../" if request.path[-1] == "/" else "./"}
    )


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def plots(history: list[Json]) -> Iterator[Json]:
    """Scales the controller's history, which is oldest first, into plots for the page to draw."""
    if not history:
        return
    span_s = max(MIN_SPAN_S, history[0]["age_s"])

    def plot(title: str, figure: str, top: float, text: Callable[..., str]) -> Json:
        values = [step[figure] for step in history]
        top = max(top, *values)
        return {
            "title": title,
            "summary": f"{text(values[-1])} now, {text(max(values))} at most",
            "top": text(top),
            "since": f"{format_age(span_s)} ago",
            "steps": [
                (round(1 - step["age_s"] / span_s, 4), round(step[figure] / top, 4))
                for step in history
            ],
        }

    for pool, title in (("gpu", "GPU memory held by models"), ("ram", "RAM held by models")):
        if total := max(step[f"{pool}_total"] for step in history):
            yield plot(title, f"{pool}_claimed", total, format_size)
    yield plot("Longest wait", "longest_wait_s", MIN_WAIT_AXIS_S, format_duration)
