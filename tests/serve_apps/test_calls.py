"""How many tokens a request may generate."""

import pytest

from serve_apps.calls import Call


@pytest.mark.parametrize("key", ["n", "n_cmpl"])
def test_room_is_reserved_for_every_choice_under_either_name(key):
    request = {"prompt": ["a", "b"], "max_tokens": 10, key: 3}
    assert Call("/v1/completions", "m", b"", request).output_tokens == 60
