"""Each way of placing a model, on a real CUDA llama-server with a stand-in for the driver."""

import contextlib
import os
import signal

import psutil
import pytest

from fit.snapshot import RAM
from fit.units import GiB, MiB
from tests.serve_apps.runner.test_returning import HISTORY, reused
from tests.support.running import alive, eventually
from tests.support.standins import write_projector
from tests.support.traffic import PROMPT, await_instance, chat_body, post, ready, send

pytestmark = pytest.mark.slow

TOLERANCE_BYTES = 100 * MiB
LONG = PROMPT * 20
"""More than a batch, as a stand-in's tokens are bytes."""


@pytest.fixture(scope="module")
def dense(standin):
    """It takes about 2.1 GiB of a card."""
    return standin("llama3.1-8b", 10)


def planned(roost, model):
    """The plan, and its claim on each device: a card's index, or None for RAM."""
    plan = roost.client.plan(model)
    return plan, {device["gpu"]: device["bytes"] for device in plan["devices"]}


def run_as_planned(machine, model):
    """Its plan and its options, once it has answered within the plan's claims."""
    plan, claims = planned(machine.roost, model)
    assert post(machine.roost, chat_body(model, LONG, max_tokens=2)).status == 200
    (start,) = machine.starts()
    held = {machine.nvml.uuids.index(gpu): n for gpu, n in machine.peaks(start["--pid"]).items()}
    del claims[None]
    assert held == pytest.approx(claims, abs=TOLERANCE_BYTES)
    assert machine.refusals() == []
    return plan, start


def test_models_go_to_the_cards_that_have_room_by_uuid(machine, dense):
    roost = machine.serve((4, 4), a=dense, b=dense)
    used = []
    for name in "ab":
        header = post(roost, chat_body(name, max_tokens=1)).getheader("x-roost-placement")
        used += machine.peaks(machine.starts()[-1]["--pid"])
        assert f"/{used[-1]};" in header
    assert sorted(used) == sorted(machine.nvml.uuids)
    assert len(roost.instances(state="ready")) == 2


def test_two_models_swap_on_a_full_card_and_both_keep_their_prompts(machine, dense):
    whole = dense | {"offload": "never"}
    roost = machine.serve((3, 0), a=whole, b=whole | {"kv_type": "bf16"})
    assert [reused(roost, name) for name in "abab"] == [0, 0, len(HISTORY) - 1, len(HISTORY) - 1]
    assert [start["--alias"] for start in machine.starts()] == list("abab")
    assert machine.refusals() == []


def test_a_model_too_large_for_one_card_is_split_by_each_cards_room(machine, dense):
    machine.serve((1.5, 2.4), m=dense | {"offload": "never"})
    _, start = run_as_planned(machine, "m")
    layers = dict(zip(start["--gpus"].split(","), start["--tensor-split"].split(","), strict=True))
    first, second = (int(layers[uuid]) for uuid in machine.nvml.uuids)
    assert first + second == 11 and first < second


def test_layers_are_offloaded_as_planned(machine, standin):
    machine.serve((1.3, 0), m=standin("llama3.2-1b", 8, offload="eager", context=16384))
    plan, start = run_as_planned(machine, "m")
    assert 0 < int(start["--gpu-layers"]) == plan["gpu_layers"] < 9
    assert "--n-cpu-moe" not in start


def test_experts_are_offloaded_as_planned(machine, standin):
    machine.serve((2, 0), m=standin("qwen3-30b-a3b", 4, offload="eager"))
    plan, start = run_as_planned(machine, "m")
    assert (int(start["--n-cpu-moe"]), start["--gpu-layers"]) == (plan["cpu_moe"], "5")


def test_what_an_image_takes_is_claimed_before_the_first_one_comes(machine, standin, tmp_path):
    projector = str(write_projector(tmp_path / "projector.gguf", text_width=3840))
    roost = machine.serve(m=standin("gemma3-12b", 2, projector=projector))
    roost.client.load("m")
    instance = await_instance(roost, "m", state="ready")
    ((gpu, at_ready),) = machine.peaks(instance["pid"]).items()
    pixel = "data:image/x-portable-graymap;base64,UDUgMSAxIDI1NQoA"
    content = [{"type": "image_url", "image_url": {"url": pixel}}, {"type": "text", "text": LONG}]
    assert post(roost, chat_body("m", content, max_tokens=2)).status == 200
    assert machine.peaks(instance["pid"])[gpu] <= at_ready + 8 * MiB
    assert at_ready <= instance["claims"][gpu]


def test_when_another_program_takes_vram_the_idle_model_goes_and_the_busy_one_stays(machine, dense):
    roost = machine.serve((6, 0), idle=dense, busy=dense)
    pid, idle = ready(roost, "busy")["pid"], psutil.Process(ready(roost, "idle")["pid"])
    os.kill(pid, signal.SIGSTOP)  # With nothing to compute, it is never busy for long.
    with contextlib.closing(send(roost, chat_body("busy", max_tokens=2))) as connection:
        await_instance(roost, "busy", running=1)
        machine.nvml.book(os.getpid(), {machine.nvml.uuids[0]: machine.gpus()[0]["free"]})
        try:
            eventually(lambda: not alive(idle) and "running out" in machine.decisions())
        finally:
            machine.nvml.book(os.getpid(), {})
        os.kill(pid, signal.SIGCONT)
        assert connection.getresponse().status == 200
    assert ready(roost, "busy")["pid"] == pid


def test_a_load_that_runs_out_of_memory_is_planned_again(machine, dense):
    roost = machine.serve((4, 0), m=dense)
    machine.gate.touch()
    with contextlib.closing(send(roost, chat_body("m", max_tokens=1))) as connection:
        eventually(machine.starts)
        for index, free_gib in enumerate((1, 4)):
            machine.nvml.set_card(index, foreign=(24 - free_gib) * GiB)
        machine.gate.unlink()
        assert connection.getresponse().status == 200
    assert [start["--gpus"] for start in machine.starts()] == machine.nvml.uuids
    assert machine.refusals() and "ran out of GPU memory" in machine.decisions()


@pytest.mark.parametrize(
    ("shape", "layers"),
    [("llama3.1-8b", 24), pytest.param("llama3.3-70b", None, marks=pytest.mark.optin)],
)
def test_weights_on_their_way_to_a_card_are_not_claimed_as_ram(machine, standin, shape, layers):
    """The larger has 40 GB, and the claim would not fit a host that has less."""
    roost = machine.serve(m=standin(shape, layers, prompt_cache=0))
    _, claims = planned(roost, "m")
    pid = ready(roost, "m")["pid"]
    assert roost.instances("m")[0]["claims"][RAM] <= claims[None] + TOLERANCE_BYTES < 2 * GiB
    assert ready(roost, "m")["pid"] == pid
    roost.client.unload("m")
    eventually(lambda: not roost.instances())
    assert planned(roost, "m")[1][None] <= claims[None] + TOLERANCE_BYTES
