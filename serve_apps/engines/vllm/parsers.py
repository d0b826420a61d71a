"""Chooses vLLM's tool-call and reasoning parsers for a model.

A chat template shows the syntax that the model was trained to write, so it says more than the
architecture does: one architecture has chat, coding and reasoning variants with different syntaxes.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from serve_apps.engines.command_lines import Value
from serve_apps.engines.vllm.options import option_name

_OPTIONS = {
    "enable-auto-tool-choice",
    "no-enable-auto-tool-choice",
    "tool-call-parser",
    "reasoning-parser",
}


class Parsers(NamedTuple):
    tools: str | None = None
    reasoning: str | None = None

    def merged_into(self, args: Mapping[str, Value]) -> dict[str, Value]:
        """A model's `args`, with these parsers in the place of any that it names."""
        merged = {key: value for key, value in args.items() if option_name(key) not in _OPTIONS}
        if self.tools:
            merged |= {"enable-auto-tool-choice": True, "tool-call-parser": self.tools}
        if self.reasoning:
            merged["reasoning-parser"] = self.reasoning
        return merged


_BY_ARCHITECTURE = {
    "gpt_oss": Parsers("openai", "openai_gptoss"),
    "deepseek_v32": Parsers("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": Parsers("deepseek_v4", "deepseek_v4"),
    "kimi_k3": Parsers("kimi_k3", "kimi_k3"),
}
"""vLLM writes these models' prompts itself, without a template."""
_DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_TOOL_SYNTAXES = (
    ("gemma4", "<|tool_call>"),
    ("seed_oss", "<seed:tool_call>"),
    ("minimax_m2", "<minimax:tool_call>"),
    ("minimax_m3", "<mm:think>"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("deepseek_v3", _DEEPSEEK_CALLS, "```"),
    ("deepseek_v31", _DEEPSEEK_CALLS),
    ("mistral", "[TOOL_CALLS]"),
    ("lfm2", "<|tool_call_start|>"),
    ("apertus", "<|tools_prefix|>"),
    ("granite", "<|tool_call|>", "<|start_of_role|>"),
    ("olmo3", "<function_calls>", "<|im_start|>"),
    ("phi4_mini_json", "<|tool|>", "<|end|>"),
    ("llama4_pythonic", "<|header_start|>", "tools"),
    ("llama3_json", "<|start_header_id|>", '"parameters": dictionary'),
    ("glm47", "<tool_call>", "<arg_key>"),
    ("qwen3_coder", "<tool_call>", "<function="),
    ("hermes", "<tool_call>", "</tool_call>", "arguments"),
)
"""A parser, and the strings that its templates all hold. The first that matches wins."""
_REASONING_MARKS = {
    "gemma4": "<|channel>",
    "seed_oss": "<seed:think>",
    "minimax_m2": "<think>",
    "minimax_m3": "<mm:think>",
    "kimi_k2": "<think>",
    "mistral": "[THINK]",
}
"""Tool parsers with a reasoning parser of the same name, which is used if the template has this."""
_NEEDS_TOKEN = {"deepseek_v3", "deepseek_v31", "mistral", "lfm2"}
"""vLLM does not start with these unless their first string is one token. A distilled model can have
its teacher's template without its tokens."""
_THINKING_SWITCH = re.compile(r"\b(?:enable_thinking\b|(?:if|and|not) thinking\b)")
_THINKS_BY_DEFAULT = re.compile(
    r"enable_thinking is defined and (?:not enable_thinking|enable_thinking is false)"
    r"|\benable_thinking\s*\|\s*default\(true\)|\benable_thinking is defined else true"
    r"|set (?:enable_)?thinking = true",
    re.IGNORECASE,
)


def choose_parsers(folder: Path, architecture: str, args: Mapping[str, object]) -> Parsers:
    """Detect the parsers. A name in `args` overrides one, and "" disables it. Blocks."""
    args = {option_name(key): value for key, value in args.items()}
    found = _BY_ARCHITECTURE.get(architecture) or _detect(folder, args.get("chat-template"))
    tools = args.get("tool-call-parser", found.tools)
    if args.get("enable-auto-tool-choice") is False or args.get("no-enable-auto-tool-choice"):
        tools = None
    reasoning = args.get("reasoning-parser", found.reasoning)
    return Parsers(str(tools) if tools else None, str(reasoning) if reasoning else None)


def _detect(folder: Path, given: object) -> Parsers:
    settings = _settings(folder / "tokenizer_config.json")
    template = _template(folder, settings, given)
    if not template and (folder / "tekken.json").exists():
        return Parsers("mistral")
    vocabulary = _text(folder / "tokenizer.json") + _text(folder / "tokenizer_config.json")

    def is_token(text: str) -> bool:
        return any(json.dumps(text, ensure_ascii=plain) in vocabulary for plain in (False, True))

    for name, *marks in _TOOL_SYNTAXES:
        if all(mark in template for mark in marks):
            tools = name if name not in _NEEDS_TOKEN or is_token(marks[0]) else None
            break
    else:
        tools = None
        if "response_template" in settings:  # The model's makers have described its replies.
            return Parsers("hf", "hf")
    if tools in _REASONING_MARKS:
        return Parsers(tools, tools if _REASONING_MARKS[tools] in template else None)
    return Parsers(tools, _think_tag_parser(template, is_token("<think>") and is_token("</think>")))


def _think_tag_parser(template: str, has_tokens: bool) -> str | None:
    """Choose a parser for `<think>` tags, but only if the model is sure to write them.

    Such a parser treats a reply without `</think>` as all reasoning. Many templates only strip the
    tags from earlier turns, and some disable thinking by a word in the prompt, unseen by any
    parser.
    """
    opening = template.rpartition("add_generation_prompt")[2]
    is_r1 = _DEEPSEEK_CALLS in template and "</think>" in template
    if not (is_r1 or "<think>" in opening) or "/no_think" in template:
        return None
    if not _THINKING_SWITCH.search(template):
        return "deepseek_r1" if has_tokens else "qwen3"
    if _THINKS_BY_DEFAULT.search(template):
        return "qwen3"
    return "deepseek_v3" if has_tokens else None  # It waits for the request to turn thinking on.


def _template(folder: Path, settings: Mapping[str, Any], given: object) -> str:
    """Find the chat template as `transformers` does. Of several, take the one for tool use."""
    if given:
        return _text(Path(str(given))) or str(given)
    template = (
        _text(folder / "additional_chat_templates/tool_use.jinja")
        or _text(folder / "chat_template.jinja")
        or settings.get("chat_template")
        or _settings(folder / "chat_template.json").get("chat_template")
    )
    if isinstance(template, list):
        named = {str(each.get("name")): each for each in template if isinstance(each, dict)}
        template = named.get("tool_use", named.get("default", {})).get("template")
    return template if isinstance(template, str) else ""


def _settings(path: Path) -> dict[str, Any]:
    """A JSON file's object. Empty if it is missing or broken, which vLLM itself will report."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(_text(path)), dict):
            return settings
    return {}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, ValueError):
        return ""
