"""Prometheus metrics. Counters are this gateway's own; gauges describe the whole cluster."""

import asyncio
from collections import Counter as Tally
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from placement.protocol.status import ClusterStatus
from serve_apps.calls import ApiError
from serve_apps.observability.recorder import PHASES, RequestRecord

STATUS_TIMEOUT_S = 2.0
BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
POOL_FIGURES: dict[Literal["total", "free", "limit", "claimed", "foreign", "room"], str] = {
    "total": "The size of a GPU's memory, or of host RAM.",
    "free": "What the driver or the kernel reports as free.",
    "limit": "The cap set by --ram.",
    "claimed": "The sum of the instances' claims.",
    "foreign": "Held by other programs.",
    "room": "What a new instance may claim.",
}


class Metrics:
    def __init__(
        self, status: Callable[[], Awaitable[ClusterStatus]], dropped: Callable[[], int]
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._ask_status, self._dropped = status, dropped
        self._status: ClusterStatus | None = None
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        counter = partial(Counter, namespace="roost", registry=registry)
        self._requests = counter(
            "requests", "Finished requests, by `ok` or error code.", ("model", "outcome")
        )
        self._cold = counter(
            "cold_requests",
            "Answered requests that had to ask the controller for an instance.",
            ("model",),
        )
        self._tokens = counter("tokens", "Tokens of successful requests.", ("model", "direction"))
        self._seconds = counter(
            "request_seconds",
            "The time of finished requests: queued, loading, reading or writing.",
            ("model", "phase"),
        )
        self._key_requests = counter(
            "key_requests", "Finished requests, by the name of their key.", ("key", "outcome")
        )
        self._first_byte = Histogram(
            "roost_first_byte_seconds",
            "From arrival to the first byte of a stream, or to the whole of any other reply.",
            ("model", "streamed"),
            buckets=BUCKETS_S,
            registry=registry,
        )

    def count(self, batch: list[RequestRecord]) -> None:
        """Groups the records first, because looking up a metric's labels is the slow part."""
        groups: dict[tuple[str, str, bool], list[RequestRecord]] = {}
        for record in batch:
            groups.setdefault((record.model, record.outcome, record.streamed), []).append(record)
        for (model, outcome, streamed), group in groups.items():
            self._requests.labels(model, outcome).inc(len(group))
            self._cold.labels(model).inc(sum(record.cold for record in group))
            if outcome == "ok":
                self._tokens.labels(model, "input").inc(sum(r.input_tokens for r in group))
                self._tokens.labels(model, "output").inc(sum(r.output_tokens for r in group))
            for phase in PHASES:
                seconds = sum(getattr(record, f"{phase}_s") or 0.0 for record in group)
                self._seconds.labels(model, phase).inc(seconds)
            first_byte = self._first_byte.labels(model, str(streamed).lower())
            for record in group:
                if record.first_byte_s is not None:
                    first_byte.observe(record.first_byte_s)
        for labels, count in Tally((r.key, r.outcome) for r in batch if r.key).items():
            self._key_requests.labels(*labels).inc(count)

    async def serve(self, _: web.Request) -> web.Response:
        try:
            self._status = await asyncio.wait_for(self._ask_status(), STATUS_TIMEOUT_S)
        except (ApiError, TimeoutError):
            self._status = None
        body = await asyncio.to_thread(generate_latest, self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def collect(self) -> Iterator[Metric]:
        """Called by the registry. Without the controller, gauges are omitted, not left stale."""
        status = self._status
        yield CounterMetricFamily(
            "roost_trace_dropped_rows", "Requests that the disk did not take.", self._dropped()
        )
        yield GaugeMetricFamily(
            "roost_controller_up", "Whether the controller answered.", int(status is not None)
        )
        if status is not None:
            yield from _cluster_gauges(status)


def _cluster_gauges(status: ClusterStatus) -> Iterator[Metric]:
    yield _gauge(
        "node_up",
        "1 for a node that reports, and 0 for one that is lost.",
        "node",
        {(node["name"],): 0 for node in status["lost_nodes"]}
        | {(node["name"],): 1 for node in status["nodes"]},
    )
    pools = {
        (node["name"], pool["key"]): pool
        for node in status["nodes"]
        for pool in (node["ram"], *(() if node["unified"] else node["gpus"]))
    }
    for figure, meaning in POOL_FIGURES.items():
        known = {key: size for key, pool in pools.items() if (size := pool[figure]) is not None}
        yield _gauge(f"pool_{figure}_bytes", meaning, "node pool", known)

    states: Tally[tuple[str, ...]] = Tally()
    claims: Tally[tuple[str, ...]] = Tally()
    running: Tally[tuple[str, ...]] = Tally()
    waiting: Tally[tuple[str, ...]] = Tally()
    for instance in status["instances"]:
        place = (instance["model"], instance["node"])
        states[*place, instance["state"]] += 1
        running[place] += instance["running"]
        waiting[place] += instance["waiting"]
        claims.update({(*place, pool): claim for pool, claim in instance["claims"].items()})
    yield _gauge("instances", "Instances by state.", "model node state", states)
    yield _gauge("model_claimed_bytes", "A model's claims on a pool.", "model node pool", claims)
    yield _gauge("running_requests", "Requests inside an engine.", "model node", running)
    yield _gauge("waiting_requests", "Requests waiting for a slot.", "model node", waiting)

    queue, models = status["queue"], status["models"]
    yield _gauge(
        "queued_requests",
        "Requests waiting for their model to be placed.",
        "model",
        {(m["name"],): 0 for m in models} | {(q["model"],): q["requests"] for q in queue},
    )
    yield _gauge(
        "queue_oldest_seconds",
        "The longest wait for a placement.",
        "model",
        {(entry["model"],): entry["waited_s"] for entry in queue},
    )
    yield _gauge(
        "model_problem",
        "Set while a model cannot be served; `roost status` says why.",
        "model",
        {(model["name"],): 1 for model in models if model["problem"]},
    )


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"roost_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge
