"""A CUDA build of llama-server is recognised with no GPU visible."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_apps.engines.llama_cpp.installed import Program

pytestmark = pytest.mark.slow


def test_a_cuda_build_is_known_as_one_every_time(dry_server, monkeypatch):
    """Its log's line about CUDA is lost at about one exit in a hundred, unless it is flushed."""
    monkeypatch.setenv("ROOST_HOME", "/dev/null")  # So that no answer is remembered.
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: Program(dry_server).has_cuda, range(400)))
