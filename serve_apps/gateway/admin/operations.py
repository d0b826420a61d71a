"""The handlers of the health checks, and of commands such as `roost status` and `roost load`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from ray.exceptions import RayError

from fit.units import KiB, format_size
from placement.config.catalogue import Catalogue
from placement.errors import InputError, ModelError
from placement.protocol.questions import ReadLogs
from serve_apps.calls import ApiError
from serve_apps.gateway.errors import envelope, invalid, json_response
from serve_apps.gateway.inference import placement_header, resolve
from serve_apps.gateway.requests.bodies import decode_object
from serve_apps.gateway.routing import Router
from serve_apps.settings import NodeSettings

CONTROLLER_TIMEOUT_S = 45.0
UNLOAD_WAIT_S = 30.0
SMALL_BODY_BYTES = 64 * KiB
LOGS_WAIT_S = 10.0
DEFAULT_LINES, MAX_LINES = 200, 10_000
DRAIN_ACTIONS = ("drain", "force", "undo", "restart")


@dataclass
class Operations:
    catalogue: Callable[[], Catalogue]
    router: Router
    controller: Any
    send_report: Callable[[], Awaitable[None]]
    """Updates the controller on this node, which may have stopped instances by itself."""
    health_error: Callable[[], ApiError | None]
    stop: Callable[[], Awaitable[None]]
    settings: NodeSettings
    drained: bool = False
    """Whether this node is drained. The deployment sets it."""

    async def health(self, request: web.Request) -> web.Response:
        if error := self.health_error():
            return json_response({"status": "unavailable", **envelope(error, request.path)}, 503)
        return await self.live(request)

    async def live(self, _: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def ready(self, request: web.Request) -> web.Response:
        """For load balancers. Unlike /health it passes without the head, as warm requests do."""
        if self.drained:
            return json_response({"status": "drained"}, 503)
        return await self.live(request)

    async def status(self, _: web.Request) -> web.Response:
        return json_response(await self.ask("status"))

    async def plan(self, request: web.Request) -> web.Response:
        outcome = await self.ask("plan", await self._named(request))
        if isinstance(outcome, ModelError):
            raise ApiError("load_failed", str(outcome))
        return json_response(outcome)

    async def load(self, request: web.Request) -> web.Response:
        name = await self._named(request)
        route, *_ = await self.router.ask(name, will_call=False)
        placement = placement_header(route)
        return json_response({"model": name, "state": "ready", "placement": placement})

    async def unload(self, request: web.Request) -> web.Response:
        body = await small_body(request)
        name, instance = resolve(self.catalogue(), body.get("model")), body.get("instance")
        if not isinstance(instance, str | None):
            invalid("instance", "`instance` must be an id.")
        spec = self.catalogue().models[name]
        if spec.floor:
            key = "pinned" if spec.pinned else "replicas.min"
            raise ApiError("pinned", f"{name} is kept loaded by `{key}`. Remove that, and apply.")
        gone = await self.ask("unload", name, UNLOAD_WAIT_S, instance)
        return json_response({"model": name, "state": "unloaded" if gone else "draining"})

    async def down(self, _: web.Request) -> web.Response:
        await self.stop()
        return json_response({"state": "stopping"})

    async def drain(self, request: web.Request) -> web.Response:
        body = decode_object(await request.read())
        node, action = body.get("node"), body.get("action", "drain")
        if not isinstance(node, str) or action not in DRAIN_ACTIONS:
            message = f"`node` must name a node, and `action` be one of {', '.join(DRAIN_ACTIONS)}."
            raise ApiError("invalid_request", message)
        if action == "restart" and self.settings.embedded:
            message = "On one machine, stop `roost serve` and start it again."
            raise ApiError("invalid_request", message)
        answer = await self.ask("drain", node[:200], action)
        if isinstance(answer, InputError):
            raise ApiError("invalid_request", str(answer))
        return json_response({"node": answer})

    async def logs(self, request: web.Request) -> web.Response:
        model = resolve(self.catalogue(), request.query.get("model"))
        asked = request.query.get("lines", str(DEFAULT_LINES))
        if not (asked.isdecimal() and len(asked) < 10 and 1 <= int(asked) <= MAX_LINES):
            invalid("lines", f"`lines` must be a whole number from 1 to {MAX_LINES:,}.")
        answers = await self.ask("ask_nodes", ReadLogs(model, int(asked)), LOGS_WAIT_S)
        found = [{"node": node, **log} for node, logs in answers.items() for log in logs or ()]
        found.sort(key=lambda log: log["modified"])
        unanswered = sorted(node for node, logs in answers.items() if logs is None)
        return json_response({"model": model, "logs": found, "unanswered": unanswered})

    async def ask(self, method: str, *args: object, timeout_s: float = CONTROLLER_TIMEOUT_S) -> Any:
        """Call a method of the controller actor. Raises `ApiError` if it does not answer."""
        try:
            async with asyncio.timeout(timeout_s):
                await self.send_report()
                return await getattr(self.controller, method).remote(*args)
        except (RayError, TimeoutError) as error:
            message = "The placement controller does not answer. Loaded models are still served."
            raise ApiError("controller_unavailable", message, retry_after_s=1.0) from error

    async def _named(self, request: web.Request) -> str:
        body = await small_body(request)
        return resolve(self.catalogue(), body.get("model"))


async def small_body(request: web.Request) -> dict[str, Any]:
    """Decode a body of at most 64 KiB. These requests may wait long, outside `max_queue_memory`."""
    try:
        return decode_object(await request.clone(client_max_size=SMALL_BODY_BYTES).read())
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is over this route's limit of {format_size(SMALL_BODY_BYTES)}."
        raise ApiError("request_too_large", message) from None
