"""Named keys, their use, and the request log, on a real Roost."""

import csv
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from roost.client import Client, Refused
from tests.serve_apps.observability.cases import ADMIN_KEY, API_KEY, HOSTILE, get
from tests.support.running import eventually

SECRET = "The zebra's password is marmalade."


def chat(roost, key, model="chat", **options):
    messages = [{"role": "user", "content": SECRET}]
    client = roost.openai.with_options(api_key=key)
    return client.chat.completions.create(
        model=model, messages=messages, **{"max_tokens": 4} | options
    )


def rows_of(roost, *names):
    rows = csv.DictReader(io.StringIO(get(roost, "/roost/trace")))
    return [row for row in rows if row["key"] in names]


def test_a_key_works_from_its_adding_to_its_revoking_and_its_use_is_shown(roost):
    key = roost.command("keys", "add", "zoë").stdout.strip()
    usage = chat(roost, key).usage
    for forbidden in (Client(roost.url, key).keys, lambda: Client(roost.url, key).unload("chat")):
        with pytest.raises(Refused, match="admin key"):
            forbidden()
    [listed] = [row for row in roost.client.keys()["keys"] if row["name"] == "zoë"]
    counts = [listed[name] for name in ("requests", "input_tokens", "output_tokens")]
    assert counts == [1, usage.prompt_tokens, usage.completion_tokens]
    assert 'roost_key_requests_total{key="zoë",outcome="ok"} 1.0' in get(roost, "/metrics")

    assert roost.command("keys", "revoke", "zoë").returncode == 0
    with pytest.raises(openai.AuthenticationError):
        chat(roost, key)
    assert chat(roost, API_KEY).choices
    assert re.search(r"zoë +revoked .* 1 +0 ", roost.command("keys", "list").stdout)
    files = [*roost.state.iterdir(), *(roost.home / "logs").iterdir(), roost.log]
    assert not [file for file in files if key.encode() in file.read_bytes()]


def test_a_request_passes_another_keys_flood(roost):
    flood, other = (roost.client.change_key("add", name)["key"] for name in ("flood", "other"))
    roost.chat("chat")
    engine = psutil.Process(roost.instances("chat")[0]["pid"])

    def held():
        return sum(i["running"] + i["waiting"] for i in roost.instances("chat"))

    with ThreadPoolExecutor(17) as pool:
        engine.suspend()
        try:
            replies = [pool.submit(chat, roost, flood) for _ in range(16)]
            eventually(lambda: held() == 16)
            replies.append(pool.submit(chat, roost, other))
            eventually(lambda: held() == 17)
        finally:
            engine.resume()
    assert all(reply.result().choices for reply in replies)
    finished = [row["key"] for row in rows_of(roost, "flood", "other")]
    # With four slots, first come, first served would have it finish among the last four.
    assert finished.index("other") < 13
    assert float(rows_of(roost, "other")[0]["queued_s"]) > 0


def test_the_trace_splits_each_requests_time(roost):
    key = roost.client.change_key("add", "timed")["key"]
    roost.client.unload(HOSTILE)
    chat(roost, key, HOSTILE)
    list(chat(roost, key, HOSTILE, stream=True))
    phases = ("queued_s", "loading_s", "reading_s", "writing_s")
    cold, warm = rows = eventually(lambda: len(rows := rows_of(roost, "timed")) == 2 and rows)
    for row in rows:
        times = [float(row[phase]) for phase in phases]
        assert sum(times) == pytest.approx(float(row["total_s"]), abs=0.001)
        assert min(times[2:]) > 0
    assert float(cold["loading_s"]) > 0 == float(warm["loading_s"]) == float(warm["queued_s"])
    history = json.loads(get(roost, "/roost/history"))["history"]
    assert max(step["longest_wait_s"] for step in history) > 0


def test_each_failure_is_one_line_with_no_text(roost):
    key = roost.client.change_key("add", "clumsy")["key"]
    for model, options in (("absent", {}), (SECRET, {}), (HOSTILE, {"n": 1000})):
        with pytest.raises(openai.APIStatusError):
            chat(roost, key, model, **options)
    [file] = (roost.home / "logs").glob("requests-*.log")
    for log in (file, roost.log):
        eventually(lambda log=log: log.read_text().count("key=clumsy") == 3)
        assert "marmalade" not in log.read_text()
    lines = sorted(re.findall(r"request (\w+: key=clumsy.*)", file.read_text()))
    times = r"total=\S+s queued=\S+s loading=\S+s reading=\S+ writing=\S+s"
    assert re.fullmatch(f"failed: key=clumsy model=absent outcome=load_failed {times}", lines[0])
    assert lines[1].startswith(f"refused: key=clumsy model={json.dumps(HOSTILE)} outcome=")
    assert lines[2].startswith("refused: key=clumsy model=- outcome=model_not_found")


def test_decisions_are_kept_in_a_file(roost):
    roost.client.load("embedder")
    Client(roost.url, ADMIN_KEY).unload("embedder")
    file = roost.home / "logs/decisions.log"
    eventually(lambda: "Stopping embedder: it was unloaded." in file.read_text())
