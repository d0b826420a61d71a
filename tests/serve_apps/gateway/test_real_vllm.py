"""The clients' tests that hold on every engine, on the real vLLM that ROOST_TEST_VLLM names."""

import os
from pathlib import Path

import pytest

from serve_apps import apis
from tests.serve_apps.gateway import test_fields as fields
from tests.serve_apps.gateway import test_official_clients as clients
from tests.support.models import CROSS_ENCODER, MINILM, safetensors_folder
from tests.support.running import Roost
from tests.support.traffic import anthropic_client, files_with_canary

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def roost(tmp_path_factory):
    if not (binary := os.environ.get("ROOST_TEST_VLLM")):
        pytest.skip("ROOST_TEST_VLLM is not set")
    folder, eager = tmp_path_factory.mktemp("vllm"), {"enforce-eager": True}
    template = {"chat-template": str(Path(__file__).with_name("tools.jinja"))}
    chat = {"source": str(safetensors_folder()), "context": 2048, "args": eager | template}
    models = {
        "chat": chat,
        "never": chat,  # For requests that must be refused before a load.
        "embed": {"source": str(safetensors_folder(MINILM)), "args": eager},
        "rank": {"source": str(safetensors_folder(CROSS_ENCODER)), "args": eager},
    }
    catalogue = {
        "engines": {"vllm": {"binary": binary}},
        "models": {name: keys | {"engine": "vllm"} for name, keys in models.items()},
    }
    with Roost(folder, catalogue) as running:
        yield running
    assert files_with_canary(folder) == []


@pytest.fixture(scope="module")
def claude(roost):
    with anthropic_client(roost) as client:
        yield client


test_streamed_call = clients.test_a_streamed_tool_call_assembles
test_schema = clients.test_a_json_schema_is_obeyed
test_schema_cut_off = clients.test_output_cut_off_under_a_schema_ends_with_length
test_usage = clients.test_usage_comes_at_the_end_of_a_stream
test_responses = clients.test_responses
test_messages = clients.test_messages
test_logprobs = fields.test_logprobs_come_in_each_routes_own_shape
test_allowed_tools = fields.test_allowed_tools_are_the_only_ones_offered
test_stop_sequence = fields.test_a_stop_sequence_is_given_as_the_reason
test_blocks = fields.test_what_anthropics_blocks_hold_reaches_the_model
test_pooling_dimensions = fields.test_dimensions_shortens_each_vector
test_pooling_batches = fields.test_more_inputs_than_a_batch_come_back_as_one_reply
test_pooling_too_long = clients.test_a_text_too_long_to_embed_is_refused_and_not_cut
test_pooling_rerank = clients.test_rerank

HINTS = {
    "metadata": {"user_id": "a"},
    "store": True,
    "service_tier": "auto",
    "max_tool_calls": 1,
    "prompt_cache_retention": "24h",
    "prompt_cache_key": "a",
    "safety_identifier": "a",
    "user": "a",
    "cache_control": {"type": "ephemeral"},
}


@pytest.mark.parametrize("api", [apis.CHAT, apis.COMPLETIONS, apis.RESPONSES, apis.MESSAGES])
def test_hints_and_a_limit_past_the_context_change_nothing(roost, api):
    plain = fields.said(fields.ask(roost, api, "chat"))
    hints = {name: HINTS[name] for name in fields.names(fields.HINTS, api) if name in HINTS}
    assert fields.said(fields.ask(roost, api, "chat", **hints)) == plain
    stop = {"stop": ["a", "e"], "stop_sequences": ["a", "e"], api.output_limits[0]: 32000}
    fields.ask(roost, api, "chat", **stop)


@pytest.mark.parametrize(
    "thinking",
    [{"type": "adaptive"}, {"type": "disabled"}, {"type": "enabled", "budget_tokens": 9000}],
)
def test_thinking_reaches_the_template_and_is_not_refused(roost, thinking):
    more = {"thinking": thinking, "max_tokens": 32000, "stop_sequences": ["a"]}
    fields.ask(roost, apis.MESSAGES, "chat", **more)
    shown = [{"role": "user", "content": "SHOW"}]
    told = fields.refusal(roost, apis.MESSAGES, "chat", messages=shown, **more)
    assert f"thinking={thinking['type'] != 'disabled'}" in told
