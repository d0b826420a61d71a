"""A model's reported problem is what blocks it now: no false refusals, and no stale warnings."""

import os
import shutil
from dataclasses import replace

import pytest

from fit.snapshot import RAM
from fit.units import GiB
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.models.store.fetching import fetch
from placement.models.store.inspection import inspect
from placement.protocol.failures import Cause, Failure
from placement.protocol.reports import Ending, Phase
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.inspection import REREAD_S, models_to_reread
from placement.scheduler.model import NodeReadings
from tests.placement.scheduler.rig import Rig, lean
from tests.support.checkpoints import write_checkpoint
from tests.support.hypothetical import large
from tests.support.machines import only
from tests.support.standins import write_standin


def barred(*sources):
    files = NodeReadings()
    for node, source in enumerate(sources):
        files.take(str(node), inspect(ModelSpec(source=str(source))), 0.0)
    return files.barred


def test_a_node_that_has_converted_a_model_is_not_barred(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))
    converted = write_checkpoint(tmp_path / "a")
    plain = shutil.copytree(converted, tmp_path / "b" / "a", copy_function=shutil.copy)
    fetch(ModelSpec(source=str(converted)), "llama.cpp")
    assert not barred(plain, converted)


def test_a_copy_is_the_same_model_and_a_fine_tune_is_not(tmp_path):
    original = write_standin("tiny", tmp_path / "m.gguf", fill=True)
    copy, tuned = (
        shutil.copyfile(original, tmp_path / name) for name in ("copy.gguf", "tuned.gguf")
    )
    with tuned.open("r+b") as file:
        file.seek(size := tuned.stat().st_size // 2)
        file.write(os.urandom(size // 4))
    assert barred(original, copy, tuned) == {"2"}


def test_status_names_a_node_whose_copy_differs_until_it_is_replaced():
    rig = Rig({"m": lean()}, nodes=["a"])
    rig.readings["b"] = {"likeness": "another"}
    rig.join("b")
    assert "not started on b, whose copy differs from that on a" in rig.model("m")["warning"]
    assert rig.model("m")["problem"] is None
    assert not list(models_to_reread(rig.cluster))
    rig.tick(REREAD_S)
    assert list(models_to_reread(rig.cluster)) == ["m"]
    rig.step(on.InspectionAsked(model="m"))
    assert rig.cluster.models["m"].files.asked_at.keys() == {"a", "b"}
    del rig.readings["b"]
    rig.read("b")
    assert rig.model("m")["warning"] is None


def test_a_damaged_copy_is_named_and_an_absent_one_is_not(tmp_path):
    sound = write_standin("tiny", tmp_path / "m.gguf", fill=True)
    (tmp_path / "cut.gguf").write_bytes(sound.read_bytes()[:-4096])
    files = NodeReadings()
    files.take("a", inspect(ModelSpec(source=str(sound))), 0.0)
    for node in ("absent", "cut"):
        with pytest.raises(ModelError) as raised:
            inspect(ModelSpec(source=str(tmp_path / f"{node}.gguf")))
        files.take(node, str(raised.value), 0.0)
    assert "not started on cut" in files.warning and "truncated" in files.warning
    assert "on absent" not in files.warning


def test_a_node_with_another_cpu_is_planned_by_its_own_reading():
    rig = Rig({"a": lean(repack=True)}, nodes=["a-small"], ram_gib=4)
    shapes = rig.cluster.models["a"].files.reading.shapes
    usual = Rig({"a": lean(repack=True)}, ram_gib=32).ask("a")
    other = {e: replace(s, input_bytes=s.input_bytes + GiB) for e, s in shapes.items()}
    rig.readings["arm"] = {"shapes": other}
    rig.join("arm", ram_gib=32)
    [part] = rig.ask("a").parts
    assert part.node == "arm" and part.claims[RAM] > usual.parts[0].claims[RAM]


def test_an_overlong_prompt_is_no_problem_of_the_model():
    rig = Rig({"a": lean()})
    assert rig.ask("a", min_context=10**6).code == "does_not_fit"
    assert rig.model("a")["problem"] is None


def test_a_problem_ends_when_the_other_program_does():
    rig = Rig({"a": lean()})
    ram = rig.reports["n"].ram
    rig.report(ram=replace(ram, free_bytes=2 * GiB))
    assert rig.ask("a").retry_after_s and "other programs" in rig.model("a")["problem"]
    rig.report(ram=ram)
    assert rig.model("a")["problem"] is None


def test_a_problem_ends_when_its_blocker_goes():
    rig = Rig({"a": lean(), "x": lean(priority=1)})
    rig.ask("x")
    assert rig.model("x")["problem"] is None
    rig.ready()
    assert rig.ask("a").code == "does_not_fit"
    assert "blocked by x" in rig.model("a")["problem"]
    rig.unload("x")
    assert rig.model("a")["problem"] is None


def test_a_model_that_can_never_fit_says_so_unasked_and_after_an_apply():
    rig = Rig({"big": large()})
    assert "can never fit" in rig.model("big")["problem"]
    rig.apply({"big": large(), "a": lean()})
    assert "can never fit" in rig.model("big")["problem"]
    rig.apply({"big": lean()})
    assert rig.model("big")["problem"] is None


def fail(rig, phase, cause):
    [instance] = rig.reports["n"].instances
    failure = Failure(cause=cause, message="it failed")
    ending = Ending(instance=instance.id, model="a", phase=phase, reason="", failure=failure)
    rig.report(instances=(), endings=(ending,))
    rig.read("n")


def test_one_crash_is_no_problem_and_a_load_that_cannot_work_is():
    rig = Rig({"a": lean()})
    rig.ask("a")
    rig.ready()
    fail(rig, Phase.READY, Cause.CRASHED)
    assert rig.model("a")["problem"] is None
    rig.ask("a")
    fail(rig, Phase.STARTING, Cause.BAD_ARGUMENT)
    rig.tick(100)
    assert "did not load" in rig.model("a")["problem"]


def test_an_idle_timeout_of_0_unloads_once_the_requests_are_done():
    rig = Rig({"a": lean(idle_timeout=0)})
    rig.ask("a")
    rig.ready(running=1)
    rig.tick()
    assert rig.model("a")["state"] == "ready"
    rig.ready(running=0, idle_s=0.1)
    rig.tick()
    assert rig.model("a")["state"] == "unloaded"


def test_an_unload_ends_a_load_for_good():
    rig = Rig({"a": lean()})
    rig.ask("a")
    rig.step(on.UnloadAsked(model="a"))
    rig.tick()
    assert rig.model("a")["state"] == "unloaded"
    [deny] = only(do.Deny, rig.out)
    assert "was unloaded" in deny.denial.message
