"""Embeddings and reranks: sent a batch at a time, and put together again as they were asked for.

An engine holds all of a request's tokens and results at once, outside the memory planned for it.
"""

import base64
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from fit.units import KiB
from placement.config.catalogue import ModelSpec
from serve_apps.apis import APIS, EMBEDDINGS, RERANK
from serve_apps.calls import Call, inputs_of
from serve_apps.gateway.requests.fields import invalid
from serve_apps.gateway.requests.lengths import full_context
from serve_apps.gateway.requests.truncation import FIELDS, Ask, Truncation, asks_for_truncation

BATCH_INPUTS = 128
BATCH_BYTES = 256 * KiB
_OURS = ("dimensions", "return_documents", "top_n")
"""Fields that are carried out here, alike for every engine."""


class _Vector(msgspec.Struct, kw_only=True):
    object: str = "embedding"
    index: int
    embedding: msgspec.Raw


class _Reply(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str | None = None
    object: str | None = None
    created: int | None = None
    model: str | None = None
    usage: dict[str, Any] | None = None
    data: list[_Vector] = []
    results: list[dict[str, Any]] = []


def is_batched(call: Call) -> bool:
    """Otherwise the engine's reply will do as it is."""
    api, request = APIS[call.path], call.request
    if api is not EMBEDDINGS and api is not RERANK:
        return False
    inputs = len(inputs_of(api, request))
    several = inputs > BATCH_INPUTS or (inputs > 1 and len(call.body) > BATCH_BYTES)
    return several or (inputs > 0 and (_is_cut(call) or any(key in request for key in _OURS)))


def _is_cut(call: Call) -> bool:
    return call.path == EMBEDDINGS.path and asks_for_truncation(call.request)


async def answer_in_batches(call: Call, spec: ModelSpec, ask: Ask) -> bytes:
    api, request = APIS[call.path], call.request
    inputs = inputs_of(api, request)
    cutting = Truncation(call, await full_context(spec), ask) if _is_cut(call) else None
    ours = _OURS + FIELDS if cutting else _OURS
    common = {key: value for key, value in request.items() if key not in ours}

    async def send(batch: list[Any]) -> bytes:
        part = common | {api.many: batch}
        return await ask(Call(call.path, call.model, msgspec.json.encode(part), part))

    whole, done = _Reply(), 0
    for batch in _batches(inputs):
        body = await (cutting.answer(batch, send) if cutting else send(batch))
        reply = msgspec.json.decode(body, type=_Reply)
        for vector in reply.data:
            vector.index += done
            if "dimensions" in request:
                vector.embedding = _shortened(vector.embedding, request["dimensions"])
        for result in reply.results:
            result["index"] += done
        whole = _joined(whole, reply) if done else reply
        done += len(batch)
    whole.results.sort(key=lambda result: -result["relevance_score"])
    del whole.results[request.get("top_n") or len(inputs) :]
    for result in whole.results:
        if request.get("return_documents"):
            document = inputs[result["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
        elif "return_documents" in request:
            result.pop("document", None)
    return msgspec.json.encode(whole)


def _batches(inputs: list[Any]) -> Iterator[list[Any]]:
    start = size = 0
    for index, each in enumerate(inputs):
        more = len(msgspec.json.encode(each))
        if index > start and (index - start == BATCH_INPUTS or size + more > BATCH_BYTES):
            yield inputs[start:index]
            start, size = index, 0
        size += more
    yield inputs[start:]


def _joined(whole: _Reply, reply: _Reply) -> _Reply:
    whole.data += reply.data
    whole.results += reply.results
    for key, count in (reply.usage or {}).items():
        if whole.usage and isinstance(count, int):
            whole.usage[key] += count
    return whole


def _shortened(embedding: msgspec.Raw, dimensions: int) -> msgspec.Raw:
    """Its first values, scaled to length 1, as OpenAI shortens its own."""
    given = msgspec.json.decode(embedding)
    packed = isinstance(given, str)
    vector = np.frombuffer(base64.b64decode(given), "<f4") if packed else np.array(given, "<f4")
    if dimensions > len(vector):
        invalid("dimensions", f"`dimensions` is above this model's {len(vector)}.")
    vector = vector[:dimensions] / (np.linalg.norm(vector[:dimensions]) or np.float32(1))
    return msgspec.Raw(msgspec.json.encode(vector.tobytes() if packed else vector.tolist()))
