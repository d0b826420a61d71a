"""A new CUDA build is tried on each kind of card, and a running Roost then starts to use it."""

import msgspec
import pytest

from fit.units import GiB
from placement.probes import Prober
from serve_apps.engines.llama_cpp import installed
from serve_apps.engines.llama_cpp.building.trial_run import try_server
from tests.support.fake_nvml import FakeNvml, card
from tests.support.llama_server_shim import write_program
from tests.support.running import Roost, eventually
from tests.support.traffic import chat_body, post

pytestmark = pytest.mark.slow


def test_a_running_roost_takes_up_a_new_build_on_each_of_its_mig_instances(
    dry_server, standin, tmp_path
):
    instances = [card(10 * GiB, prefix="MIG") for _ in range(3)]
    nvml = FakeNvml(tmp_path / "nvml", [card(80 * GiB, mig=instances)])
    chosen = [each["uuid"] for each in instances[1:]]
    env = nvml.environment({}) | {"CUDA_VISIBLE_DEVICES": ",".join(chosen)}
    with Roost(tmp_path, {"models": {"m": standin("tiny")}}, env=env) as roost:

        def node():
            return roost.client.status()["nodes"][0]

        assert [gpu["key"] for gpu in node()["gpus"]] == chosen
        assert "roost doctor --fix" in roost.log.read_text()
        refusal = post(roost, chat_body("m", max_tokens=1))
        assert "roost doctor --fix" in refusal.json["error"]["message"]

        builds = roost.home / "builds" / installed.machine_kind()
        builds.mkdir(parents=True)
        (builds / "new").symlink_to(dry_server.parent)
        record = installed.BuildRecord(version=1, folder="new", recipe="", capabilities=((8, 9),))
        (builds / "sm89.json").write_bytes(msgspec.json.encode(record))
        eventually(lambda: node()["engines"]["llama.cpp"].startswith("llama-server"), 60)
        assert post(roost, chat_body("m", max_tokens=1)).status == 200
        assert {each.gpu for each in nvml.allocations()} < set(chosen)
        assert nvml.allocations()


def test_a_new_build_is_tried_on_each_kind_of_card(dry_server, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))
    cards = [card(foreign=GiB), card(), card(name="Other"), card(name="Full", foreign=24 * GiB)]
    nvml = FakeNvml(tmp_path / "nvml", cards).install(monkeypatch)
    gpus = Prober().sample({}).gpus
    assert try_server(dry_server, gpus) is None
    assert {each.gpu for each in nvml.allocations()} == set(nvml.uuids[1:3])

    shell = f'[ "$CUDA_VISIBLE_DEVICES" != {nvml.uuids[2]} ] && exec {dry_server} "$@"'
    assert "On GPU 2" in try_server(write_program(tmp_path / "picky", shell), gpus)
