"""Token counts that engines leave out, and the trace's files when the disk misbehaves."""

import asyncio
import csv
import json
import resource
import time

import pytest

from placement.simulator.traces.trace import read_trace
from placement.storage.log_file import LogFile
from serve_apps.calls import Waits
from serve_apps.gateway.inference import RequestOutcome
from serve_apps.observability import trace
from serve_apps.observability.recorder import (
    Recorder,
    RequestRecord,
    estimated_input_tokens,
    reported_tokens,
)
from serve_apps.observability.request_log import RequestLog

ROW = RequestRecord(0.0, 'a, "b"', 10, 20, 0.1, 0.2, "ok", False, True, False)


def recorded(*outcomes):
    rows = []
    recorder = Recorder(rows.extend)
    for outcome in outcomes:
        recorder.observe(outcome)
    assert rows == []
    recorder.flush()
    return [(row.input_tokens, row.output_tokens, row.estimated) for row in rows]


def outcome(request=None, **fields):
    request = request or {"messages": [{"role": "user", "content": "x" * 396}]}
    return RequestOutcome("m", "/v1/chat/completions", time.monotonic(), request, **fields)


async def write(recording, batch):
    recording.append([row._replace(arrived_at=time.monotonic()) for row in batch])
    await recording.save()


def rows_in(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


async def test_a_stream_without_usage_is_estimated_and_marked():
    assert recorded(outcome(code="ok", events=37, tail=b"data: [DONE]\n\n")) == [(100, 37, True)]


async def test_a_refused_request_borrows_its_models_last_length():
    answered = outcome(code="ok", tail=b'{"usage": {"prompt_tokens": 7, "completion_tokens": 55}}')
    assert recorded(answered, outcome(code="queue_timeout")) == [(7, 55, False), (100, 55, True)]


async def test_an_abandoned_stream_does_not_take_the_zero_of_its_first_event():
    head = b'data: {"message":{"usage":{"input_tokens":9,"output_tokens":0}}}\n\n'
    assert recorded(outcome(code="client_left", head=head, events=12)) == [(9, 12, True)]


async def test_a_client_that_hangs_up_at_the_last_event_was_served():
    tail = b'data: {"timings":{"cache_n":2,"prompt_n":5,"predicted_n":9}}\n\ndata: [DONE]\n\n'
    assert recorded(outcome(code="client_left", tail=tail, events=12)) == [(7, 9, False)]


async def test_figures_arrive_without_being_asked_for():
    arrived = asyncio.Event()
    Recorder(lambda _: arrived.set()).observe(outcome())
    assert await asyncio.wait_for(arrived.wait(), 30)


@pytest.mark.parametrize(
    ("request_", "fields", "reading_s", "writing_s"),
    [
        ({"stream": True}, {"first_token_at": 107.0}, 4.0, 3.0),
        ({"stream": True}, {}, 7.0, 0.0),
        ({"prompt": ""}, {"tail": b'{"timings":{"predicted_ms":1500.0}}'}, 5.5, 1.5),
        ({"prompt": ""}, {}, None, 7.0),
    ],
)
async def test_time_is_split_only_where_it_is_known(request_, fields, reading_s, writing_s):
    ended = outcome(request_, waits=Waits(queued_s=1.0, loading_s=2.0), **fields)
    ended.arrived_at = 100.0
    row = Recorder()._record(ended, ended_at=110.0)
    assert (row.queued_s, row.loading_s, row.reading_s, row.writing_s) == (
        1,
        2,
        reading_s,
        writing_s,
    )


def test_only_a_failed_or_slow_request_is_logged(tmp_path):
    file, shown = LogFile(tmp_path / "new/requests.log"), []
    left = ROW._replace(outcome="client_left")
    rows = [ROW, left, left._replace(first_byte_s=None), ROW._replace(model="a\nb", total_s=10.0)]
    RequestLog(file, shown.append, lambda: 10.0).finished(rows)
    file.close()
    assert [line.split(" outcome")[0] for line in shown] == [
        'request failed: key=- model="a, \\"b\\""',
        'request slow: key=- model="a\\nb"',
    ]
    lines = (tmp_path / "new/requests.log").read_text().splitlines()
    assert [line.partition(" ")[2] for line in lines] == shown


async def test_traces_of_both_versions_open(tmp_path):
    await write(trace.TraceWriter(tmp_path, "a"), [ROW._replace(key="ann")])
    [present] = tmp_path.iterdir()
    (first := tmp_path / "first.csv").write_text(
        "time_s,model,input_tokens,output_tokens,first_byte_s,total_s,outcome,cold,streamed,"
        'estimated\n1.500,"a, ""b""",10,20,0.1000,0.2000,ok,0,1,0\n'
    )
    assert read_trace(first) == read_trace(present)
    assert list(rows_in(present)[0])[:10] == list(rows_in(first)[0])


def test_generated_text_cannot_pose_as_a_count():
    reply = {"content": '"usage": {"prompt_tokens": 5, "completion_tokens": 5}'}
    assert reported_tokens(json.dumps(reply).encode()) == (None, None)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"prompt": [[1, 2, 3], [4, 5]]}, 5),
        ({"input": [{"text": "x" * 40}, {"image_url": {"url": "data:" + "A" * 10**6}}]}, 10),
        ({"messages": [[[]]] * 10**6, "prompt": None}, 1),
    ],
)
def test_estimates_of_a_prompt(request_, expected):
    assert estimated_input_tokens(request_) == expected


async def test_the_folder_is_bounded_and_each_file_stands_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "FILE_BYTES", 1000)
    monkeypatch.setattr(trace, "FOLDER_BYTES", 3000)
    (tmp_path / "mine.csv").write_text("kept")
    recording = trace.TraceWriter(tmp_path, "../node")
    for number in range(40):
        await write(recording, [ROW._replace(input_tokens=number)] * 5)
    files = sorted(tmp_path.glob("*Z-*.csv"))
    assert sum(file.stat().st_size for file in files) <= 3000
    rows = [row for file in files for row in rows_in(file)]
    assert {row["model"] for row in rows} == {ROW.model}
    assert (len(rows) > 20, rows[-1]["input_tokens"], recording.dropped) == (True, "39", 0)
    assert (tmp_path / "mine.csv").read_text() == "kept"


async def test_a_full_disk_drops_whole_rows_and_recording_goes_on(tmp_path):
    recording = trace.TraceWriter(tmp_path, "a")
    await write(recording, [ROW])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        await write(recording, [ROW] * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await write(recording, [ROW._replace(model="later")])
    [file] = tmp_path.iterdir()
    assert [row["model"] for row in rows_in(file)] == [ROW.model, "later"]
    assert recording.dropped == 100


async def test_a_folder_that_cannot_be_made_raises_nothing(tmp_path):
    (tmp_path / "file").touch()
    recording = trace.TraceWriter(tmp_path / "file" / "traces", "a")
    await write(recording, [ROW])
    assert recording.dropped == 1
