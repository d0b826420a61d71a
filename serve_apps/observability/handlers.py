"""The HTTP handlers for the metrics, the trace, the snapshot and the dashboard's data."""

from contextlib import AsyncExitStack

from aiohttp import web

from placement.hardware import snapshot_json
from placement.storage.home import roost_home
from serve_apps.gateway.errors import json_response
from serve_apps.gateway.operations import Operations
from serve_apps.observability.dashboard import plots
from serve_apps.observability.metrics import Metrics
from serve_apps.observability.overview import overview
from serve_apps.observability.recorder import Recorder
from serve_apps.observability.trace import TraceWriter

DASHBOARD_WAIT_S = 4.0
"""Shorter than the page's own time-out, so it can tell a hung controller from a hung gateway."""


class Observability:
    """Counts and traces this gateway's requests. Its methods handle the routes that show them."""

    def __init__(
        self, recorder: Recorder, operations: Operations, node_name: str, undo: AsyncExitStack
    ) -> None:
        """Closing `undo` writes the last of the trace."""
        self._recorder, self._operations = recorder, operations
        self._trace = trace = TraceWriter(roost_home() / "traces", node_name)
        self._metrics = Metrics(lambda: operations.ask("status"), lambda: trace.dropped)
        recorder.sinks += [self._metrics.count, trace.append]
        undo.push_async_callback(trace.save)
        undo.callback(recorder.flush)

    async def metrics(self, request: web.Request) -> web.Response:
        self._recorder.flush()
        return await self._metrics.serve(request)

    async def trace(self, request: web.Request) -> web.StreamResponse:
        self._recorder.flush()
        return await self._trace.serve(request)

    async def overview(self, _: web.Request) -> web.Response:
        view = overview(await self._operations.ask("status", timeout_s=DASHBOARD_WAIT_S))
        specs = self._operations.catalogue().models
        models = [
            {**model, "aliases": spec.aliases if (spec := specs.get(model["name"])) else ()}
            for model in view["models"]
        ]
        return json_response({**view, "models": models})

    async def history(self, _: web.Request) -> web.Response:
        history = await self._operations.ask("history", timeout_s=DASHBOARD_WAIT_S)
        return json_response({"history": history, "plots": list(plots(history))})

    async def snapshot(self, _: web.Request) -> web.Response:
        snapshot, catalogue = await self._operations.ask("snapshot"), self._operations.catalogue()
        return json_response(snapshot_json.encode(snapshot, catalogue, self._trace.now_s()))
