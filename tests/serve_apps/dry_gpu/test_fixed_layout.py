"""A layout that the user fixes, and an adapter, on a real CUDA llama-server with no card."""

from dataclasses import replace

import pytest

from tests.serve_apps.dry_gpu.test_placements import run_as_planned
from tests.support.loras import write_lora
from tests.support.standins import SHAPES

pytestmark = pytest.mark.slow


def test_fixed_layers_and_experts_run_on_the_named_card(machine, standin):
    machine.serve(m=standin("qwen3-30b-a3b", 6, gpus=[1], gpu_layers=5, cpu_moe=3))
    _, start = run_as_planned(machine, "m")
    assert (start["--gpu-layers"], start["--n-cpu-moe"]) == ("5", "3")
    assert list(machine.peaks(start["--pid"])) == [machine.nvml.uuids[1]]


def test_an_adapter_is_claimed_on_each_card_of_a_split(machine, standin, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf", 1, replace(SHAPES["llama3.1-8b"], layers=4), rank=512)
    machine.serve(m=standin("llama3.1-8b", 4, gpus=[0, 1], lora=str(lora)))
    plan, _ = run_as_planned(machine, "m")
    assert plan["shape"] == "split over 2 GPUs"
