"""Works out what a request needs from an engine's KV pool, for the node to admit it.

If its prompts or choices might not fit together, they are sent one at a time and then merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nlargest

import msgspec

from fit.launch import Launch
from serve_apps.apis import APIS, CHAT, COMPLETIONS, COUNT_TOKENS, TOKENIZE, Json
from serve_apps.calls import ApiError, Call, choices_asked, inputs_of, read_head
from serve_apps.runner.continuation import Continuation, can_continue, edit_events, usage
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.engine_request import EngineRequest

TEMPLATE_TOKENS = 256
"""An allowance for what a chat template adds. The prompt itself has no more tokens than bytes."""
_DONE = b"data: [DONE]\n\n"


@dataclass(slots=True)
class PoolNeeds:
    prompt_tokens: int
    """An upper bound."""
    resumable: bool = False
    continuation: Continuation | None = None
    sequences: int = 1
    singles: Iterator[Json] | None = None
    """If set, the requests to send one after another instead of the original."""


def pool_needs(
    call: Call, request: Json, size_bytes: int, handle: EngineHandle, launch: Launch
) -> PoolNeeds:
    """`request` and `size_bytes` describe the request after the engine's adapter changed it."""
    api, engine, output_tokens = APIS[call.path], handle.process, call.output_tokens
    if api is TOKENIZE or api is COUNT_TOKENS:
        return PoolNeeds(0)
    # A few bytes of an image may be many tokens.
    tokens = max(size_bytes + TEMPLATE_TOKENS, launch.context * handle.takes_media)
    if not engine.shared_pool:
        return PoolNeeds(tokens)
    if not api.output_limits:
        # Inputs that are read in several batches stay in the pool together, one in each slot.
        inputs = inputs_of(api, request) if launch.ubatch < launch.context else []
        if len(inputs) > 1 and _longest_tokens(inputs, request, launch.slots) > launch.pool_tokens:
            return PoolNeeds(tokens, singles=(request | {api.many: [each]} for each in inputs))
        return PoolNeeds(tokens)
    sequences = choices_asked(request) * max(1, len(inputs_of(api, request)))
    if sequences > 1:
        most = sequences * launch.context
        if output_tokens is not None:  # The choices of one prompt share its tokens.
            most = min(most, tokens + output_tokens)
        if sequences <= launch.slots and most <= launch.pool_tokens:
            return PoolNeeds(tokens, sequences=sequences)
        return PoolNeeds(tokens, singles=_single_requests(call.path, request))
    if not request.get("stream"):
        return PoolNeeds(tokens, resumable=True)
    if engine.continues_answers and can_continue(call.path, request):
        return PoolNeeds(tokens, resumable=True, continuation=Continuation(call, request))
    return PoolNeeds(tokens)


def _longest_tokens(inputs: list[object], request: Json, count: int) -> int:
    """An upper bound on the total tokens of the `count` longest inputs to embed or rank."""
    sizes = (len(msgspec.json.encode((request.get("query"), each))) for each in inputs)
    return sum(size + TEMPLATE_TOKENS // 2 for size in nlargest(count, sizes))


def _single_requests(path: str, request: Json) -> Iterator[Json]:
    """One request for each choice of each prompt, in the order of the answer's indexes."""
    if path not in (CHAT.path, COMPLETIONS.path):
        message = "These prompts or choices may not fit in the context together. Send them singly."
        raise ApiError("invalid_request", message)
    prompts, seed = inputs_of(APIS[path], request), request.get("seed")
    common = {key: value for key, value in request.items() if key not in ("n", "n_cmpl")}
    for prompt in [{"prompt": prompt} for prompt in prompts] or [{}]:
        for choice in range(choices_asked(request)):
            seeded = {"seed": seed + choice} if isinstance(seed, int) and seed >= 0 else {}
            yield common | prompt | seeded


class SequentialReply:
    """Merges several requests' replies. `current` has sent the first, and then sends `rest`."""

    def __init__(self, current: EngineRequest, rest: Iterator[Json], request: Json) -> None:
        self.streamed = current.streamed
        self.content_type = current.content_type
        self.close = current.close
        self._current = current
        self._rest = rest
        self._next = next(rest, None)
        self._choices = choices_asked(request)
        self._index = self._prompt_tokens = self._completion_tokens = 0
        self._identity: Json = {}

    async def read(self) -> bytes:
        return await (self._read_events() if self.streamed else self._read_whole())

    async def _read_events(self) -> bytes:
        while True:
            if events := await self._current.read():
                events = edit_events(events, self._renumbered)
                if events := events.replace(_DONE, b"") if self._next else events:
                    return events
            elif not await self._advance():
                return b""

    async def _read_whole(self) -> bytes:
        replies = []
        while body := await read_head(self._current):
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
            await self._current.ask_again(msgspec.json.encode(request))
        return request is not None

    def _renumbered(self, reply: Json) -> Json | None:
        """Set the reply's index, and give total usage only in the last. Each prompt counts once."""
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
