"""Trace files as people save them, and the generators."""

import json
from collections import Counter
from itertools import groupby

import pandas as pd
import pytest

import roost
from placement.errors import InputError
from placement.simulator import Arrival, read_trace, workloads, write_trace
from placement.simulator.traces import files
from placement.simulator.traces.trace import load_trace
from roost.cli import main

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
    "burstgpt": b"Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    b"5,chat,1200,5,1205,API log\n5.25,b,7,0,7,API log\n1239.5,chat,3,9,12,API log\n",
    "gateway": b"created_at,model_name,prompt_tokens,completion_tokens\n1700000000000,chat,1200,5\n"
    b"1700000000250,b,7,0\n1700001234500,chat,3,9\n",
    "nested json": "\n".join(
        json.dumps({"created": t, "model": m, "usage": {"prompt_tokens": i, "output_tokens": o}})
        for t, m, i, o, _ in ROWS
    ).encode(),
    "json array": json.dumps([row._asdict() for row in ROWS], indent=1).encode(),
    "recorded": b"model,outcome,time_s,output_tokens,input_tokens\nchat,ok,1334.5,9,3\n"
    b"chat,ok,100,5,1200\nb,ok,100.25,0,7\n",
}


def read(tmp_path, content, **options):
    path = tmp_path / "trace.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path, **options)


def timed(*times, name="timestamp"):
    return f"{name},prompt_tokens,completion_tokens\n" + "".join(f"{t},1,2\n" for t in times)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == ROWS


@pytest.mark.parametrize(
    ("text", "time_format", "gap_s"),
    [
        (timed(1700000000, 1700000090), None, 90),
        (timed(1700000000_000000, 1700000090_000000), None, 90),
        (timed(0, 1500, name="Time (ms)"), None, 1.5),
        (timed(45292.5, 45292.75), "excel", 21600),
        (timed(45292.5, 45292.75), "s", 0.25),
        (timed("2024-03-31T01:00:00+01:00", "2024-03-31T03:00:00+02:00"), None, 3600),
        (timed("12.01.2024 10:00", "13.01.2024 10:00"), None, 86400),
        (timed("1/2/2024 9:00:00 AM", "1/2/2024 1:00:00 PM"), None, 14400),
        (timed("01/02/2024 10:00", "02/02/2024 10:00"), "%d/%m/%Y %H:%M", 86400),
    ],
)
def test_times_in_each_form(tmp_path, text, time_format, gap_s):
    assert [row.time_s for row in read(tmp_path, text, time_format=time_format)] == [0, gap_s]


def test_a_trace_that_version_1_recorded_opens_even_where_its_times_look_like_dates(tmp_path):
    text = (
        "time_s,model,input_tokens,output_tokens,first_byte_s,total_s,outcome,cold,streamed,"
        "estimated\n45292.750,b,0,0,,0.0012,queue_full,1,0,1\n45292.500,a,9,4,0.1000,0.4,ok,0,1,0\n"
    )
    assert read(tmp_path, text) == [Arrival(0, "a", 9, 4), Arrival(0.25, "b", 0, 0)]


@pytest.mark.parametrize("name", ["mod\xe8le", "\xe9\xe9", "\u6a21\u578b", "NA", "007"])
def test_a_models_name_is_kept_as_written(tmp_path, name):
    assert read(tmp_path, CLEAN.replace(",b,", f",{name},"))[1].model == name


def test_a_frame_may_hold_dates_and_other_names():
    times = pd.to_datetime(["2025-01-01 00:01", "2025-01-01 00:00"])
    frame = pd.DataFrame({"timestamp": times, "prompt_tokens": [1.4, 2], "completion_tokens": 3})
    assert load_trace(frame).rows == [Arrival(0, "", 2, 3), Arrival(60, "", 1, 3)]


def test_the_command_takes_named_columns_and_says_what_it_understood(tmp_path, capsys):
    path = tmp_path / "t.csv"
    path.write_text(
        "gmt_create,chars,checkpoint_model_version_id\n2024-11-15 16:00:00,63.0,M1\n"
        "2024-11-15 17:00:01,,M1\n2024-11-15 18:00:01,93.0,M7\n2024-11-15 19:00:00,70.0,M7\n"
    )
    (tmp_path / "m.yaml").write_text("models: {a: {source: 'named:llama-3.2-1b:Q8_0'}}")
    (tmp_path / "h.yaml").write_text("nodes: [{name: n, ram: 64GiB, gpus: [L4]}]")
    command = ["simulate", f"--config={tmp_path}/m.yaml", f"--hardware={tmp_path}/h.yaml"]
    command.append(f"--trace={path}")
    # Each refusal names the option that corrects it.
    for options in (
        ["--column", "input_tokens=chars", "--column", "output_tokens=20"],
        ["--skip-blank"],
        ["--by-rank"],
    ):
        assert main(command) == 2 and options[0] in capsys.readouterr().err
        command += options
    assert main(command) == 0
    out = capsys.readouterr().out
    for words in ("3 requests over 3.0 h: 1.0 an hour", "70 tokens in and 20 out", "Skipped 1"):
        assert words in out
    frame = roost.read_trace(path, columns={"input_tokens": 5, "output_tokens": 6})
    assert "2 models: M1 50%, M7 50%" in frame.attrs["understood"]


def test_models_that_are_dealt_at_random_are_announced(tmp_path):
    (tmp_path / "t.csv").write_text(timed(0, 1))
    config = {"models": {"a": {"source": "named:llama-3.2-1b:Q8_0"}}}
    run = roost.simulate(config, {"nodes": [{"name": "n", "ram": "8GiB"}]}, tmp_path / "t.csv")
    assert "shared out at random" in run.json["trace"]["notes"][-1]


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
        (CLEAN.replace(",7,0", ",7"), ":3: output_tokens: is blank"),
        (CLEAN.replace("0.25", "0,25"), ":3: has more cells than its header's 4"),
        ("time_s;input_tokens;output_tokens\n1,250;1;1\n", "could be a fraction or thousands"),
        ('{"timestamp": 0, "input_length": 9}', "has no column output_tokens"),
        ('{"time": 0}\n{"time": \n', ":2: .*one JSON object on each line"),
        (CLEAN.replace("chat", "caf\xe9").encode("latin-1"), ":2: is not UTF-8"),
        (CLEAN.replace("model", "served model"), "'served model' may name the model"),
        (CLEAN.replace(",b,", ',"b,'), ":3: is not valid CSV"),
        (timed("09:30:00", "09:31:00"), ":2: .*is not a date"),
        (timed("13/01/2024", "01/14/2024"), "mix day and month"),
        (timed("45292.5", "45292.75"), "could be seconds or one of Excel's serial dates"),
        (timed("45292.50001", "45292.75", name="time_s"), "Excel's serial dates"),
        (timed("01/02/2024 10:00", "02/02/2024 10:00"), ":3: .*day or its month first"),
        (timed("2024-01-02 10:00Z", "2024-01-02 11:00"), ":3: .*time zone"),
        (timed("2024-01-02 10:00", "yesterday"), ":3: .*is not a date"),
        (timed("1700000000000", "1700000000001", "1700000002"), ":4: .*not in milliseconds"),
        ("ts,created_at,input_tokens,output_tokens\n1,2,3,4", "could each give time_s"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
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
