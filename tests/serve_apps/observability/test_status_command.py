"""`roost status` and its --watch, against a real Roost."""

import json
import os
import pty
import select
import signal
import subprocess
import time

from tests.serve_apps.observability.cases import HOSTILE


def test_the_command_shows_a_live_roost(roost):
    roost.client.load(HOSTILE)
    shown = roost.command("status").stdout
    # Its glyph in the legend depends on which other models earlier tests have loaded.
    assert f"█ {HOSTILE} " in shown or f"▓ {HOSTILE} " in shown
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
