"""Requests that are malformed, past a limit or from a web page. None of them loads a model."""

import gzip
import json

import pytest

from fit.units import MiB
from serve_apps.gateway.errors import STATUSES
from serve_apps.gateway.requests.bodies import MAX_BODY_BYTES, MAX_CONTAINERS, MAX_DEPTH
from serve_apps.gateway.server import MAX_HEADER_BYTES, MAX_HEADERS
from tests import ROOT
from tests.support.running import eventually
from tests.support.traffic import CANARY, PROMPT, chat_body, post

GOOD = json.dumps(chat_body("never", max_tokens=1))


@pytest.fixture(autouse=True)
def nothing_loads(roost):
    yield
    assert not roost.instances("never")


def nested(model, depth):
    body = json.dumps(chat_body(model, max_tokens=1))
    return f'{body[:-1]}, "extra": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'


BODIES = {
    "empty": ("", 400, "not JSON"),
    "cut short": (GOOD[:-3], 400, "not JSON"),
    "a list": (f'["{PROMPT}"]', 400, "JSON object"),
    "Latin-1": (GOOD.replace("story", "récit").encode("latin-1"), 400, "UTF-8"),
    "UTF-16": (GOOD.encode("utf-16"), 400, "UTF-8"),
    "no model": (json.dumps({"messages": PROMPT}), 400, "`model`"),
    "no messages": (json.dumps({"model": "never", "prompt": PROMPT}), 400, "`messages`"),
    "too deep": (nested("never", MAX_DEPTH + 1), 400, f"{MAX_DEPTH} levels"),
    "far too deep": (nested("never", 200_000), 400, f"{MAX_DEPTH} levels"),
    "too many arrays": (f'{{"a": [{"[]," * MAX_CONTAINERS}0]}}', 413, "1,000,000"),
}


@pytest.mark.parametrize("case", BODIES)
def test_a_bad_body_is_refused_with_its_cause(roost, case):
    body, status, cause = BODIES[case]
    response = post(roost, body)
    assert response.status == status
    assert cause in response.json["error"]["message"]


def test_the_deepest_body_and_one_with_a_byte_order_mark_are_served(roost):
    assert post(roost, nested("tiny", MAX_DEPTH)).status == 200
    assert post(roost, nested("tiny", 2).encode("utf-8-sig")).status == 200
    assert post(roost, chat_body("tiny", "[{" * MAX_DEPTH, max_tokens=1)).status == 200


def test_a_body_over_the_limit_is_refused_however_it_comes(roost):
    packed = gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1)
    for body, headers in [
        (None, {"Content-Length": str(MAX_BODY_BYTES + 1)}),
        ((b" " * MiB for _ in range(MAX_BODY_BYTES // MiB + 1)), {}),
        (packed, {"Content-Encoding": "gzip"}),
    ]:
        response = post(roost, body, headers=headers)
        assert (response.status, response.json["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "headers",
    [
        {f"x-{number}": CANARY for number in range(MAX_HEADERS + 1)},
        {"x-long": CANARY + "a" * MAX_HEADER_BYTES},
        {"Content-Length": CANARY},
        {"Content-Encoding": "gzip"},
    ],
    ids=["many", "long", "length", "encoding"],
)
def test_bad_headers_get_a_400(roost, headers):
    assert post(roost, GOOD, headers=headers).status == 400


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/chat/completions"),
        ("OPTIONS", "/v1/chat/completions"),
        ("POST", "/roost/load"),
        ("POST", "/roost/down"),
        ("GET", "/roost/status"),
        ("GET", "/metrics"),
    ],
)
def test_a_web_page_of_another_origin_drives_nothing(roost, method, path):
    rebound = f"site.example:{roost.port}"
    for headers in [
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost.site.example"},
        {"Host": rebound, "Origin": f"http://{rebound}"},
        {"Host": f"localhost.{rebound}"},
    ]:
        response = post(roost, GOOD, path, method=method, headers=headers)
        assert (response.status, response.json["error"]["code"]) == (403, "forbidden"), headers
        assert response.getheader("Access-Control-Allow-Origin") is None


def test_roosts_own_page_is_let_in(roost):
    for name in ("localhost", "127.0.0.1", "[::1]"):
        headers = {"Host": f"{name}:{roost.port}", "Origin": f"http://{name}:{roost.port}"}
        assert post(roost, None, "/roost/status", method="GET", headers=headers).status == 200


def test_an_engines_other_routes_cannot_be_reached(roost):
    for path in ("/slots", "/v1/../slots", "/lora-adapters", "/props"):
        assert post(roost, GOOD, path).json["error"]["code"] == "not_found"


def test_the_manual_gives_every_error_code_with_its_status():
    rows = (ROOT / "docs/reference/http-api.md").read_text().splitlines()
    for code, status in STATUSES.items():
        assert any(f"`{code}`" in row and f"| {status} |" in row for row in rows), code


def test_a_corrupt_state_file_is_named_and_kept(roost):
    (kept,) = roost.home.glob("measurements.unread-*")
    assert kept.read_text().endswith('"ab')
    eventually(lambda: kept.name in roost.log.read_text(), 5)
