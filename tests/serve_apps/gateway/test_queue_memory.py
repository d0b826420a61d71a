"""The memory that requests hold is bounded, at a gateway and at the far end of the hop."""

import asyncio
import json
import socket
from collections import Counter
from unittest.mock import Mock

import aiohttp
import pytest

from fit.units import MiB
from placement.config.catalogue import Catalogue
from serve_apps.calls import ApiError
from serve_apps.gateway.access import Keys, Permission
from serve_apps.gateway.inference import Inference
from serve_apps.gateway.server import listen
from serve_apps.peers import wire
from serve_apps.peers.server import PeerServer
from tests.support.running import free_port
from tests.support.traffic import CHAT, chat_body

POLICY = {"max_queue_memory": "32MiB", "stall_timeout": 1}
CATALOGUE = Catalogue.model_validate({"models": {"m": {"source": "/m.gguf"}}, "policy": POLICY})
HOP = {"Authorization": "Bearer secret", wire.INSTANCE: "i", wire.MODEL: "m"}


def body_of(size):
    return json.dumps(chat_body("m", [{"type": "image_url", "image_url": "A" * size}])).encode()


class Queue:
    """A server whose requests wait until `go` is set."""

    def __init__(self):
        self.go, self.arrived = asyncio.Event(), asyncio.Queue()

    async def wait(self, *_):
        self.arrived.put_nowait(None)
        await self.go.wait()
        raise ApiError("queue_timeout", "")

    async def post(self, body):
        async with self.session.post(CHAT, data=body) as response:
            return await response.read()

    async def is_taken(self, body):
        sent, arrival = (
            asyncio.create_task(self.post(body)),
            asyncio.create_task(self.arrived.get()),
        )
        self.sent.append(sent)
        await asyncio.wait([sent, arrival], return_when=asyncio.FIRST_COMPLETED)
        arrival.cancel()
        assert not sent.done() or b"queue_full" in sent.result()
        return not sent.done()


@pytest.fixture(params=["gateway", "hop"])
async def queue(request):
    queue, port = Queue(), free_port()
    if request.param == "gateway":
        inference = Inference(lambda: CATALOGUE, Mock(answer=queue.wait, context_of=lambda _: 8))
        keys = Keys(api=None, admin=b"", admin_operates=False)
        server = await listen(
            [("POST", CHAT, Permission.USE, inference.handle)], keys, "127.0.0.1", port
        )
        close = server.cleanup
    else:
        route = Mock(**{"placement.launch.context": 8})
        peer_server = PeerServer(
            "secret", Mock(open=queue.wait), lambda _: route, lambda: CATALOGUE, Counter()
        )
        await peer_server.open(socket.create_server(("127.0.0.1", port)))
        close = peer_server.close
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=HOP) as queue.session:
        queue.sent = []
        yield queue
        queue.go.set()
        await asyncio.gather(*queue.sent)
    await close()


async def test_large_requests_are_turned_away_and_small_ones_still_get_in(queue):
    taken = [await queue.is_taken(body_of(MiB)) for _ in range(12)]
    assert taken == [True] * 9 + [False] * 3
    assert await queue.is_taken(body_of(100))
    queue.go.set()
    await asyncio.gather(*queue.sent)
    queue.go.clear()
    assert await queue.is_taken(body_of(20 * MiB))


@pytest.mark.parametrize("queue", ["hop"], indirect=True)
async def test_one_keys_flood_leaves_room_for_another_key(queue):
    queue.session.headers[wire.KEY] = "flood"
    while await queue.is_taken(body_of(MiB // 4)):
        pass
    queue.session.headers[wire.KEY] = "other"
    assert await queue.is_taken(body_of(MiB // 4))


async def test_a_body_counts_while_it_is_read_and_is_let_go_if_it_stalls(queue):
    written = asyncio.Event()

    async def stalling():
        yield body_of(24 * MiB)[:-1]
        written.set()
        await queue.go.wait()

    stalled = asyncio.create_task(queue.post(stalling()))
    await written.wait()
    assert not await queue.is_taken(body_of(MiB))
    assert b"No more of the body" in await stalled
    assert await queue.is_taken(body_of(MiB))
