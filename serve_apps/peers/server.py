"""The peer server: accepts other gateways' requests, and passes them to this node's runner."""

import hmac
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from urllib.parse import unquote

from aiohttp import web

from placement.config.catalogue import Catalogue
from placement.scheduler.commands import Route
from serve_apps.apis import APIS
from serve_apps.calls import ApiError, Call, Reply, RouteMissed, Runners, Waits, read_head
from serve_apps.gateway.errors import internal_error
from serve_apps.gateway.requests.bodies import MAX_BODY_BYTES, Bodies, decode_request
from serve_apps.gateway.requests.lengths import refuse_too_long
from serve_apps.gateway.server import BACKLOG, silent
from serve_apps.gateway.streams import relay
from serve_apps.peers import wire


class PeerServer:
    def __init__(
        self,
        secret: str,
        runner: Runners,
        route_to: Callable[[str], Route | None],
        catalogue: Callable[[], Catalogue],
        own_load: Counter[str],
    ) -> None:
        """`own_load` counts the requests of this node's gateway, which do not pass here."""
        self.remote_load: Counter[str] = Counter()
        """Other gateways' requests, by instance."""
        self._credential = f"Bearer {secret}".encode()
        self._runner = runner
        self._route_to = route_to
        self._catalogue = catalogue
        self._own_load = own_load
        # The limit is doubled because the sending gateway may have added fields to the body.
        self._bodies = Bodies(catalogue, 2 * MAX_BODY_BYTES)

    async def open(self, listener: socket.socket) -> None:
        wire.keep_alive(listener)  # Accepted connections inherit it.
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, logger=silent)
        self._server = web.ServerRunner(server, shutdown_timeout=0.2)
        await self._server.setup()
        await web.SockSite(self._server, listener, backlog=BACKLOG).start()

    async def close(self) -> None:
        await self._server.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if not hmac.compare_digest(offered, self._credential):
            return web.Response(status=401)
        if request.method != "POST" or request.path not in APIS:
            return web.Response(status=404)
        instance = request.headers[wire.INSTANCE]
        key, waits = unquote(request.headers.get(wire.KEY, "")), Waits()
        self.remote_load[instance] += 1
        try:
            async with self._bodies.read(request, key) as body:
                if (route := self._route_to(instance)) is None:
                    raise RouteMissed
                model = unquote(request.headers[wire.MODEL])
                decoded = decode_request(request.path, body)
                call = Call(request.path, model, body, decoded, key, waits)
                if spec := self._catalogue().models.get(model):
                    # Checked again here, as the gateway's node may lack the model's vocabulary.
                    await refuse_too_long(call, spec, route.placement.launch.context)
                with closing(await self._runner.open(route, call)) as reply:
                    return await self._answer(request, instance, reply, waits)
        except (RouteMissed, ApiError) as error:
            return web.Response(body=wire.encode_fault(error), headers=_queued_header(waits))
        except Exception as error:
            return web.Response(body=wire.encode_fault(internal_error(error)))
        finally:
            self.remote_load[instance] -= 1
            if not self.remote_load[instance]:
                del self.remote_load[instance]

    async def _answer(
        self, request: web.BaseRequest, instance: str, reply: Reply, waits: Waits
    ) -> web.StreamResponse:
        head = await read_head(reply)
        load = self.remote_load[instance] + self._own_load[instance]
        headers = {wire.LOAD: str(load), **_queued_header(waits)}
        if not reply.streamed:
            return web.Response(body=head, headers=headers | {"Content-Type": reply.content_type})
        response = web.StreamResponse(headers={**headers, "Content-Type": wire.STREAM})
        # A little longer than the gateway waits for a client that has stopped reading.
        write_timeout_s = self._catalogue().policy.stall_timeout * 0.6
        await relay(request, response, head, reply.read, wire.encode_fault, write_timeout_s)
        return response


def _queued_header(waits: Waits) -> dict[str, str]:
    return {wire.QUEUED: f"{waits.queued_s:.4f}"}
