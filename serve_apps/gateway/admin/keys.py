"""The handlers of `roost keys`. The controller keeps the list of named keys."""

from typing import Any

from aiohttp import web

from placement.errors import InputError, RoostError
from placement.storage.named_keys import digest, new_key
from serve_apps.calls import ApiError
from serve_apps.gateway.admin.operations import Operations, small_body
from serve_apps.gateway.errors import invalid, json_response


async def list_keys(operations: Operations, _: web.Request) -> web.Response:
    return json_response(await _manage(operations, "list"))


async def add_key(operations: Operations, request: web.Request) -> web.Response:
    """The key is made here and returned to the caller. The controller gets only its digest."""
    name, key = await _name(request), new_key()
    added = await _manage(operations, "add", name, digest(key).hex())
    return json_response({"name": name, "key": key} | added)


async def revoke_key(operations: Operations, request: web.Request) -> web.Response:
    name = await _name(request)
    return json_response({"name": name} | await _manage(operations, "revoke", name))


async def _manage(operations: Operations, *args: str) -> dict[str, Any]:
    answer: dict[str, Any] | RoostError = await operations.ask("manage_keys", *args)
    if isinstance(answer, RoostError):
        code = "invalid_request" if isinstance(answer, InputError) else "internal_error"
        raise ApiError(code, str(answer))
    return answer


async def _name(request: web.Request) -> str:
    if not isinstance(name := (await small_body(request)).get("name"), str):
        invalid("name", "`name` must be the key's name.")
    return name
