"""What the gateway tells its observers of a request."""

from unittest.mock import AsyncMock, Mock

import pytest

from placement.catalogue import Catalogue
from serve_apps.gateway.inference import Inference


async def test_a_fault_of_roost_is_not_counted_as_a_client_that_left():
    catalogue = Catalogue.model_validate({"models": {"m": {"source": "/m.gguf"}}})
    inference = Inference(lambda: catalogue, Mock(answer=AsyncMock(side_effect=KeyError)))
    outcomes = []
    inference.observers.append(outcomes.append)
    read = AsyncMock(return_value=b'{"model": "m", "prompt": "Hi"}')
    with pytest.raises(KeyError):
        await inference.handle(Mock(path="/v1/completions", headers={}, read=read))
    assert [outcome.code for outcome in outcomes] == ["internal_error"]
