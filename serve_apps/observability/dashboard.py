"""The dashboard as one page, so that it is the only thing served without a key."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from aiohttp import web

from serve_apps.calls import ApiError


class Dashboard:
    def __init__(self) -> None:
        static = files("serve_apps.observability") / "static"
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


async def lead_to_dashboard(request: web.Request) -> web.Response:
    """For a browser that is given the clients' address. The way is relative, as proxies need."""
    if "text/html" not in request.headers.get("Accept", ""):
        raise ApiError("not_found", "This is the base of the API's routes, such as /v1/models.")
    return web.Response(
        status=302, headers={"Location": "../" if request.path[-1] == "/" else "./"}
    )


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
