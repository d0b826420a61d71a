"""The dashboard as one page, so that it is the only thing served without a key."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from aiohttp import web


class Dashboard:
    def __init__(self) -> None:
        static = files("serve_apps.watch") / "static"
        page, style, script = (
            (static / f"dashboard.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
        )
        self._page = Template(page).substitute(style=style, script=script).encode()
        policy = (
            "default-src 'none'",
            f"script-src {_source(script)}",
            f"style-src {_source(style)}",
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


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
