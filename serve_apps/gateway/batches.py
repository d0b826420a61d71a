"""Embedding and rerank requests: split into batches, truncated if asked, and merged again.

An engine holds all of a request's tokens and results at once, outside the memory planned for it.
"""

import base64
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from fit.units import KiB
from placement.config.catalogue import ModelSpec
from serve_apps.apis import APIS, EMBEDDINGS, RERANK, TOKENIZE, Json
from serve_apps.calls import ApiError, Call, inputs_of
from serve_apps.gateway.errors import invalid
from serve_apps.gateway.requests.fields import asks_for_truncation
from serve_apps.gateway.requests.lengths import full_context

BATCH_INPUTS = 128
BATCH_BYTES = 256 * KiB
_OWN_FIELDS = ("dimensions", "return_documents", "top_n")
"""Fields that the gateway applies itself, so that they work alike on every engine."""
_TRUNCATION_FIELDS = ("truncate", "truncate_prompt_tokens", "truncation_side")
_LIKELY_BYTES_PER_TOKEN = 4
"""Most prose has more, so a text within this many bytes for each token seldom needs truncation."""
_FRAME_TOKENS = 8
"""More special tokens than any tokenizer puts around a text."""

Ask = Callable[[Call], Awaitable[bytes]]


class _Vector(msgspec.Struct, kw_only=True):
    object: str = "embedding"
    index: int
    embedding: msgspec.Raw


class _BatchReply(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str | None = None
    object: str | None = None
    created: int | None = None
    model: str | None = None
    usage: Json | None = None
    data: list[_Vector] = []
    results: list[Json] = []


def is_batched(call: Call) -> bool:
    """Whether the call needs `answer_in_batches`, instead of being relayed as it is."""
    api, request = APIS[call.path], call.request
    if api is not EMBEDDINGS and api is not RERANK:
        return False
    inputs = len(inputs_of(api, request))
    several = inputs > BATCH_INPUTS or (inputs > 1 and len(call.body) > BATCH_BYTES)
    return several or (inputs > 0 and (_is_cut(call) or any(key in request for key in _OWN_FIELDS)))


def _is_cut(call: Call) -> bool:
    return call.path == EMBEDDINGS.path and asks_for_truncation(call.request)


async def answer_in_batches(call: Call, spec: ModelSpec, ask: Ask) -> bytes:
    api, request = APIS[call.path], call.request
    inputs = inputs_of(api, request)
    truncation = _Truncation(call, await full_context(spec), ask) if _is_cut(call) else None
    ours = _OWN_FIELDS + _TRUNCATION_FIELDS if truncation else _OWN_FIELDS
    common = {key: value for key, value in request.items() if key not in ours}

    async def send(batch: list[Any]) -> bytes:
        return await ask(Call.of(call.path, call.model, common | {api.many: batch}))

    whole, done = _BatchReply(), 0
    for batch in _batches(inputs):
        body = await (truncation.answer(batch, send) if truncation else send(batch))
        reply = msgspec.json.decode(body, type=_BatchReply)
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


def _joined(whole: _BatchReply, reply: _BatchReply) -> _BatchReply:
    whole.data += reply.data
    whole.results += reply.results
    for key, count in (reply.usage or {}).items():
        if whole.usage and isinstance(count, int):
            whole.usage[key] += count
    return whole


def _shortened(embedding: msgspec.Raw, dimensions: int) -> msgspec.Raw:
    """A vector's first `dimensions` values, scaled to length 1, as OpenAI shortens its own."""
    given = msgspec.json.decode(embedding)
    packed = isinstance(given, str)
    vector = np.frombuffer(base64.b64decode(given), "<f4") if packed else np.array(given, "<f4")
    if dimensions > len(vector):
        invalid("dimensions", f"`dimensions` is above this model's {len(vector)}.")
    vector = vector[:dimensions] / (np.linalg.norm(vector[:dimensions]) or np.float32(1))
    return msgspec.Raw(msgspec.json.encode(vector.tobytes() if packed else vector.tolist()))


class _Truncation:
    """Cuts texts to embed down to the context, or to the `truncate_prompt_tokens` asked for."""

    def __init__(self, call: Call, context: int, ask: Ask) -> None:
        asked = call.request.get("truncate_prompt_tokens", -1)
        self._limit = min(asked, context) if asked > 0 else context
        self._optimistic = self._limit == context
        """True if the engine enforces this limit itself, until it first refuses a batch."""
        self._from_left = call.request.get("truncation_side") == "left"
        self._model = call.model
        self._ask = ask
        self._frame: list[int] | None = None

    async def answer(
        self, inputs: list[Any], embed: Callable[[list[Any]], Awaitable[bytes]]
    ) -> bytes:
        """Cutting costs a /tokenize call per text, so texts that likely fit are tried uncut."""
        most_bytes = _LIKELY_BYTES_PER_TOKEN * self._limit
        if self._optimistic and all(
            type(x) is str and len(x.encode()) <= most_bytes for x in inputs
        ):
            try:
                return await embed(inputs)
            except ApiError as error:
                if error.code != "context_length_exceeded":
                    raise
                self._optimistic = False
        try:
            return await embed([await self._cut(each) for each in inputs])
        except ApiError as error:
            if error.code != "context_length_exceeded" or error.details.get("n_ctx") != self._limit:
                raise
        # An embedder with a KV cache takes one token less than its context, as this error shows.
        self._limit -= 1
        return await embed([await self._cut(each) for each in inputs])

    async def _cut(self, given: Any) -> Any:
        """Keep the special tokens at both ends, since the vector may be read from one of them."""
        if type(given) is str and len(given.encode()) + _FRAME_TOKENS > self._limit:
            tokens = await self._tokenize(given)
        else:
            tokens = given if type(given) is list else []
        if (excess := len(tokens) - self._limit) <= 0:
            return given
        if self._frame is None:
            self._frame = await self._tokenize("")
        head = int(tokens[:1] == self._frame[:1])
        tail = int(len(self._frame) > head and tokens[-1] == self._frame[-1])
        start = head if self._from_left else max(0, len(tokens) - tail - excess)
        return tokens[:start] + tokens[start + excess :]

    async def _tokenize(self, text: str) -> list[int]:
        request = {"content": text, "add_special": True}
        reply = await self._ask(Call.of(TOKENIZE.path, self._model, request))
        return list(msgspec.json.decode(reply)["tokens"])
