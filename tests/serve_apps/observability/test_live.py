"""Metrics, the trace and snapshots of a real Roost."""

from urllib.error import HTTPError

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import roost as api
from tests.roost.api.running import FOLDER, executed
from tests.serve_apps.observability.cases import ADMIN_KEY, API_KEY, HOSTILE, get
from tests.support.running import eventually

SECRET = "The zebra's password is marmalade."
MESSAGES = [{"role": "user", "content": SECRET}]


@pytest.fixture
def cluster(roost):
    return api.Cluster(roost.url, ADMIN_KEY)


def scrape(roost):
    samples = [s for f in text_string_to_metric_families(get(roost, "/metrics")) for s in f.samples]

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    return values


@pytest.mark.parametrize(
    "path", ["/metrics", "/roost/trace", "/roost/overview", "/roost/history", "/roost/snapshot"]
)
def test_each_route_needs_the_key(roost, path):
    with pytest.raises(HTTPError, match="401"):
        get(roost, path, "wrong")


def test_metrics_count_requests_and_describe_the_cluster(roost):
    replies = [roost.chat("counted") for _ in range(3)]
    with pytest.raises(openai.BadRequestError):
        roost.chat("counted", "word " * 3000)
    with pytest.raises(openai.NotFoundError):
        roost.chat("made-up")
    roost.chat(HOSTILE)

    values = scrape(roost)
    assert values("roost_requests_total", model="counted", outcome="ok") == [3]
    assert values("roost_requests_total", model="counted", outcome="context_length_exceeded") == [1]
    assert values("roost_requests_total", model="made-up") == []
    assert values("roost_cold_requests_total", model="counted") == [1]
    assert values("roost_first_byte_seconds_count", model="counted") == [3]
    written = sum(reply.usage.completion_tokens for reply in replies)
    assert values("roost_tokens_total", model="counted", direction="output") == [written]
    assert values("roost_instances", model=HOSTILE, state="ready") == [1]
    assert values("roost_pool_limit_bytes", pool="ram") == [2 * 2**30]
    assert values("roost_node_up") == [1]
    assert values("roost_queued_requests", model="counted") == [0]
    assert values("roost_model_problem", model="absent") == [1]


def test_the_trace_has_the_engines_counts_on_every_route_and_no_text(roost, cluster):
    before, client = cluster.snapshot(), roost.openai
    claude = anthropic.Anthropic(base_url=roost.url, api_key=API_KEY)
    usage = roost.chat("chat", SECRET, max_tokens=4).usage
    list(roost.chat("chat", SECRET, max_tokens=4, stream=True))
    for stream in (False, True):
        options = {"model": "chat", "stream": stream, "extra_body": {"temperature": 0}}
        list(client.responses.create(input=SECRET, max_output_tokens=4, **options))
        list(claude.messages.create(messages=MESSAGES, max_tokens=4, **options))
    embedded = client.embeddings.create(model="embedder", input=[SECRET] * 5).usage

    trace = cluster.trace(since=before)
    counts = list(zip(trace["input_tokens"], trace["output_tokens"], strict=True))
    assert counts == [(usage.prompt_tokens, 4)] * 6 + [(embedded.prompt_tokens, 0)]
    assert list(trace["streamed"]) == [False, True, False, False, True, True, False]
    assert not trace["estimated"].any()
    [file] = (roost.home / "traces").iterdir()
    assert file.read_text() == get(roost, "/roost/trace")
    assert "marmalade" not in file.read_text()


def test_the_recorded_file_replays_on_a_snapshot(roost, cluster):
    roost.chat(HOSTILE)
    snapshot, recorded = cluster.snapshot(), cluster.trace()
    [file] = (roost.home / "traces").iterdir()
    assert list(api.read_trace(file)["model"]) == list(recorded["model"])

    served = recorded[recorded["outcome"] == "ok"]
    config = snapshot.config_for(served["model"])
    assert api.simulate(config, snapshot, served).failures == 0
    assert api.simulate(config, snapshot.with_ram("10MiB"), served).failures == len(served)
    assert "already running" in api.plan(HOSTILE, snapshot.config, snapshot).message
    larger = snapshot.with_ram("10MiB").with_nodes({"name": "new", "ram": "8GiB"})
    assert api.plan("chat", snapshot.config, larger).json["devices"][0]["node"] == "new"


def test_a_snapshot_is_for_operators_and_holds_no_secrets(roost):
    with pytest.raises(HTTPError, match="403"):
        get(roost, "/roost/snapshot")
    assert "not-for-clients" not in get(roost, "/roost/snapshot", ADMIN_KEY)


def test_replay_sends_the_lengths_asked_for(cluster):
    recorded = cluster.replay([(0.0, HOSTILE, 40, 5), (0.1, "chat", 9, 3), (0.2, "absent", 5, 5)])
    rows = recorded.set_index("model")
    assert dict(rows["outcome"]) == {HOSTILE: "ok", "chat": "ok", "absent": "load_failed"}
    assert rows.loc[HOSTILE, ["input_tokens", "output_tokens"]].tolist() == [
        pytest.approx(40, abs=2),
        5,
    ]
    with pytest.raises(api.RoostError, match="no model named 'typo'"):
        cluster.replay([(0.0, "typo", 1, 1)])


def test_the_live_notebook_only_reads_from_a_roost_that_it_finds(roost):
    list(roost.chat("chat", stream=True))
    before = roost.client.trace()
    executed(FOLDER / "4-live-cluster.ipynb", ROOST_URL=roost.url, ROOST_ADMIN_KEY=ADMIN_KEY)
    assert roost.client.trace() == before


def test_metrics_answer_while_the_controller_is_away(roost):
    roost.chat("chat")
    controller = roost.titled("ray::Controller")
    controller.suspend()
    try:
        values = scrape(roost)
    finally:
        controller.resume()
    assert values("roost_controller_up") == [0]
    assert values("roost_requests_total", model="chat", outcome="ok")[0] >= 1
    assert values("roost_instances") == []
    eventually(lambda: scrape(roost)("roost_controller_up") == [1])
