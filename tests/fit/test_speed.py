"""The speed model: against published results, against a selftest, and on cards it does not know."""

from dataclasses import replace

import pandas as pd
import pytest

import roost
from benchmarks.published_speeds.figures import split
from benchmarks.published_speeds.fitting import fitted_to
from fit import plan_fit, speed
from fit.cards import NAMED_GPUS, card_of, known_name
from fit.gpu_pace import FITTED, SELFTEST_PROMPT_TOKENS
from fit.launch import Engine, Launch
from fit.planner.costs import TYPICAL_INPUT_TOKENS
from fit.planner.search import DEVICES_PRICED
from fit.snapshot import Speeds
from fit.units import GB
from placement.config.catalogue import Catalogue
from placement.hardware.file import Hardware
from placement.hardware.hypothetical import hypothetical_snapshot
from placement.hardware.named_models import named_shapes
from placement.headers import read_gguf
from serve_apps.selftest import gpu as selftest
from serve_apps.selftest.bench import BenchModel
from serve_apps.selftest.report import Trial
from tests.support.clusters import ask, cluster, gguf, node
from tests.support.standins import write_standin

LLAMA = Engine.LLAMA_CPP


def with_cards(*cards):
    view = node([24] * len(cards))
    return replace(
        view, gpus=tuple(replace(g, **card) for g, card in zip(view.gpus, cards, strict=True))
    )


@pytest.mark.parametrize(("measure", "met", "of"), [("decode", 35, 42), ("prefill", 34, 38)])
def test_the_figures_kept_out_of_the_fit_are_met_as_often_as_the_docs_say(measure, met, of):
    fitted, kept_out = split()
    assert not {figure.setup for figure in fitted} & {figure.setup for figure in kept_out}
    results = [figure.is_met for figure in kept_out if figure.measure == measure]
    assert len(results) == of and sum(results) >= met


@pytest.mark.optin
@pytest.mark.parametrize(("engine", "files"), [(LLAMA, "gguf"), (Engine.VLLM, "safetensors")])
def test_the_shipped_figures_are_the_fit_to_the_other_two_thirds(engine, files):
    figures = [figure for figure in split()[0] if figure.launch.engine is engine]
    assert fitted_to(figures) == pytest.approx(FITTED[files], rel=0.05)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("Tesla T4", "T4"),
        ("l40s", "L40S"),
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("24GB", None),
    ],
)
def test_cards_are_known_by_the_drivers_names(written, name):
    assert known_name(written) == name


def speeds_on(gpu, source="named:llama-3.1-8b"):
    hardware = {"nodes": [{"name": "a", "ram": "128GiB", "gpus": [gpu]}]}
    plan = roost.plan("m", {"models": {"m": {"source": source, "context": 4096}}}, hardware)
    return plan.prefill_tokens_per_s, plan.decode_tokens_per_s


def test_compute_sets_the_prefill_and_bandwidth_the_decode():
    def stated(bandwidth, compute):
        return speeds_on(
            {"name": "X", "memory": "48GB", "bandwidth": bandwidth, "compute": compute}
        )

    prefill, decode = stated("500GB/s", "100 TFLOPS")
    assert stated("500 GB/s", "0.2 PFLOPS") == pytest.approx((2 * prefill, decode), rel=0.1)
    assert stated("1TB/s", "100TFLOPS") == pytest.approx((prefill, 2 * decode), rel=0.1)
    small = "named:llama-3.1-8b:Q4_K_M"
    assert (
        min(b / t for b, t in zip(speeds_on("B200", small), speeds_on("T4", small), strict=True))
        > 5
    )


def test_of_two_cards_with_one_bandwidth_the_planner_takes_the_one_with_more_compute():
    # More cards than the planner prices in full, so its first, approximate ranking must know too.
    for names in (["L40"] * DEVICES_PRICED + ["L40S", "L40"], ["L40S", "L40"]):
        view = with_cards(*({"name": name, "bandwidth_bytes_s": 864 * GB} for name in names))
        [part] = plan_fit(cluster(view), ask(gguf("8b"))).placement.parts
        assert part.gpus == (f"gpu{names.index('L40S')}",)


def test_a_live_card_that_is_not_known_serves_at_the_drivers_bandwidth():
    view = with_cards(
        {"name": "NVIDIA X9000", "bandwidth_bytes_s": 2000 * GB}, {"name": "NVIDIA Y"}
    )
    assert card_of(view.gpus[0]).bandwidth_bytes_s == 2000 * GB
    assert plan_fit(cluster(view), ask(gguf("8b"))).placement.parts[0].gpus == ("gpu0",)


def test_a_simulation_refuses_a_card_that_has_only_a_size():
    config = {"models": {"m": {"source": "named:llama-3.2-1b"}}}
    hardware = {"nodes": [{"name": "a", "ram": "64GiB", "gpus": ["L4", "24GiB"]}]}
    assert roost.plan("m", config, hardware)
    with pytest.raises(roost.RoostError, match=r"GPU 1 of the node 'a' .* `bandwidth"):
        roost.simulate(config, hardware, [(0, "m", 1, 1)])


def test_what_a_selftest_timed_is_what_the_model_then_predicts(tmp_path):
    path = write_standin(selftest.PLAIN.standin, tmp_path / "m.gguf", layers=selftest.PLAIN.layers)
    with path.open("rb") as file:
        shape = read_gguf([file])
    launch = Launch(context=8192, gpu_layers=(shape.layers + 1,))
    trial = Trial(model="m", launch=launch, gpus=("L4",), prefill_tokens_s=1234, decode_tokens_s=56)
    measured = Speeds(gpus=(selftest._speed(BenchModel("m", path, shape), trial, []),))
    machine = speed.Machine(NAMED_GPUS["L4"], gpu_name="L4", speeds=((LLAMA, measured),))
    pace, tokens = speed.pace(shape, launch, machine), SELFTEST_PROMPT_TOKENS
    assert tokens == TYPICAL_INPUT_TOKENS
    assert (tokens / pace.prefill_s(tokens), 1 / pace.decode_token_s) == pytest.approx(
        (1234, 56), rel=0.01
    )


def test_speeds_in_a_recorded_trace_carry_over_to_other_models_on_that_card_alone():
    models = {"seen": "llama-3.1-8b", "other": "llama-3.2-3b"}
    config = {"models": {k: {"source": f"named:{v}", "context": 4096} for k, v in models.items()}}
    box = {"name": "a", "ram": "64GiB", "gpus": ["L40S"], "running": [{"model": "seen"}]}
    nodes = hypothetical_snapshot(
        Hardware(nodes=[box]), Catalogue(**config), lambda name: named_shapes(models[name]), ""
    ).nodes
    before = roost.Snapshot(nodes, config, 0.0)
    rows = [(at * 100, "seen", 1000 + 200 * at, 100) for at in range(8)]
    trace = roost.simulate(config, before, rows).to_frame()
    first_s = trace["ttft_s"] * pd.Series([0.1, 0.1, *[3] * 6])  # Two found their prompts cached.
    total_s = first_s + 2 * (trace["total_s"] - trace["ttft_s"])
    trace = trace.assign(first_byte_s=first_s, total_s=total_s, streamed=True, estimated=False)
    after = roost.measured_speeds(trace.assign(cold=False), before)

    def speeds(snapshot):
        plan = roost.plan("other", config, snapshot)
        return plan.prefill_tokens_per_s, plan.decode_tokens_per_s

    prefill, decode = speeds(before)
    assert speeds(after) == pytest.approx((prefill / 3, decode / 2), rel=0.05)
    added = {"name": "b", "ram": "64GiB", "gpus": ["H100"]}
    assert speeds(after.with_nodes(added)) == speeds(before.with_nodes(added))
