"""A measurement belongs to its setup, expires, and never alone refuses a model."""

import asyncio
import json
import time
from dataclasses import asdict, replace

import pytest

from fit.launch import Engine, Measured
from fit.snapshot import RAM
from fit.units import GiB
from placement.scheduler import events as on
from placement.storage.measurements import load_measurements, save_measurements
from tests.placement.scheduler.rig import Rig, lean
from tests.support.machines import ENGINES

HOUR_S, DAY_S = 3600, 86400


def claim(placement):
    return placement.parts[0].claims[RAM]


def measured_once(host_gib, bloated=False, **node):
    """A rig whose model `a` has run, and what it claimed on its estimate."""
    rig = Rig({"a": lean()}, **node)
    estimated = claim(rig.ask("a"))
    rig.ready(measured=Measured(host_bytes=host_gib * GiB, start_s=77.0), bloated=bloated)
    rig.unload("a")
    return rig, estimated


def test_a_measurement_serves_the_same_setup():
    rig, estimated = measured_once(7)
    again = Rig({"renamed": lean(priority=1)}, measurements=rig.cluster.measurements).ask("renamed")
    assert estimated < claim(again) == 7 * GiB and again.start_s == 77.0


@pytest.mark.parametrize(
    ("keys", "node"),
    [
        ({"args": {"swa-full": True}}, {}),
        ({"env": {"MALLOC_ARENA_MAX": "1"}}, {}),
        ({}, {"engines": {Engine.LLAMA_CPP: replace(ENGINES[Engine.LLAMA_CPP], build="later")}}),
        ({}, {"cores": 64}),
        ({}, {"ram_gib": 16}),
    ],
    ids=["args", "env", "build", "cores", "ram"],
)
def test_a_measurement_serves_no_other_setup(keys, node):
    rig, estimated = measured_once(7)
    other = Rig({"a": lean(**keys)}, measurements=rig.cluster.measurements, **node).ask("a")
    assert claim(other) == estimated and other.start_s != 77.0


def test_in_a_mixed_cluster_each_node_is_judged_by_its_own_figures():
    rig, estimated = measured_once(7)
    rig.join("other", cores=2)
    placement = rig.ask("a")
    assert (placement.parts[0].node, claim(placement)) == ("other", estimated)
    rig.unload("a")
    rig.step(on.NodeLeft(node="other"))
    assert claim(rig.ask("a")) == 7 * GiB


def test_a_spike_past_all_room_refuses_nothing():
    rig, estimated = measured_once(30, bloated=True)
    assert rig.model("a")["problem"] is None
    assert claim(rig.ask("a")) == estimated


def test_a_measurement_does_not_let_a_pinned_model_block_it():
    rig, estimated = measured_once(12, ram_gib=16)
    rig.apply({"a": lean(), "pin": lean(pinned=True, args={"threads": 1})})
    rig.ready()
    assert claim(rig.ask("a")) == estimated


@pytest.mark.parametrize(("bloated", "life_s"), [(True, HOUR_S), (False, DAY_S)])
def test_a_peak_expires(bloated, life_s):
    rig, estimated = measured_once(8, bloated)
    rig.tick(life_s - 1)
    assert claim(rig.ask("a")) == 8 * GiB
    rig.unload("a")
    rig.tick(2)
    assert claim(rig.ask("a")) == estimated


def test_figures_go_on_ageing_in_the_file(tmp_path, monkeypatch):
    rig, estimated = measured_once(8)
    path, now = tmp_path / "measurements.json", time.time()
    asyncio.run(save_measurements(rig.cluster.measurements, path))

    def after(days):
        monkeypatch.setattr(time, "time", lambda: now + days * DAY_S)
        placement = Rig({"a": lean()}, measurements=load_measurements(path)).ask("a")
        return claim(placement), placement.start_s == 77.0

    assert [after(0.5), after(2), after(31)] == [
        (8 * GiB, True),
        (estimated, True),
        (estimated, False),
    ]


def test_a_version_1_file_gives_its_start_times_and_none_of_its_sizes(tmp_path):
    fresh = Rig({"a": lean()}).ask("a")
    keys = "engine context slots kv_type flash_attn ubatch gpu_layers cpu_devices cpu_moe"
    keys += " tensor_parallel cpu_offload_bytes repack prompt_cache_bytes"
    launch = {key: asdict(fresh.launch)[key] for key in keys.split()}
    figures = {"gpu_bytes": None, "host_bytes": 8 * GiB, "parked_gpu_bytes": []}
    figures |= {"parked_host_bytes": 1, "start_s": 77.0, "wake_s": 9.0, "park_s": 9.0}
    path, warnings = tmp_path / "measurements.json", []
    path.write_text(json.dumps({"version": 1, "launches": [["f", launch, figures]]}))

    for _ in ("as it was", "as migrated"):
        measurements = load_measurements(path, warnings.append)
        placement = Rig({"a": lean()}, measurements=measurements).ask("a")
        assert placement == replace(fresh, start_s=77.0)
        asyncio.run(save_measurements(measurements, path))
    assert json.loads(path.read_text())["version"] == 2
    assert not warnings and list(tmp_path.iterdir()) == [path]
