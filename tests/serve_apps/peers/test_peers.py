"""The peer client against the peer server, over real TCP and without Ray."""

import asyncio
import socket
from collections import Counter

import aiohttp
import pytest

from fit.launch import Launch
from fit.plan import Part, Placement
from placement.config.catalogue import Catalogue
from placement.controller.messages import Peer
from placement.scheduler.commands import Route
from serve_apps.calls import ApiError, Call, RetryableError, RouteMissed
from serve_apps.peers.client import PeerClient
from serve_apps.peers.server import PeerServer
from tests.support.running import free_port

PARTS = (Part(node="far", claims={}),)
ROUTE = Route(instance="i", placement=Placement(model="m", launch=Launch(context=8), parts=PARTS))
CALL = Call("/v1/completions", "modèle 1/2", b'{"prompt": "Hi"}', {"prompt": "Hi"})


class Scripted:
    """A runner and its reply. Each read gives, or raises, what the test has put in `script`."""

    streamed = True
    content_type = "application/json"

    def __init__(self):
        self.script, self.calls = asyncio.Queue(), asyncio.Queue()
        self.closed = asyncio.Event()

    def will(self, *steps):
        for step in steps:
            self.script.put_nowait(step)

    async def open(self, route, call):
        self.calls.put_nowait(call)
        return self

    async def read(self):
        if isinstance(step := await self.script.get(), Exception):
            raise step
        return step

    def close(self):
        self.closed.set()


@pytest.fixture
def runner():
    return Scripted()


@pytest.fixture
async def address(runner):
    routes, catalogue = {"i": ROUTE}, Catalogue(models={})
    server = PeerServer("secret", runner, routes.get, lambda: catalogue, Counter(i=3))
    listener = socket.create_server(("127.0.0.1", 0))
    await server.open(listener)
    yield listener.getsockname()
    await server.close()


@pytest.fixture
async def client(address):
    client = PeerClient("near", None, "secret", {"far": address}, Counter(i=1), Counter())
    yield client
    await client.close()


async def test_a_stream_arrives_in_the_same_whole_events(runner, client):
    events = [b"data: 1\n\n", b"data: " + b"x" * 3_000_000 + b"\n\n", b"data: [DONE]\n\n", b""]
    runner.will(*events)
    reply = await client.open(ROUTE, CALL)
    assert reply.streamed
    assert [await reply.read() for _ in events] == events
    assert await runner.calls.get() == CALL
    assert client.others_load(ROUTE) == 3


async def test_the_keys_name_goes_over_and_the_time_in_the_queue_comes_back(runner, client):
    call = Call(CALL.path, CALL.model, CALL.body, CALL.request, key="zoë")
    opening = asyncio.create_task(client.open(ROUTE, call))
    arrived = await runner.calls.get()
    arrived.waits.queued_s = 2.5
    runner.will(ApiError("queue_timeout", ""))
    with pytest.raises(ApiError):
        await opening
    assert (arrived.key, call.waits.queued_s) == ("zoë", 2.5)


async def test_a_plain_reply_arrives_whole(runner, client):
    runner.streamed = False
    runner.will(b'{"a":', b"1}", b"")
    reply = await client.open(ROUTE, CALL)
    assert (reply.streamed, await reply.read(), await reply.read()) == (False, b'{"a":1}', b"")


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("kind", [ApiError, RetryableError])
async def test_an_error_keeps_its_kind_and_its_figures(runner, client, kind, begun):
    error = kind("engine_stalled", "Too slow — really", {"n": {"tokens": 2**40}}, 1.5)
    runner.will(*[b"data: 1\n\n"] * begun, error)
    with pytest.raises(ApiError) as raised:
        reply = await client.open(ROUTE, CALL)
        assert await reply.read() == b"data: 1\n\n"
        await reply.read()
    assert (type(raised.value), vars(raised.value)) == (kind, vars(error))


async def test_a_fault_of_roost_in_a_stream_is_not_taken_for_a_lost_node(runner, client):
    runner.will(b"data: 1\n\n", KeyError("a fault"))
    reply = await client.open(ROUTE, CALL)
    assert await reply.read() == b"data: 1\n\n"
    with pytest.raises(ApiError) as raised:
        await asyncio.wait_for(reply.read(), 10)
    assert raised.value.code == "internal_error"


async def test_what_cannot_have_begun_is_missed(client):
    with pytest.raises(RouteMissed):
        await client.open(Route(instance="gone", placement=ROUTE.placement), CALL)
    for address in (("127.0.0.1", free_port()), None):
        client.learn(Peer("far", address))
        with pytest.raises(RouteMissed):
            await client.open(ROUTE, CALL)


@pytest.mark.parametrize("begun", [False, True])
async def test_a_lost_node_ends_what_waits_for_it(runner, client, begun):
    runner.will(*[b"data: 1\n\n"] * begun)
    waiting = asyncio.create_task(client.open(ROUTE, CALL))
    await runner.calls.get()
    if begun:
        await (reply := await waiting).read()
        waiting = asyncio.create_task(reply.read())
        await asyncio.sleep(0)
    client.learn(Peer("far", None))
    with pytest.raises(RetryableError, match="far, was lost") as raised:
        await waiting
    assert raised.value.code == "node_lost"


@pytest.mark.parametrize("begun", [False, True])
async def test_leaving_cancels_the_work(runner, client, begun):
    runner.will(*[b"data: 1\n\n"] * begun)
    opening = asyncio.create_task(client.open(ROUTE, CALL))
    await runner.calls.get()
    (await opening).close() if begun else opening.cancel()
    await asyncio.wait_for(runner.closed.wait(), 30)


@pytest.mark.parametrize("credential", ["", "Bearer ", "Bearer secre", "Bearer sécret"])
async def test_the_server_needs_the_secret(runner, address, credential):
    url = f"http://127.0.0.1:{address[1]}/v1/completions"
    headers = {"Authorization": credential, "x-roost-instance": "i", "x-roost-model": "m"}
    async with aiohttp.request("POST", url, data=CALL.body, headers=headers) as response:
        assert response.status == 401
    assert runner.calls.empty()


async def test_an_upload_and_a_binary_reply_cross_unchanged(runner, client):
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n'
    runner.streamed, runner.content_type = False, "audio/wav"
    runner.will(b"\0\xff", b"")
    reply = await client.open(ROUTE, Call("/v1/audio/translations", "m", form, {}))
    assert (reply.content_type, await reply.read()) == ("audio/wav", b"\0\xff")
    call = await runner.calls.get()
    assert (call.body, call.content_type) == (form, 'multipart/form-data; boundary="b"')
