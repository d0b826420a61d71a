"""What the gateway makes of a request, with no engine behind it."""

import asyncio
import json
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest
from aiohttp import StreamReader

from placement.config.catalogue import Catalogue
from serve_apps.gateway.inference import Inference


async def outcome_of(**request):
    """Of a request that meets a fault in Roost itself."""
    catalogue = Catalogue.model_validate({"models": {"m": {"source": "/m.gguf", "max_tokens": 99}}})
    dispatcher = Mock(answer=AsyncMock(side_effect=KeyError), context_of=lambda _: 0)
    inference = Inference(lambda: catalogue, dispatcher)
    outcomes = []
    inference.observers.append(outcomes.append)
    content = StreamReader(Mock(), 2**16, loop=asyncio.get_running_loop())
    content.feed_data(json.dumps({"model": "m", "prompt": "Hi", **request}).encode())
    content.feed_eof()
    with pytest.raises(KeyError):
        await inference.handle(
            MagicMock(path="/v1/completions", headers={}, content=content, content_length=None)
        )
    return outcomes[0]


async def test_a_fault_of_roost_is_not_counted_as_a_client_that_left():
    assert (await outcome_of()).code == "internal_error"


@pytest.mark.parametrize(("asked", "sent"), [(None, 99), (-1, 99), (3, 3), (3.0, 3)])
async def test_the_models_limit_is_only_for_a_request_that_has_none(asked, sent):
    assert (await outcome_of(max_tokens=asked)).request["max_tokens"] == sent
