"""Trace files as people save them, and the generators."""

from collections import Counter
from itertools import groupby

import pytest

from placement.errors import InputError
from placement.simulator import Arrival, read_trace, traces, workloads, write_trace

ROWS = [Arrival(0.0, "chat", 1200, 5), Arrival(0.25, "b", 7, 0), Arrival(1234.5, "chat", 3, 9)]
CLEAN = "time_s,model,input_tokens,output_tokens\n0,chat,1200,5\n0.25,b,7,0\n1234.5,chat,3,9\n"
SAVED = {
    "clean": CLEAN.encode(),
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title and gaps": b"Traffic, March\n\n" + CLEAN.replace("\n", "\n,,,\n").encode(),
    "european": b"Time (s);Model;Input tokens;Output tokens\n0;chat;1.200;5\n0,25;b;7;0\n"
    b"1.234,5;chat;3;9\n",
    "grouped": CLEAN.replace("1200", '"1,200"').replace("1234.5", '"1,234.5"').encode(),
    "padded floats": CLEAN.replace(",", " , ").replace("1200", "1200.0").encode(),
    "joined files": CLEAN.replace("0.25", CLEAN.splitlines()[0] + "\n0.25").encode(),
    "recorded": b"model,outcome,time_s,output_tokens,input_tokens\nchat,ok,1334.5,9,3\n"
    b"chat,ok,100,5,1200\nb,ok,100.25,0,7\n",
}


def read(tmp_path, content):
    path = tmp_path / "trace.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == ROWS


def test_azures_format(tmp_path):
    text = (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2024-05-01 23:59:59.7500000,100,20\n2024-05-02 00:00:01.2500000,30,4\n"
    )
    assert read(tmp_path, text) == [Arrival(0.0, "", 100, 20), Arrival(1.5, "", 30, 4)]


def test_mooncakes_format(tmp_path):
    text = (
        '{"timestamp": 0, "input_length": 900, "output_length": 5, "hash_ids": [0, 4]}\n\n'
        '{"timestamp": 2500, "input_length": 1400, "output_length": 6, "hash_ids": [0, 4, 9]}\n'
    )
    assert read(tmp_path, text) == [Arrival(0, "", 900, 5, "4"), Arrival(2.5, "", 1400, 6, "4")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no column time_s, input_tokens, output_tokens"),
        (CLEAN.replace("output_tokens", "out"), "has no column output_tokens"),
        (CLEAN.splitlines()[0], "holds no requests"),
        (CLEAN.replace("0.25", "soon"), ":3: time_s: 'soon' is not a time"),
        (CLEAN.replace("0.25", "#DIV/0!"), ":3: time_s: '#DIV/0!' is not a time"),
        (CLEAN.replace("0.25", "nan"), ":3: time_s: 'nan' is not a time"),
        (CLEAN.replace("0.25", "-1"), ":3: time_s: '-1' is out of range"),
        (CLEAN.replace(",7,", ",7.5,"), ":3: input_tokens: '7.5' is not a count"),
        (CLEAN.replace(",7,0", ",7"), ":3: has 3 cells under a header of 4"),
        (CLEAN.replace("0.25", "0,25"), ":3: has 5 cells under a header of 4"),
        ("time_s;input_tokens;output_tokens\n1,250;1;1\n", "could be a fraction or thousands"),
        ('{"timestamp": 0, "input_length": 9}', ":1: Object missing required field"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        read(tmp_path, CLEAN)


def test_a_written_trace_reads_back(tmp_path):
    rows = [*ROWS, Arrival(2000.0, 'a, "é" b', 1, 1, "c1")]
    write_trace(tmp_path / "out.csv", rows)
    assert read_trace(tmp_path / "out.csv") == rows


MODELS = list("abcdef")


@pytest.mark.parametrize("name", ["skewed", "agent_bursts", "hot_and_scan", "conversations"])
def test_a_generator_is_seeded_ordered_and_keeps_its_rate(name):
    generate = getattr(workloads, name)
    rows = generate(MODELS, 3000, 4.0, seed=1)
    assert rows == generate(MODELS, 3000, 4.0, seed=1) != generate(MODELS, 3000, 4.0, seed=2)
    assert len(rows) == 3000 and rows == sorted(rows, key=lambda row: row.time_s)
    assert rows[-1].time_s == pytest.approx(750, rel=0.2)


def test_popularity_is_as_asked():
    counts = Counter(row.model for row in workloads.skewed(MODELS, 6000, 1.0))
    assert counts["a"] / counts["c"] == pytest.approx(3, rel=0.15)
    scanned = [row.model for row in workloads.hot_and_scan(MODELS, 300, 1.0) if row.model != "a"]
    assert scanned[:10] == list("bcdefbcdef") and 80 < len(scanned) < 120


def test_a_conversation_keeps_its_model_and_grows():
    rows = sorted(workloads.conversations(MODELS, 100, 1.0), key=lambda row: row.conversation)
    for _, turns in groupby(rows, key=lambda row: row.conversation):
        first, *_, last = turns
        assert last.model == first.model
        assert last.input_tokens > first.input_tokens + first.output_tokens
