"""The patch that keeps Ray's API server from starting, and its error if Ray has changed."""

import pytest
from ray._private.node import Node

from placement.errors import RoostError
from serve_apps.ray.internals import without_api_server


def test_the_api_server_is_skipped_and_the_method_is_restored():
    original = Node.start_api_server
    with without_api_server():
        Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)
    assert Node.start_api_server is original


def test_a_ray_without_the_patched_name_is_refused_before_it_starts(monkeypatch):
    monkeypatch.delattr(Node, "start_api_server")
    with pytest.raises(RoostError, match="start_api_server"), without_api_server():
        pytest.fail("Ray would have started")


def test_a_ray_that_no_longer_calls_the_patched_name_is_refused():
    with pytest.raises(RoostError, match="calling outside"), without_api_server():
        pass
