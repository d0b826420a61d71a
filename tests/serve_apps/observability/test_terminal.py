"""The bars, and `roost status`."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest
from rich.console import Console

from fit.units import GiB
from roost.cli.terminal import render
from serve_apps.observability.overview import overview
from tests.serve_apps.observability.cases import HOSTILE, busy_status, instance, node, pool, status
from tests.support.running import free_port


def gibs(bar):
    assert sum(segment["bytes"] for segment in bar["segments"]) == bar["bytes"]
    return {segment["name"]: segment["bytes"] / GiB for segment in bar["segments"]}


def drawn(report, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, **{"width": 300, **options})
    console.print(render(report, console))
    file.seek(0)
    return file.read()


def test_a_bar_accounts_for_every_byte():
    gpu, _ = overview(busy_status("m"))["bars"]
    assert gibs(gpu) == {"m": 12, "coming": 6, "other programs": 3, "headroom": 0.5, "free": 2.5}


def test_under_a_cap_the_bar_spans_the_cap():
    _, ram = overview(busy_status("m"))["bars"]
    assert gibs(ram) == {"m": 1, "coming": 1, "resting": 4, "free": 2}
    assert "--ram cap of 8.00 GiB" in ram["summary"]


def test_other_programs_show_where_they_eat_into_a_cap():
    [bar] = overview(status(node(pool("ram", 64, room=3, foreign=60, limit=8))))["bars"]
    assert gibs(bar) == {"other programs": 5, "free": 3}


def test_a_failed_probe_is_not_drawn_as_free():
    broken = pool("unknown-0", 0, room=None, foreign=None)
    report = status(node(pool("ram", 8, room=None, foreign=None), broken))
    assert [gibs(bar) for bar in overview(report)["bars"]] == [{"unknown": 0}, {"unknown": 8}]
    assert drawn(report).count("free memory is unknown") == 2


def test_unified_memory_is_one_bar():
    spark = node(pool("ram", 120, room=99), pool("GPU-1", 120, room=99, name="GB10"), unified=True)
    report = status(spark, instances=[instance("m", "ready", "ready", {"ram": 20})])
    [bar] = overview(report)["bars"]
    assert (bar["device"], gibs(bar)["m"]) == ("RAM + GB10 (unified)", 20)


def test_progress_and_the_queue_are_shown():
    text = drawn(busy_status("m"))
    assert "████████·· 1 running, prefill 1,500 of 2,000 tokens" in text
    assert "██········ starting: 2.0 s of about 8.0 s" in text
    assert "3 requests, 4.0 s  waiting for m" in text


def test_an_instance_shows_its_pool_and_what_its_requests_wait_for():
    figures = {"pool": 16384, "running": 2, "waiting": 3, "waiting_for": "a slot"}
    busy = instance("m", "ready", "ready", {"ram": 1}, **figures)
    text = drawn(status(node(pool("ram", 8, room=7)), instances=[busy]))
    assert "8192 (pool 16384)" in text and "2 running, 3 waiting for a slot" in text


def test_markup_and_escape_codes_stay_text():
    text = drawn(busy_status(f"{HOSTILE}\x1b]0;title\x07\x9b2J\u202e"), force_terminal=False)
    assert text.count(rf"{HOSTILE}\x1b]0;title\x07\x9b2J\u202e") == 9
    assert all(character.isprintable() for character in text.replace("\n", ""))


@pytest.mark.parametrize("width", [30, 80])
def test_it_fits_a_narrow_ascii_terminal(width):
    lines = drawn(busy_status("m"), "ascii", width=width).splitlines()
    assert max(map(len, lines)) <= width
    assert any("####" in line for line in lines)


def test_the_command_shows_a_live_roost(roost):
    roost.client.load(HOSTILE)
    shown = roost.command("status").stdout
    assert f"█ {HOSTILE} " in shown
    assert "of the --ram cap of 2.00 GiB" in shown
    assert "absent.gguf" in shown.partition("Problems")[2]
    listed = json.loads(roost.command("status", "--json").stdout)["instances"]
    assert HOSTILE in [entry["model"] for entry in listed]


def test_watch_follows_changes_and_ends_cleanly(roost):
    roost.client.unload("embedder")
    ours, theirs = pty.openpty()
    env = {**roost.env, "TERM": "xterm", "COLUMNS": "200", "LINES": "80"}
    watcher = subprocess.Popen([*roost.program, "status", "--watch"], env=env, stdout=theirs)

    def read_until(text):
        seen, deadline = b"", time.monotonic() + 30
        while text not in seen:
            assert time.monotonic() < deadline, seen[-2000:]
            assert select.select([ours], [], [], 30)[0]
            seen += os.read(ours, 65536)
        return seen

    try:
        read_until(b"Not loaded")
        roost.client.load("embedder")
        read_until(b"\x1b[0m embedder ")  # In the legend, after its coloured mark.
        watcher.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")  # The user's own screen is back.
        assert watcher.wait(30) == 0
    finally:
        watcher.kill()
        os.close(ours)
        os.close(theirs)


def test_with_no_roost_it_says_so_and_imports_nothing_heavy():
    url = f"http://127.0.0.1:{free_port()}"
    command = [sys.executable, "-X", "importtime", "-m", "roost", "status", "--url", url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, f"No Roost answers at {url}" in done.stderr) == (1, True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rich" in imported
    assert not imported & {"ray", "pandas", "numpy", "pydantic", "aiohttp"}
