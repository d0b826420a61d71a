"""How a request takes its place in an engine's KV pool."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nlargest

import msgspec

from fit.launch import Launch
from serve_apps.apis import APIS, CHAT, COMPLETIONS, COUNT_TOKENS, TOKENIZE
from serve_apps.calls import ApiError, Call, choices_asked, inputs_of, read_head
from serve_apps.runner.continuation import Continuation, Json, can_continue, edit_events, usage
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.engine_request import EngineRequest

TEMPLATE_TOKENS = 256
"""Allowed for what a chat template adds. A prompt has no more tokens than bytes."""


@dataclass(slots=True)
class Terms:
    prompt_tokens: int
    """An upper bound."""
    resumable: bool = False
    continuation: Continuation | None = None
    sequences: int = 1
    singles: Iterator[Json] | None = None
    """Requests to make one by one in its place."""


def terms_for(
    call: Call, request: Json, size_bytes: int, served: EngineHandle, launch: Launch
) -> Terms:
    """`request` and its size are as the engine gets it."""
    api, engine, output_tokens = APIS[call.path], served.process, call.output_tokens
    if api is TOKENIZE or api is COUNT_TOKENS:
        return Terms(0)
    # A few bytes of an image may be many tokens.
    tokens = max(size_bytes + TEMPLATE_TOKENS, launch.context * served.takes_media)
    if not engine.shared_pool:
        return Terms(tokens)
    if not api.output_limits:
        # Inputs that are read in several batches stay in the pool together, one in each slot.
        inputs = inputs_of(api, request) if launch.ubatch < launch.context else []
        if len(inputs) > 1 and _longest_tokens(inputs, request, launch.slots) > launch.pool_tokens:
            return Terms(tokens, singles=(request | {api.many: [each]} for each in inputs))
        return Terms(tokens)
    sequences = choices_asked(request) * max(1, len(inputs_of(api, request)))
    if sequences > 1:
        most = sequences * launch.context
        if output_tokens is not None:  # The choices of one prompt share its tokens.
            most = min(most, tokens + output_tokens)
        if sequences <= launch.slots and most <= launch.pool_tokens:
            return Terms(tokens, sequences=sequences)
        return Terms(tokens, singles=single_requests(call.path, request))
    if not request.get("stream"):
        return Terms(tokens, resumable=True)
    if engine.continues_answers and can_continue(call.path, request):
        return Terms(tokens, resumable=True, continuation=Continuation(call, request))
    return Terms(tokens)


def _longest_tokens(inputs: list[object], request: Json, count: int) -> int:
    """An upper bound on the `count` longest to embed or rank, together."""
    sizes = (len(msgspec.json.encode((request.get("query"), each))) for each in inputs)
    return sum(size + TEMPLATE_TOKENS // 2 for size in nlargest(count, sizes))


# JOINED from choices.py:
# A request for several inputs or choices that might not fit the KV pool together.
#
# They are sent to the engine one after another, in the request's one place, and joined again.

_DONE = b"data: [DONE]\n\n"


def single_requests(path: str, request: Json) -> Iterator[Json]:
    """One for each choice of each prompt, in the order of the answer's indexes."""
    if path not in (CHAT.path, COMPLETIONS.path):
        message = "These prompts or choices may not fit in the context together. Send them singly."
        raise ApiError("invalid_request", message)
    prompts, seed = inputs_of(APIS[path], request), request.get("seed")
    common = {key: value for key, value in request.items() if key not in ("n", "n_cmpl")}
    for prompt in [{"prompt": prompt} for prompt in prompts] or [{}]:
        for choice in range(choices_asked(request)):
            seeded = {"seed": seed + choice} if isinstance(seed, int) and seed >= 0 else {}
            yield common | prompt | seeded


class OneByOne:
    """`exchange` has been started with the first of `request`'s, and `rest` come after it."""

    def __init__(self, exchange: EngineRequest, rest: Iterator[Json], request: Json) -> None:
        self.streamed = exchange.streamed
        self.content_type = exchange.content_type
        self.close = exchange.close
        self._exchange = exchange
        self._rest = rest
        self._next = next(rest, None)
        self._choices = choices_asked(request)
        self._index = self._prompt_tokens = self._completion_tokens = 0
        self._identity: Json = {}

    async def read(self) -> bytes:
        return await (self._read_events() if self.streamed else self._read_whole())

    async def _read_events(self) -> bytes:
        while True:
            if events := await self._exchange.read():
                events = edit_events(events, self._renumbered)
                if events := events.replace(_DONE, b"") if self._next else events:
                    return events
            elif not await self._advance():
                return b""

    async def _read_whole(self) -> bytes:
        replies = []
        while body := await read_head(self._exchange):
            replies.append(self._renumbered(msgspec.json.decode(body)) or {})
            await self._advance()
        if not replies:
            return b""
        key = _list_key(replies[0])
        items = [item for reply in replies for item in reply[key]]
        items.sort(key=lambda item: -item.get("relevance_score", 0))
        return msgspec.json.encode(replies[-1] | {key: items})

    async def _advance(self) -> bool:
        request, self._next = self._next, next(self._rest, None)
        if request is not None:
            self._index += 1
            await self._exchange.ask_again(msgspec.json.encode(request))
        return request is not None

    def _renumbered(self, reply: Json) -> Json | None:
        """The usage of all is given once, at the end. A prompt counts once for all its choices."""
        self._identity = self._identity or {k: reply[k] for k in ("id", "created") if k in reply}
        reply.pop("timings", None)
        for item in (items := reply[_list_key(reply)]):
            item["index"] = self._index
        if used := reply.pop("usage", None):
            self._prompt_tokens += 0 if self._index % self._choices else used["prompt_tokens"]
            self._completion_tokens += used.get("completion_tokens", 0)
            if self._next is None:
                total = usage(self._prompt_tokens, self._completion_tokens)
                reply["usage"] = {key: count for key, count in total.items() if key in used}
        return reply | self._identity if items or "usage" in reply else None


def _list_key(reply: Json) -> str:
    return next(key for key in ("choices", "data", "results") if key in reply)
