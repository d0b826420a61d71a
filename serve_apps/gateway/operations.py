"""The handlers of the health checks, and of commands such as `roost status` and `roost apply`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from ray.exceptions import RayError

from placement.config.catalogue import Catalogue
from placement.config.catalogue.loading import changes
from placement.config.yaml_file import file_digest, load_record
from placement.errors import InputError, ModelError, RoostError
from placement.protocol.questions import ReadLogs
from placement.protocol.status import ClusterStatus
from placement.scheduler import model_checks
from placement.storage.named_keys import digest, new_key
from serve_apps.apis import Json
from serve_apps.calls import ApiError
from serve_apps.gateway.errors import envelope, invalid, json_response
from serve_apps.gateway.inference import placement_header, resolve
from serve_apps.gateway.requests.bodies import decode_object, small_body
from serve_apps.gateway.routing import Router
from serve_apps.settings import NodeSettings

CONTROLLER_TIMEOUT_S = 45.0
UNLOAD_WAIT_S = 30.0
ARRIVAL_S = 10.0
"""How long a reply waits for the new catalogue to reach this gateway from the controller."""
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
        outcome = await self.ask("plan", await self._named_model(request))
        if isinstance(outcome, ModelError):
            raise ApiError("load_failed", str(outcome))
        return json_response(outcome)

    async def load(self, request: web.Request) -> web.Response:
        name = await self._named_model(request)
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

    async def file(self, _: web.Request) -> web.Response:
        file = self.settings.started_from.file
        return json_response({"file": str(file) if file else None})

    async def apply(self, request: web.Request, dry_run: bool = False) -> web.Response:
        given = decode_object(await request.read())
        folder = await asyncio.to_thread(self._folder, request)
        home = self.settings.started_from.home
        load = partial(load_record, given, Catalogue, folder=folder, home=home)
        try:
            catalogue = await asyncio.to_thread(load)
        except InputError as error:
            raise ApiError("invalid_request", str(error)) from None
        force = request.query.get("force", "").lower() == "true"
        return await self._replace(catalogue, dry_run, force)

    async def undo(self, _: web.Request, dry_run: bool = False) -> web.Response:
        """The previous catalogue is not checked, since undo must work when things are broken."""
        if (previous := await self.ask("previous")) is None:
            raise ApiError("invalid_request", "No earlier catalogue has been replaced.")
        return await self._replace(previous, dry_run, force=True)

    async def list_keys(self, _: web.Request) -> web.Response:
        return json_response(await self._manage_keys("list"))

    async def add_key(self, request: web.Request) -> web.Response:
        """The key is made here and returned to the caller. The controller gets only its digest."""
        name, key = await _key_name(request), new_key()
        added = await self._manage_keys("add", name, digest(key).hex())
        return json_response({"name": name, "key": key} | added)

    async def revoke_key(self, request: web.Request) -> web.Response:
        name = await _key_name(request)
        return json_response({"name": name} | await self._manage_keys("revoke", name))

    async def ask(self, method: str, *args: object, timeout_s: float = CONTROLLER_TIMEOUT_S) -> Any:
        """Call a method of the controller actor. Raises `ApiError` if it does not answer."""
        try:
            async with asyncio.timeout(timeout_s):
                await self.send_report()
                return await getattr(self.controller, method).remote(*args)
        except (RayError, TimeoutError) as error:
            message = "The placement controller does not answer. Loaded models are still served."
            raise ApiError("controller_unavailable", message, retry_after_s=1.0) from error

    async def _named_model(self, request: web.Request) -> str:
        body = await small_body(request)
        return resolve(self.catalogue(), body.get("model"))

    def _folder(self, request: web.Request) -> Path:
        """The base for relative paths: the folder of the client's file, if this machine has it.

        That is decided by the file's digest, since a tunnel makes any client's address look local.
        """
        file, sha256 = Path(request.query.get("file", "")), request.query.get("sha256")
        here = sha256 and file.is_absolute() and file_digest(file) == sha256
        return file.parent if here else self.settings.started_from.folder

    async def _replace(self, catalogue: Catalogue, dry_run: bool, force: bool) -> web.Response:
        if objection := await self.ask("objection", catalogue, force):
            raise ApiError("invalid_request", objection.message, {"problems": objection.problems})
        if not dry_run:
            before, changed = self.catalogue(), await self.ask("apply", catalogue)
            # The caller's next request may name a new model, so wait until this gateway knows it.
            with suppress(TimeoutError):
                async with asyncio.timeout(ARRIVAL_S):
                    while self.catalogue() is before:  # noqa: ASYNC110
                        await asyncio.sleep(0.005)
            return json_response(changed)
        changed = changes(self.catalogue(), catalogue)
        ending = {*changed["removed"], *model_checks.restarted(self.catalogue(), catalogue)}
        status: ClusterStatus = await self.ask("status")
        running = {instance["model"] for instance in status["instances"]}
        return json_response(changed | {"stopped": sorted(ending & running)})

    async def _manage_keys(self, *args: str) -> Json:
        answer: Json | RoostError = await self.ask("manage_keys", *args)
        if isinstance(answer, RoostError):
            code = "invalid_request" if isinstance(answer, InputError) else "internal_error"
            raise ApiError(code, str(answer))
        return answer


async def _key_name(request: web.Request) -> str:
    if not isinstance(name := (await small_body(request)).get("name"), str):
        invalid("name", "`name` must be the key's name.")
    return name
