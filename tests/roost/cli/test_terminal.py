"""How `roost status` draws a given status, and what it says with no Roost running."""

import io
import subprocess
import sys

import pytest
from rich.console import Console

from roost.cli.terminal import render
from tests.serve_apps.observability.cases import HOSTILE, busy_status, instance, node, pool, status
from tests.support.running import free_port


def drawn(report, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, **{"width": 300, **options})
    console.print(render(report, console))
    file.seek(0)
    return file.read()


def test_each_failed_probe_is_named():
    broken = pool("unknown-0", 0, room=None, foreign=None)
    report = status(node(pool("ram", 8, room=None, foreign=None), broken))
    assert drawn(report).count("free memory is unknown") == 2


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


def test_with_no_roost_it_says_so_and_imports_nothing_heavy():
    url = f"http://127.0.0.1:{free_port()}"
    command = [sys.executable, "-X", "importtime", "-m", "roost", "status", "--url", url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, f"No Roost answers at {url}" in done.stderr) == (1, True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rich" in imported
    assert not imported & {"ray", "pandas", "numpy", "pydantic", "aiohttp"}
