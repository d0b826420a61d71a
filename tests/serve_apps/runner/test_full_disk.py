"""Roost's home and its downloads on a small disk of their own, which then fills up."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from fit.units import MiB
from tests.support.checkpoints import write_checkpoint
from tests.support.running import Roost, eventually
from tests.support.traffic import apply, await_instance, chat_body, post, ready

pytestmark = pytest.mark.slow

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def test_a_full_disk_is_named_loses_nothing_and_evicts_nothing(tmp_path, tiny, hub):
    if subprocess.run([*PRIVATE_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a disk of its own")
    home = tmp_path / "home"
    home.mkdir()
    mount = ["sh", "-c", 'mount -t tmpfs -o size=128m roost "$ROOST_HOME" && exec "$@"', "sh"]
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(home / "hf"), "HF_HUB_OFFLINE": "0"}
    models = {"resident": tiny, "local": tiny | {"context": 1024}}
    program = [*PRIVATE_MOUNTS, *mount, sys.executable, "-m", "roost"]
    with Roost(tmp_path, {"models": models}, env=env, program=program) as roost:
        roost.home = home = Path(f"/proc/{roost.process.pid}/root{home}")
        pid = ready(roost, "resident")["pid"]
        eventually((home / "measurements.json").exists)
        with contextlib.suppress(OSError), (home / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(MiB)):
                pass

        hub.repos["org/full"] = {"m.gguf": Path(tiny["source"]).read_bytes()}
        models["remote"] = tiny | {"source": "hf://org/full"}
        models["converted"] = tiny | {"source": str(write_checkpoint(tmp_path / "checkpoint"))}
        apply(roost, {"models": models})
        for name in ("remote", "converted"):
            error = post(roost, chat_body(name)).json["error"]
            assert error["code"] == "load_failed"
            assert "disk" in error["message"] or "No space" in error["message"]
        ready(roost, "local")
        await_instance(roost, "resident", state="ready", pid=pid)
        eventually(lambda: "measurements.json was not updated" in roost.log.read_text())
        assert json.loads((home / "measurements.json").read_text())["launches"]

        (home / "filler").unlink()
        for name in ("remote", "converted"):
            body = {"model": name}
            eventually(lambda: post(roost, body, "/roost/load").status == 200)  # noqa: B023
