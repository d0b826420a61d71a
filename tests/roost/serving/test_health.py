"""Roost's own parts fail: it recovers, or says so and exits, and it can always be stopped."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.models import smol_gguf
from tests.support.running import Roost, alive, eventually
from tests.support.standins import write_standin
from tests.support.traffic import (
    apply,
    await_instance,
    chat_body,
    error_ending,
    open_stream,
    post,
    ready,
)

pytestmark = pytest.mark.slow

STOP_S = 10


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    path = write_standin("tiny", tmp_path_factory.mktemp("tiny") / "tiny.gguf", fill=True)
    tiny = {"source": str(path), "device": "cpu"}
    return {"models": dict.fromkeys(("a", "b", "c", "d", "e"), tiny)}


@pytest.fixture(scope="module")
def roost(tmp_path_factory, catalogue):
    """Files in its folder bring about the faults of injected.py."""
    folder = tmp_path_factory.mktemp("health")
    shutil.copy(Path(__file__).with_name("injected.py"), folder / "sitecustomize.py")
    with Roost(folder, catalogue, env={"PYTHONPATH": str(folder)}) as running:
        yield running


def named(roost, name):
    (process,) = [p for p in psutil.Process(roost.process.pid).children() if p.name() == name]
    return process


def get(roost, path):
    return post(roost, None, path, method="GET")


def test_no_other_user_can_enter_rays_folder(roost):
    assert stat.S_IMODE((roost.home / "ray").stat().st_mode) == 0o700


def test_an_operation_that_may_wait_takes_no_large_body(roost):
    assert post(roost, {"model": "a", "more": "x" * 100_000}, "/roost/load").status == 413


def test_a_node_takes_orders_again_after_an_exception(roost):
    runner = roost.titled("Runner")
    (roost.folder / "once").touch()
    assert roost.chat("a", timeout=60).choices
    assert not (roost.folder / "once").exists() and alive(runner)


def test_a_cleaner_of_tmp_does_no_lasting_harm(roost):
    sockets = Path(psutil.Process(ready(roost, "a")["pid"]).cwd())
    flags = dict(flag.partition("=")[::2] for flag in named(roost, "raylet").cmdline())
    link = Path(flags["--temp_dir"])
    shutil.rmtree(sockets)
    shutil.rmtree(link.parent)
    eventually(lambda: sockets.exists() and link.exists())
    for model in ("a", "b"):
        # A stream closes its connection, so at least the later request needs the socket.
        assert list(roost.chat(model, stream=True, timeout=60))
        assert roost.chat(model, timeout=60).choices


def test_a_frozen_controller_fails_the_check_and_is_replaced(roost):
    ready(roost, "a")
    controller = roost.titled("::Controller")
    controller.suspend()
    eventually(lambda: get(roost, "/health").status == 503, 15)
    assert get(roost, "/health/live").status == 200 and roost.chat("a").choices
    eventually(lambda: not alive(controller) and roost.client.healthy(), 90)
    assert roost.chat("c").choices


@pytest.mark.optin
def test_a_missing_file_is_a_problem_until_it_comes_with_no_request(roost, catalogue):
    def problem():
        return roost.client.status()["models"][-1]["problem"]

    late = roost.folder / "late.gguf"
    apply(roost, {"models": catalogue["models"] | {"late": {"source": str(late)}}})
    assert "no such file" in eventually(problem)
    shutil.copy(catalogue["models"]["a"]["source"], late)
    eventually(lambda: not problem())


@pytest.mark.optin
def test_a_runner_whose_loop_keeps_failing_is_replaced(roost):
    runner = roost.titled("Runner")
    (roost.folder / "always").touch()
    assert post(roost, chat_body("d")).json["error"]["code"] == "node_lost"
    (roost.folder / "always").unlink()
    eventually(lambda: not alive(runner) and roost.client.healthy(), 90)
    assert roost.chat("d").choices


@pytest.mark.optin
def test_a_controller_whose_loop_hangs_is_replaced(roost):
    controller = roost.titled("::Controller")
    (roost.folder / "hang").touch()
    eventually(lambda: not roost.client.healthy(), 30)
    eventually(lambda: not alive(controller) and roost.client.healthy(), 120)


@pytest.mark.optin
def test_a_frozen_runner_is_replaced(roost):
    engine, runner = psutil.Process(ready(roost, "a")["pid"]), roost.titled("Runner")
    runner.suspend()
    eventually(lambda: not alive(runner) and not alive(engine) and roost.client.healthy(), 90)
    assert roost.chat("e").choices


@pytest.mark.parametrize(
    ("name", "verb"),
    [
        ("raylet", "kill"),
        pytest.param("gcs_server", "kill", marks=pytest.mark.optin),
        pytest.param("raylet", "suspend", marks=pytest.mark.optin),
        pytest.param("gcs_server", "suspend", marks=pytest.mark.optin),
    ],
)
def test_without_ray_roost_exits_with_an_error_and_leaves_nothing(tmp_path, catalogue, name, verb):
    with Roost(tmp_path, catalogue) as roost:
        ready(roost, "a")
        roost.processes()
        getattr(named(roost, name), verb)()
        assert roost.process.wait(30) == 1
        assert f"roost: Ray's {name} has died" in roost.log.read_text()
        eventually(lambda: not roost.processes(), STOP_S)


@pytest.mark.parametrize(
    "way", ["group", *(pytest.param(way, marks=pytest.mark.optin) for way in ("down", "interrupt"))]
)
def test_every_stop_ends_soon(tmp_path, catalogue, way):
    with Roost(tmp_path, catalogue) as roost:
        ready(roost, "a")
        roost.processes()
        if way == "group":
            os.killpg(roost.process.pid, signal.SIGTERM)
        else:
            for process in (roost.titled("::Controller"), named(roost, "gcs_server")):
                process.suspend()
            roost.client.down() if way == "down" else roost.process.send_signal(signal.SIGINT)
        assert roost.process.wait(STOP_S) == 0
        eventually(lambda: not roost.processes(), STOP_S)


def test_clients_are_told_of_a_stop(tmp_path):
    args = {"threads": 1, "ignore-eos": True}
    endless = {"source": str(smol_gguf()), "device": "cpu", "slots": 1, "args": args}
    with Roost(tmp_path, {"models": {"m": endless}}) as roost, ThreadPoolExecutor() as pool:
        stream = open_stream(roost, "chat", "m", max_tokens=1900)
        next(stream)
        queued = pool.submit(post, roost, chat_body("m"))
        await_instance(roost, "m", waiting=1)
        roost.process.terminate()
        assert "Roost is stopping" in error_ending(stream)["message"]
        assert "Roost is stopping" in queued.result().json["error"]["message"]
        assert roost.process.wait(STOP_S) == 0
        assert "failed" not in roost.log.read_text()
    (trace,) = roost.home.glob("traces/*.csv")
    assert trace.read_text().count(",m,") == 2


def test_serve_gives_up_if_nothing_that_was_named_can_be_served(tmp_path):
    (bad := tmp_path / "bad.gguf").write_bytes(b"not a model")
    roost = Roost(tmp_path, {"models": {}})
    ended = roost.command("serve", bad, "--port", roost.port, "--detach")
    if ended.returncode == 0:
        roost.client.down()
    assert ended.returncode == 1 and "is serving" not in ended.stdout
    assert "bad.gguf" in ended.stderr and "none of the models can be served" in ended.stderr


def test_a_start_on_a_full_disk_names_it(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a disk of its own")
    fill = 'mount -t tmpfs -o size=1m x "$ROOST_HOME"; cat /dev/zero >"$ROOST_HOME/x"; exec "$@"'
    program = [*private, "sh", "-c", fill, "sh", sys.executable, "-m", "roost"]
    roost = Roost(tmp_path, {"models": {}}, program=program)
    roost.home.mkdir()
    ended = roost.command("serve", "--port", roost.port)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert f"cannot write to {roost.home}: No space left" in ended.stderr
