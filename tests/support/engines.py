"""Real engines without Ray: orders, a host in a private folder, and requests over its sockets."""

import contextlib
import json
import tempfile
from pathlib import Path

import aiohttp
import psutil

from fit.launch import Launch
from fit.plan import Part, Placement
from placement.config.catalogue import ModelSpec
from placement.models.records import ModelFiles
from serve_apps.engines.host import EngineHost
from serve_apps.engines.interface import EngineOrder
from tests.support.standins import shape_of

CHAT = "/v1/chat/completions"


def order_for(path, *, name="chat", gpus=(), spec=None, files=None, **launch) -> EngineOrder:
    """`spec` and `files` hold fields of `ModelSpec` and `ModelFiles`; the rest go to `Launch`."""
    files = {"path": path, "weights": (path,), **(files or {})}
    return EngineOrder(
        instance=f"{name}-1",
        spec=ModelSpec(source=str(path), **(spec or {})),
        files=ModelFiles(**files if "shape" in files else {**files, "shape": shape_of(path)}),
        placement=Placement(
            model=name,
            launch=Launch(**{"context": 2048, "slots": 2, **launch}),
            parts=(Part(node="here", gpus=tuple(gpus), claims={}),),
        ),
    )


@contextlib.asynccontextmanager
async def running_host(log_dir, settings=None):
    with tempfile.TemporaryDirectory(prefix="roost-") as run_dir:
        host = EngineHost(settings or {}, Path(run_dir), Path(log_dir))
        try:
            yield host
        finally:
            await host.close()


async def load(host, order):
    engine = await host.start(order)
    await engine.loaded()
    return engine


@contextlib.asynccontextmanager
async def request(engine, route, body):
    """The open response. A dict is adapted first, as the runner does; bytes go as they are."""
    if isinstance(body, dict):
        body = json.dumps(engine.adapt(route, body) or body).encode()
    async with (
        aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(engine.socket))) as session,
        session.post(
            f"http://engine{route}", data=body, headers={"content-type": "application/json"}
        ) as response,
    ):
        yield response


async def post(engine, route, body):
    async with request(engine, route, body) as response:
        assert response.status == 200, await response.text()
        return await response.json()


def chat(text, max_tokens=8, **more):
    messages = [{"role": "user", "content": text}]
    return {"model": "any", "messages": messages, "max_tokens": max_tokens, "temperature": 0} | more


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def rss_bytes(pid):
    return psutil.Process(pid).memory_info().rss
