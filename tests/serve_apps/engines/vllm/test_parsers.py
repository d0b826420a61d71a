"""Which parsers vLLM is given. Each template keeps only what marks its real counterpart."""

import json

import pytest

from serve_apps.engines.vllm.parsers import Parsers, choose_parsers

JSON_CALLS = '<tool_call>\\n{"name": <function-name>, "arguments": <args>}\\n</tool_call>'
XML_CALLS = "<tool_call>\\n<function=example>\\n</function>\\n</tool_call>"
STRIPS = "{{ content.split('</think>')[-1].split('<think>')[-1] }}"
OPENS = "{% if add_generation_prompt %}assistant"
CAN_STOP = "{% if enable_thinking is defined and enable_thinking is false %}<think></think>"
CAN_START = "{% if enable_thinking is defined and enable_thinking is true %}<think>"
DEEPSEEK = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
TOKENS = ["<think>", "</think>", "[TOOL_CALLS]", DEEPSEEK]
TEMPLATES = {
    "qwen2.5": (JSON_CALLS + OPENS, "hermes", None),
    "qwen3": (JSON_CALLS + STRIPS + OPENS + CAN_STOP, "hermes", "qwen3"),
    "qwen3-instruct-2507": (JSON_CALLS + STRIPS + OPENS, "hermes", None),
    "qwen3-thinking-2507": (JSON_CALLS + STRIPS + OPENS + "<think>", "hermes", "deepseek_r1"),
    "qwen3-coder": (XML_CALLS + OPENS, "qwen3_coder", None),
    "thinks on request": (XML_CALLS + OPENS + CAN_START, "qwen3_coder", "deepseek_v3"),
    "switched in the prompt": ("/no_think" + OPENS + CAN_STOP, None, None),
    "glm": ("<tool_call><arg_key></tool_call> arguments" + OPENS + CAN_STOP, "glm47", "qwen3"),
    "llama3": ('<|start_header_id|> "parameters": dictionary of', "llama3_json", None),
    "mistral": ("[TOOL_CALLS]", "mistral", None),
    "magistral": ("[TOOL_CALLS] [THINK]", "mistral", "mistral"),
    "gemma4": ("<|tool_call> <|channel>", "gemma4", "gemma4"),
    "deepseek-r1": (DEEPSEEK + "```json" + STRIPS + OPENS, "deepseek_v3", "deepseek_r1"),
    "smollm2": ("<|im_start|>" + OPENS, None, None),
}


def model(folder, tokens=TOKENS, **settings):
    added = [{"content": token} for token in tokens]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}, ensure_ascii=False))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_template_decides(tmp_path, name):
    template, *expected = TEMPLATES[name]
    assert choose_parsers(model(tmp_path, chat_template=template), "", {}) == Parsers(*expected)


def test_a_distilled_model_gets_no_parser_that_needs_its_teachers_tokens(tmp_path):
    folder = model(tmp_path, tokens=[], chat_template=TEMPLATES["deepseek-r1"][0])
    assert choose_parsers(folder, "llama", {}) == Parsers(None, "qwen3")


def test_the_template_is_found_wherever_it_is_kept(tmp_path):
    several = [{"name": "default", "template": ""}, {"name": "tool_use", "template": JSON_CALLS}]
    assert choose_parsers(model(tmp_path, chat_template=several), "", {}).tools == "hermes"
    (tmp_path / "chat_template.jinja").write_text(f"\ufeff{XML_CALLS}\r\n")
    assert choose_parsers(tmp_path, "", {}).tools == "qwen3_coder"
    (tmp_path / "mine").write_text("<|tool_call>")
    for given in (str(tmp_path / "mine"), "{# inline #} <|tool_call>" * 400):
        assert choose_parsers(tmp_path, "", {"chat_template": given}).tools == "gemma4"


@pytest.mark.parametrize("text", ["", "[]", "{", '{"chat_template": [1, {}]}', "[" * 10**5])
def test_broken_settings_give_no_parser(tmp_path, text):
    (tmp_path / "tokenizer_config.json").write_text(text)
    assert choose_parsers(tmp_path, "", {}) == Parsers()


def test_args_replace_a_parser_or_turn_it_off(tmp_path):
    def merged(args):
        return choose_parsers(tmp_path, "gpt_oss", args).merged_into(args)

    tools = {"enable-auto-tool-choice": True, "tool-call-parser": "openai"}
    assert merged({"seed": 1}) == tools | {"seed": 1, "reasoning-parser": "openai_gptoss"}
    mine = {"tool_call_parser": "xlam", "reasoning-parser": ""}
    assert merged(mine) == tools | {"tool-call-parser": "xlam"}
    assert merged({"enable-auto-tool-choice": False}) == {"reasoning-parser": "openai_gptoss"}
