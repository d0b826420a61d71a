"""The size of the KV pool."""

import pytest

from fit import describe, plan_fit
from fit.engines.vllm import vllm_kv_bytes
from fit.estimate import estimate
from fit.launch import Engine
from fit.snapshot import RAM
from fit.units import GiB
from tests.fit.planner.test_shapes import placed
from tests.support.clusters import ask, cluster, gguf, node, resident, safetensors

CONTEXT = 32768
"""4 GiB of KV for the 8B model, beside 5 of weights."""


def contexts(nodes, shapes=None, **settings):
    placement = placed(nodes, ask(shapes or gguf("8b"), CONTEXT, **settings))
    return placement.launch.pool_tokens / CONTEXT


@pytest.mark.parametrize(("others_gib", "expected"), [(0, 4), (8, 2), (12, 1), (None, 1)])
def test_a_gpus_pool_takes_only_room_that_no_other_model_could_want(others_gib, expected):
    others_bytes = others_gib and others_gib * GiB
    assert contexts([node(gpus=[24])], others_bytes=others_bytes) == expected


def test_a_larger_pool_is_claimed_and_named_in_the_plan():
    request = ask(gguf("8b"), CONTEXT, others_bytes=0)
    plan = plan_fit(cluster(node(gpus=[24])), request)
    footprint = estimate(request.shapes[Engine.LLAMA_CPP], plan.placement.launch)
    assert footprint.gpus[0].kv == 16 * GiB
    assert plan.placement.parts[0].claims == {
        "gpu0": footprint.gpus[0].total,
        RAM: footprint.host.total,
    }
    assert "a context of 32768 in a KV pool of 131072" in describe(plan)


def test_vllm_gets_every_slots_context_on_an_idle_card():
    shapes = safetensors("8b")
    launch = placed([node(gpus=[80])], ask(shapes, CONTEXT, slots=8, others_bytes=0)).launch
    assert (launch.engine, launch.context, launch.pool) == (Engine.VLLM, CONTEXT, 8 * CONTEXT)
    assert vllm_kv_bytes(shapes[Engine.VLLM], launch) > 32 * GiB


def test_in_ram_a_pool_grows_only_once_requests_have_waited_for_it():
    assert contexts([node(gpus=[])], others_bytes=0) == 1
    assert contexts([node(gpus=[])], others_bytes=0, pool_is_short=True) == 4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 2), ({"crowded": True}, 1), ({"pinned": True}, 1), ({"priority": 1}, 1)],
)
def test_idle_room_is_borrowed_only_if_an_eviction_can_take_it_back(settings, expected):
    assert contexts([node(gpus=[24])], pool_is_short=True, **settings) == expected


def test_nobody_is_evicted_for_a_pool():
    full = node(gpus=[24], residents=[resident("old", {0: 20})])
    assert contexts([full], others_bytes=0, pool_is_short=True) == 1
