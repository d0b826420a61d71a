"""Roost's command lines, through real vLLM's argument parser, configuration and KV planner.

ROOST_TEST_VLLM names the `vllm` command of the official build, and needs no GPU for this.
ROOST_TEST_CONFIGS names a folder of models' `config.json` files, each under a name of its own.
"""

import json
import os
import subprocess
from pathlib import Path
from statistics import median

import pytest

from fit.engines.vllm import MEDIA_TOKENS, vllm_batch_tokens, vllm_kv_bytes
from fit.estimate import launch_problem
from placement.headers import read_safetensors
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.vllm import parsers
from serve_apps.engines.vllm.command import serve_arguments, serve_environment
from serve_apps.engines.vllm.installation import survey
from tests import ROOT
from tests.serve_apps.engines.vllm.test_server import vllm_order
from tests.support import fake_vllm_rules

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1800)]
PLANNER = ROOT / "tests/support/vllm_planner.py"
SIZES = [(512, 1, 1), (4096, 4, 1), (32768, 1, 1), (32768, 4, 1), (32768, 4, 4), (131072, 16, 1)]
"""The context, the slots, and the pool in contexts."""


def splits(layers):
    third = layers // 3
    yield {"gpu_layers": (layers,)}
    yield {"gpu_layers": (layers,), "kv_type": "fp8"}
    yield {"gpu_layers": (layers,), "tensor_parallel": 2}
    yield {"gpu_layers": (layers,), "tensor_parallel": 8}
    yield {"gpu_layers": (third, layers - third)}


def orders_for(config, folder):
    folder.mkdir(exist_ok=True)
    settings = json.loads(config.read_text())
    if thinker := settings.get("thinker_config"):  # A shortened config may leave this out.
        thinker.setdefault("model_type", f"{settings['model_type']}_thinker")
    (folder / "config.json").write_text(json.dumps(settings))
    shape = read_safetensors(settings, [])
    sizes = sorted({(min(context, shape.train_context), *rest) for context, *rest in SIZES})
    for split in splits(shape.layers):
        gpus = [f"{n}" for n in range(len(split["gpu_layers"]) * split.get("tensor_parallel", 1))]
        for context, slots, contexts in sizes:
            pool = contexts * context if contexts > 1 else 0
            order = vllm_order(
                gpus, folder=folder, shape=shape, context=context, slots=slots, pool=pool, **split
            )
            if not launch_problem(shape, order.placement.launch):
                yield order


def command_of(order, binary, scratch):
    chosen = parsers.choose_parsers(order.files.path, order.files.shape.architecture, {})
    env = serve_environment(order, binary, scratch, 1)
    return {
        "args": serve_arguments(order, scratch / "engine.sock", chosen),
        "env": {name: value for name, value in env.items() if name.startswith("VLLM_")},
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each order with vLLM's answer to it, and vLLM's constants."""
    binary, configs = map(os.environ.get, ("ROOST_TEST_VLLM", "ROOST_TEST_CONFIGS"))
    if not (binary and configs):
        pytest.skip("ROOST_TEST_VLLM or ROOST_TEST_CONFIGS is not set")
    binary, folder = Path(binary), tmp_path_factory.mktemp("launches")
    configs = sorted(Path(configs).glob("*.json"))
    orders = [order for config in configs for order in orders_for(config, folder / config.stem)]
    assert len({order.files.path for order in orders}) == len(configs) > 0
    ran = subprocess.run(
        [survey(binary).python, PLANNER],
        input=json.dumps([command_of(order, binary, folder) for order in orders]),
        env=engine_environment() | {"HOME": str(folder), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr[-4000:]
    *answers, constants = map(json.loads, ran.stdout.splitlines())
    print(f"{len(orders)} launches of {len(configs)} models")
    return list(zip(orders, answers, strict=True)), constants


def label(order):
    launch = order.placement.launch
    sizes = launch.context, launch.slots, launch.pool, launch.kv_type
    return f"{order.files.path.name} {sizes} {launch.gpu_layers} x {launch.tensor_parallel}"


def test_no_launch_is_refused(run):
    assert {label(order): answer["error"] for order, answer in run[0] if "error" in answer} == {}


def test_one_long_request_gets_little_more_than_it_needs(run):
    """A checkpoint that asks for an 8-bit cache gets one, and so has room for twice the tokens."""
    spare = {}
    for order, answer in run[0]:
        shape, launch = order.files.shape, order.placement.launch
        alone = (launch.context, launch.slots) == (32768, 1)
        if alone and shape.known and shape.quantization != "modelopt" and shape.causal:
            spare[label(order)] = vllm_kv_bytes(shape, launch) / answer["needed_bytes"]
    print(
        f"planned over needed: median {median(spare.values()):.3f}, most {max(spare.values()):.3f}"
    )
    assert median(spare.values()) < 1.02
    # Recurrent state is planned at 32 bits, and some models keep it in 16.
    assert {name: ratio for name, ratio in spare.items() if ratio > 1.35} == {}


def test_the_fake_asks_for_what_the_real_one_does(run):
    answered, constants = run
    differing = {}
    for order, answer in answered:
        shape, launch = order.files.shape, order.placement.launch
        if shape.known and shape.quantization != "modelopt":
            fake = fake_vllm_rules.needed_kv_bytes(
                json.loads((order.files.path / "config.json").read_text()),
                context=launch.context,
                batch=vllm_batch_tokens(shape, launch),
                stages=launch.gpu_layers,
                ranks=launch.tensor_parallel,
                kv_type=launch.kv_type,
            )
            real = answer["needed_bytes"]
            if fake > real or (fake < real and not shape.before[-1].state_layers):
                differing[label(order)] = fake, real
    assert differing == {}
    assert constants["media_tokens"] == fake_vllm_rules.MEDIA_TOKENS == MEDIA_TOKENS


def test_it_has_every_parser_that_roost_names(run):
    fixed = [*parsers._BY_ARCHITECTURE.values(), ("hf", "hf")]
    tools = {name for name, *_ in (*fixed, *parsers._TOOL_SYNTAXES)}
    reasoning = {name for _, name in fixed} | {*parsers._REASONING_MARKS}
    assert tools <= set(run[1]["tool_parsers"])
    assert reasoning | {"qwen3", "deepseek_r1"} <= set(run[1]["reasoning_parsers"])
