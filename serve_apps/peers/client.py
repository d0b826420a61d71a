"""The peer client: sends each request to the runner of its route's node, local or remote."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

import aiohttp

from placement.controller.messages import Address, Peer
from placement.scheduler.commands import Route
from serve_apps.calls import Call, Reply, RetryableError, RouteMissed, Runners, Waits
from serve_apps.peers import wire

CONNECT_S = 3.0
KEEP_ALIVE_S = 60.0
LOAD_FRESH_S = 2.0
"""How long a reported load is trusted. Loads come with replies, so an avoided one goes stale."""


class PeerClient:
    def __init__(
        self,
        node: str,
        local: Runners,
        secret: str,
        addresses: dict[str, Address],
        own_load: Counter[str],
        remote_load: Counter[str],
    ) -> None:
        """By instance, `own_load` counts this gateway's requests, and `remote_load` others'."""
        self._node = node
        self._local = local
        self._own_load = own_load
        self._remote_load = remote_load
        self._addresses = addresses
        self._requests: set[PeerRequest] = set()
        self._reported_load: dict[str, tuple[int, float]] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=KEEP_ALIVE_S, socket_factory=_keep_alive_socket
            ),
            headers={"Authorization": f"Bearer {secret}"},
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        )

    async def close(self) -> None:
        await self._session.close()

    def learn(self, peer: Peer) -> None:
        """Record a node's address. If it has none, the node is lost and its requests fail."""
        if peer.address:
            self._addresses[peer.node] = peer.address
            return
        self._addresses.pop(peer.node, None)
        for request in self._requests:
            if request.node == peer.node:
                request.cut()

    def others_load(self, route: Route) -> int:
        """The requests that other gateways have at an instance, as far as this one knows."""
        if route.node == self._node:
            return self._remote_load[route.instance]
        load, at = self._reported_load.get(route.instance, (0, 0.0))
        return load if time.monotonic() - at < LOAD_FRESH_S else 0

    async def open(self, route: Route, call: Call) -> Reply:
        if route.node == self._node:
            return await self._local.open(route, call)
        if (address := self._addresses.get(route.node)) is None:
            raise RouteMissed
        host, port = address
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}{call.path}"
        headers = {
            wire.INSTANCE: route.instance,
            wire.MODEL: quote(call.model),
            wire.KEY: quote(call.key),
        }
        post = self._session.post(url, data=call.body, headers=headers, allow_redirects=False)
        posting = asyncio.ensure_future(post)
        request = PeerRequest(route.node, call.model, posting, self._requests.discard)
        self._requests.add(request)
        try:
            load = await request.start(call.waits)
        except BaseException:
            request.close()
            raise
        self._record_load(route.instance, load - self._own_load[route.instance])
        return request

    def _record_load(self, instance: str, load: int) -> None:
        now = time.monotonic()
        if instance not in self._reported_load:
            self._reported_load = {
                id: was for id, was in self._reported_load.items() if now - was[1] < LOAD_FRESH_S
            }
        self._reported_load[instance] = (max(load, 0), now)


@dataclass(eq=False)
class PeerRequest:
    """One request at another node's runner."""

    node: str
    model: str
    posting: asyncio.Future[aiohttp.ClientResponse]
    on_close: Callable[["PeerRequest"], None]
    streamed: bool = False
    content_type: str = ""

    async def start(self, waits: Waits) -> int:
        """Returns the instance's load, and adds the time spent in its queue to `waits`."""
        await asyncio.wait([self.posting])
        if self.posting.cancelled():
            raise self._lost()
        try:
            response = self.posting.result()
            # Another status means that the port is no longer that runner's.
            if response.status != 200:
                raise RouteMissed
            waits.queued_s += float(response.headers.get(wire.QUEUED, 0))
            if wire.LOAD not in response.headers:
                fault = await response.read()
                raise wire.decode_fault(fault) if fault.startswith(wire.FAULT) else RouteMissed()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise RouteMissed from error
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost() from error
        self.content_type = response.headers.get("Content-Type", "")
        self.streamed = self.content_type == wire.STREAM
        return int(response.headers[wire.LOAD])

    async def read(self) -> bytes:
        content, message = self.posting.result().content, b""
        try:
            if not self.streamed:
                return await content.read()
            while True:
                piece, whole = await content.readchunk()
                message += piece
                if (whole and message) or not (whole or piece):
                    break
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost() from error
        if message.startswith(wire.FAULT):
            raise wire.decode_fault(message)
        return message

    def cut(self) -> None:
        """Fails the request with `node_lost`. Call it when its node is lost."""
        if not self.posting.cancel() and (response := self._posted()):
            response.close()

    def close(self) -> None:
        self.on_close(self)
        if not self.posting.cancel() and (response := self._posted()):
            response.release()

    def _posted(self) -> aiohttp.ClientResponse | None:
        failed = self.posting.cancelled() or self.posting.exception()
        return None if failed else self.posting.result()

    def _lost(self) -> RetryableError:
        message = f"{self.model}: its node, {self.node}, was lost"
        return RetryableError("node_lost", message, {"node": self.node}, retry_after_s=1.0)


def _keep_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, _ = address
    connection = socket.socket(family, kind, protocol)
    wire.keep_alive(connection)
    # The kernel sends no keep-alives while data is unacknowledged, so that needs its own timeout.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, wire.SILENCE_S * 1000)
    return connection
