"""What people and Prometheus see of a live Roost: the dashboard, the metrics and the trace."""

from contextlib import AsyncExitStack

from aiohttp import web

from placement.hardware import snapshot_json
from placement.overview import overview
from placement.storage.home import roost_home
from serve_apps.gateway.access import Endpoint, Permission
from serve_apps.gateway.admin.operations import Operations
from serve_apps.gateway.errors import json_response
from serve_apps.observability.dashboard import Dashboard, lead_to_dashboard
from serve_apps.observability.metrics import Metrics
from serve_apps.observability.plots import plots
from serve_apps.observability.recorder import Recorder
from serve_apps.observability.trace import TraceWriter

DASHBOARD_WAIT_S = 4.0
"""Less than the page waits, so that it can tell a silent controller from a silent gateway."""


def watch(
    recorder: Recorder, operations: Operations, node_name: str, undo: AsyncExitStack
) -> list[Endpoint]:
    """Observe this gateway's requests, and return the routes that show them.

    `undo` writes the last of the trace.
    """
    trace = TraceWriter(roost_home() / "traces", node_name)
    metrics = Metrics(lambda: operations.ask("status"), lambda: trace.dropped)
    recorder.sinks += [metrics.count, trace.append]
    undo.push_async_callback(trace.save)
    undo.callback(recorder.flush)

    async def serve_metrics(request: web.Request) -> web.Response:
        recorder.flush()
        return await metrics.serve(request)

    async def serve_trace(request: web.Request) -> web.StreamResponse:
        recorder.flush()
        return await trace.serve(request)

    async def serve_overview(_: web.Request) -> web.Response:
        view = overview(await operations.ask("status", timeout_s=DASHBOARD_WAIT_S))
        specs = operations.catalogue().models
        for model in view["models"]:
            model["aliases"] = spec.aliases if (spec := specs.get(model["name"])) else ()
        return json_response(view)

    async def serve_history(_: web.Request) -> web.Response:
        history = await operations.ask("history", timeout_s=DASHBOARD_WAIT_S)
        return json_response({"history": history, "plots": list(plots(history))})

    async def serve_snapshot(_: web.Request) -> web.Response:
        snapshot = await operations.ask("snapshot")
        return json_response(snapshot_json.encode(snapshot, operations.catalogue(), trace.now_s()))

    return [
        ("GET", "/", Permission.NOTHING, Dashboard().serve),
        *(("GET", path, Permission.NOTHING, lead_to_dashboard) for path in ("/v1", "/v1/")),
        ("GET", "/metrics", Permission.USE, serve_metrics),
        ("GET", "/roost/trace", Permission.USE, serve_trace),
        ("GET", "/roost/overview", Permission.USE, serve_overview),
        ("GET", "/roost/history", Permission.USE, serve_history),
        ("GET", "/roost/snapshot", Permission.OPERATE, serve_snapshot),
    ]
