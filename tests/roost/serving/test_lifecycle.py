"""Starting and stopping `roost serve`, and what it exposes meanwhile."""

import ipaddress
import json
import os
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest

from roost.cli import main
from tests.support.loopback import hosts_tried, watch_hosts
from tests.support.running import Roost, alive, eventually
from tests.support.standins import write_standin

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    path = write_standin("tiny", tmp_path_factory.mktemp("tiny") / "tiny.gguf", fill=True)
    return {"models": {"tiny": {"source": str(path), "device": "cpu"}}}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(tmp_path, catalogue, number):
    with Roost(tmp_path, catalogue) as roost:
        roost.chat("tiny")
        engine = psutil.Process(roost.instances()[0]["pid"])
        assert engine in roost.processes()
        sockets = Path(engine.cwd())
        # A terminal sends Ctrl-C to the whole foreground group.
        (os.killpg if number == signal.SIGINT else os.kill)(roost.process.pid, number)
        eventually(lambda: not roost.processes(), timeout_s=10)
        assert not alive(engine)
        eventually(lambda: not sockets.exists(), timeout_s=10)
        if number != signal.SIGKILL:
            assert roost.process.wait() == 0
            assert "Traceback" not in roost.log.read_text()


def test_the_default_run_keeps_to_loopback_and_remembers_what_it_measured(tmp_path, catalogue):
    with Roost(tmp_path, catalogue, env=watch_hosts(tmp_path)) as roost:
        roost.chat("tiny")
        runner = roost.titled("Runner")
        assert runner.environ()["RAY_AUTH_MODE"] == "token"
        exposed = [
            process
            for process in roost.processes()
            for listener in process.net_connections()
            if listener.status == psutil.CONN_LISTEN and not is_loopback(listener.laddr.ip)
        ]
        # Serve opens one gRPC port on each replica, on every interface, behind Ray's token.
        assert exposed in ([], [runner])
        commands = " ".join(word for process in roost.processes() for word in process.cmdline())
        assert "raylet" in commands
        assert not [
            name for name in ("dashboard.py", "/monitor.py", "/log_monitor.py") if name in commands
        ]
        assert roost.command("down").returncode == 0
        assert roost.process.wait(10) == 0

    assert hosts_tried(tmp_path) == {"127.0.0.1"}
    stored = json.loads((roost.home / "measurements.json").read_text())
    assert stored["launches"][0][2]["start_s"] > 0
    assert list(roost.home.glob("ray/runs/session_2*/logs/raylet.out"))


def test_a_killed_runner_is_replaced_and_leaves_nothing(tmp_path, catalogue):
    with Roost(tmp_path, catalogue) as roost:
        roost.chat("tiny")
        engine = psutil.Process(roost.instances()[0]["pid"])
        sockets = Path(engine.cwd())
        assert list(sockets.glob("*.sock"))
        roost.titled("Runner").kill()
        eventually(lambda: not alive(engine) and not sockets.exists(), timeout_s=10)
        eventually(roost.client.healthy, timeout_s=90)
        assert roost.chat("tiny").choices


def test_detach_returns_once_it_serves(tmp_path, catalogue):
    roost = Roost(tmp_path, {"models": {}})
    started = roost.command("serve", catalogue["models"]["tiny"]["source"], "--detach", "--port", 0)
    url, pid = re.search(r"(http://\S+)/v1 \(pid (\d+)\)", started.stdout).groups()
    daemon = psutil.Process(int(pid))
    try:
        status = json.loads(roost.command("status", "--json", "--url", url).stdout)
        assert [model["name"] for model in status["models"]] == ["tiny"]
        assert roost.command("down", "--url", url).returncode == 0
        eventually(lambda: not alive(daemon), timeout_s=10)
    finally:
        if alive(daemon):
            daemon.kill()


def test_a_port_in_use_is_named_at_once(tmp_path, catalogue, capsys):
    config = Roost(tmp_path, catalogue).config
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(config), "--port", str(port)]) == 1
    assert f"port {port}: Address already in use" in capsys.readouterr().err


def test_a_bad_file_names_the_file_the_key_and_the_fix(tmp_path, capsys):
    config = Roost(tmp_path, {"models": {"a": {"source": "a.gguf", "contxt": 4096}}}).config
    assert main(["serve", str(config)]) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in ("models.yaml", "contxt", "context"))


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
