"""How a request takes its place in an engine's KV pool."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nlargest

import msgspec

from fit.launch import Launch
from serve_apps.apis import APIS, COUNT_TOKENS, TOKENIZE
from serve_apps.calls import Call, choices_asked, inputs_of
from serve_apps.runner.choices import single_requests
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.resuming import Continuation, can_continue
from serve_apps.runner.splicing import Json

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
