"""Who may call what, on the gateway's own server."""

from unittest.mock import Mock

import aiohttp
import pytest
from aiohttp import web

from placement.config.catalogue.schema import Policy
from placement.storage.named_keys import digest
from serve_apps.endpoints import endpoints
from serve_apps.gateway.access import Keys, Permission
from serve_apps.gateway.server import listen
from tests.support.running import free_port
from tests.support.traffic import CANARY, CHAT

API, ADMIN = {"Authorization": "bearer  use"}, {"x-api-key": "admin"}


async def ok(_):
    return web.Response()


async def statuses(keys, headers, handler=ok):
    port = free_port()
    routes = [("GET", f"/{need.name}", need, handler) for need in Permission]
    server = await listen(routes, keys, "127.0.0.1", port)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as session:
            return [(await session.get(path)).status for _, path, _, _ in routes]
    finally:
        await server.cleanup()


@pytest.mark.parametrize(
    ("api", "admin_chosen", "headers", "expected"),
    [
        (None, False, {}, [200, 200, 200, 403]),
        (None, True, {}, [200, 200, 403, 403]),
        ("use", False, {}, [200, 401, 401, 401]),
        ("use", False, {"Authorization": "Bearer usé"}, [200, 401, 401, 401]),
        ("use", False, API, [200, 200, 200, 403]),
        ("use", True, {"x-api-key": "use", "Host": "roost.example"}, [200, 200, 403, 403]),
        ("use", True, ADMIN, [200, 200, 200, 200]),
        ("use", True, ADMIN | {"Origin": "http://site.example"}, [200, 403, 403, 403]),
    ],
)
async def test_each_key_opens_its_own_routes(api, admin_chosen, headers, expected):
    keys = Keys(api=api and digest(api), admin=digest("admin"), admin_operates=admin_chosen)
    assert await statuses(keys, headers) == expected


def test_these_are_all_the_routes_that_need_no_key_or_more_than_any_key():
    table = endpoints(Mock(), Mock(), Mock())

    def paths(permission):
        return {path for _, path, need, _ in table if need is permission}

    operating = ("snapshot", "load", "unload", "down", "drain", "logs", "file")
    changing = ("apply", "apply/dry-run", "undo", "undo/dry-run", "keys", "keys/add", "keys/revoke")
    health = ("/health", "/health/live", "/health/ready")
    assert paths(Permission.NOTHING) == {"/", "/v1", "/v1/", *health}
    assert paths(Permission.OPERATE) == {f"/roost/{name}" for name in operating}
    assert paths(Permission.CONFIGURE) == {f"/roost/{name}" for name in changing}


async def test_a_fault_of_roosts_own_logs_its_place_and_not_its_text(caplog):
    async def faulty(_):
        raise KeyError(CANARY)

    keys = Keys(api=None, admin=digest("admin"), admin_operates=False)
    assert await statuses(keys, ADMIN, faulty) == [500] * 4
    assert "in faulty" in caplog.text
    assert CANARY not in caplog.text


async def test_a_monitor_may_ask_for_health_with_head_and_no_key():
    operations = Mock(health=ok)
    keys, port = Keys(api=digest("use"), admin=digest("admin"), admin_operates=True), free_port()
    server = await listen(endpoints(Mock(), operations, Mock()), keys, "127.0.0.1", port)
    try:
        async with aiohttp.request("HEAD", f"http://127.0.0.1:{port}/health") as response:
            assert response.status == 200
    finally:
        await server.cleanup()


@pytest.mark.parametrize(
    ("api", "origin", "welcome"),
    [
        ("use", "https://site.example", True),
        (None, "https://site.example", False),
        (None, "null", False),
        (None, "https://listed.example", True),
        (None, "http://localhost:3000", True),
        (None, "http://[::1]:3000", True),
        (None, "vscode-webview://1a2b", True),
    ],
)
async def test_which_pages_may_call_inference_and_that_none_may_operate(api, origin, welcome):
    keys, port = Keys(api=api and digest(api), admin=b"", admin_operates=False), free_port()
    listed = Policy(allowed_origins="HTTPS://Listed.example:443/").allowed_origins
    routes = [("POST", CHAT, Permission.USE, ok), ("POST", "/roost/down", Permission.OPERATE, ok)]
    server = await listen(routes, keys, "127.0.0.1", port, origins=lambda: listed)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
            for path, allowed in ((CHAT, welcome), ("/roost/down", False)):
                for method, headers in (("OPTIONS", {}), ("POST", API)):
                    reply = await session.request(
                        method, path, headers=headers | {"Origin": origin}
                    )
                    assert reply.ok == allowed
                    assert (reply.headers.get("Access-Control-Allow-Origin") == origin) == allowed
            keyless = await session.post(CHAT, headers={"Origin": origin})
            assert keyless.ok == (welcome and not api)
    finally:
        await server.cleanup()
