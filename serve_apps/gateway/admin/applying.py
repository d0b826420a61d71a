"""The handlers of `roost apply`, which replace the catalogue once the nodes have checked it."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiohttp import web

from placement.config.catalogue import Catalogue
from placement.config.catalogue.loading import changes
from placement.config.yaml_file import file_digest, load_record
from placement.errors import InputError
from placement.protocol.status import ClusterStatus
from placement.scheduler import model_checks
from serve_apps.calls import ApiError
from serve_apps.gateway.admin.operations import Operations
from serve_apps.gateway.errors import json_response
from serve_apps.gateway.requests.bodies import decode_object

ARRIVAL_S = 10.0
"""How long a reply waits for the new catalogue to reach this gateway from the controller."""


class Applying:
    def __init__(self, operations: Operations) -> None:
        self._ask = operations.ask
        self._catalogue = operations.catalogue
        self._started_from = operations.settings.started_from

    async def file(self, _: web.Request) -> web.Response:
        file = self._started_from.file
        return json_response({"file": str(file) if file else None})

    async def apply(self, request: web.Request, dry_run: bool = False) -> web.Response:
        given = decode_object(await request.read())
        folder = await asyncio.to_thread(self._folder, request)
        load = partial(load_record, given, Catalogue, folder=folder, home=self._started_from.home)
        try:
            catalogue = await asyncio.to_thread(load)
        except InputError as error:
            raise ApiError("invalid_request", str(error)) from None
        force = request.query.get("force", "").lower() == "true"
        return await self._replace(catalogue, dry_run, force)

    async def undo(self, _: web.Request, dry_run: bool = False) -> web.Response:
        """The previous catalogue is not checked, since undo must work when things are broken."""
        if (previous := await self._ask("previous")) is None:
            raise ApiError("invalid_request", "No earlier catalogue has been replaced.")
        return await self._replace(previous, dry_run, force=True)

    def _folder(self, request: web.Request) -> Path:
        """The base for relative paths: the folder of the client's file, if this machine has it.

        That is decided by the file's digest, since a tunnel makes any client's address look local.
        """
        file, digest = Path(request.query.get("file", "")), request.query.get("sha256")
        here = digest and file.is_absolute() and file_digest(file) == digest
        return file.parent if here else self._started_from.folder

    async def _replace(self, catalogue: Catalogue, dry_run: bool, force: bool) -> web.Response:
        if objection := await self._ask("objection", catalogue, force):
            raise ApiError("invalid_request", objection.message, {"problems": objection.problems})
        if not dry_run:
            before, changed = self._catalogue(), await self._ask("apply", catalogue)
            # The caller's next request may name a new model, so wait until this gateway knows it.
            with suppress(TimeoutError):
                async with asyncio.timeout(ARRIVAL_S):
                    while self._catalogue() is before:  # noqa: ASYNC110
                        await asyncio.sleep(0.005)
            return json_response(changed)
        changed = changes(self._catalogue(), catalogue)
        ending = {*changed["removed"], *model_checks.restarted(self._catalogue(), catalogue)}
        status: ClusterStatus = await self._ask("status")
        running = {instance["model"] for instance in status["instances"]}
        return json_response(changed | {"stopped": sorted(ending & running)})
