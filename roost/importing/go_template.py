"""Translates Ollama's chat templates, which are Go's, into Jinja for llama.cpp.

Only templates for plain conversations are translated. One that deals with tools or thinking is
refused, because llama.cpp parses tool calls according to the model's own template.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_NESTING = 32

_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?((?:{_STRING}|[^\"`{{}}])*?)(\s-)?\}}\}}")
_WORD = re.compile(rf"{_STRING}|:=|[(),=|]|[^\s(),=|:]+|:")
_OPERATORS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or"}
_ROOT_FIELDS = {
    "System": "go.system",
    "Messages": "go.messages",
    "Prompt": "go.prompt",
    "Response": "go.response",
    "Suffix": '""',
}
_MESSAGE_FIELDS = {"Role": "role", "Content": "content"}

_MERGED = """\
{#- Translated from an Ollama template by `roost import`. -#}
{%- set go = namespace(system="", prompt="", response="", messages=[]) -%}
{%- for m in messages -%}
{%- set text = m.content or "" -%}
{%- if m.role == "system" -%}
{%- set go.system = go.system + ("\\n\\n" if go.system else "") + text -%}
{%- endif -%}
{%- if go.messages and go.messages[-1].role == m.role -%}
{%- set text = go.messages[-1].content + "\\n\\n" + text -%}
{%- set go.messages = go.messages[:-1] -%}
{%- endif -%}
{%- set go.messages = go.messages + [{"role": m.role, "content": text}] -%}
{%- endfor -%}
"""
"""Begins every translation. Like Ollama, it joins system prompts and merges same-role messages."""
_TURNS = """\
{%- set go.system = "" -%}
{%- for m in go.messages -%}
{%- if (m.role == "system" and go.prompt) or (m.role in ["system", "user"] and go.response) -%}
TURN
{%- set go.system = "" -%}{%- set go.prompt = "" -%}{%- set go.response = "" -%}
{%- endif -%}
{%- if m.role == "system" -%}{%- set go.system = m.content -%}
{%- elif m.role == "user" -%}{%- set go.prompt = m.content -%}
{%- elif m.role == "assistant" -%}{%- set go.response = m.content -%}
{%- endif -%}
{%- endfor -%}
"""
"""Repeats a template that has no `.Messages`, and so describes one turn, for each earlier turn."""


class Untranslatable(Exception):
    """Its message names the construct that cannot be translated."""


def to_jinja(template: str) -> str:
    if ".Messages" in template:
        return _MERGED + _Translator().translate(template)
    template += "" if ".Response" in template else "{{ .Response }}"
    # The last turn stops at `.Response`, where the model is to go on.
    turn, last = _Translator().translate(template), _Translator().translate(template, ".Response")
    return _MERGED + _TURNS.replace("TURN\n", turn) + last


@dataclass
class _Block:
    end: str
    """The Jinja that closes it."""
    dot: str | None
    """The message that `.` stands for; None at the top."""
    variables: dict[str, str] = field(default_factory=dict)


class _Translator:
    def __init__(self) -> None:
        self._blocks = [_Block("", None)]
        self._declared = 0

    def translate(self, template: str, until: str | None = None) -> str:
        lines = []
        for text, action in _pieces(template):
            lines += [f"{{{{- {_literal(text)} -}}}}"] if text else []
            if words := [] if action.startswith("/*") else _WORD.findall(action):
                lines.append(self._action(words))
            if until and until in action:
                lines += [_tag(block.end) for block in reversed(self._blocks[1:])]
                break
        else:
            if self._blocks[1:]:
                raise Untranslatable("a block with no end")
        return "".join(f"{line}\n" for line in lines)

    def _action(self, words: list[str]) -> str:
        match words:
            case ["if", *condition]:
                self._open("endif", self._blocks[-1].dot)
                return _tag(f"if {self._command(condition)}")
            case ["else", *rest] if self._blocks[-1].end == "endif" and rest[:1] in ([], ["if"]):
                return _tag(f"elif {self._command(rest[1:])}" if rest else "else")
            case ["end"] if self._blocks[1:]:
                return _tag(self._blocks.pop().end)
            case ["continue" | "break" as word]:
                return _tag(word)
            case ["range", *rest]:
                return self._range(rest)
            case [name, ":=", *command]:
                value = self._command(command)
                return _tag(f"set {self._declare(name)} = {value}")
            case [name, "=", *command]:
                return _tag(f"set {self._variable(name)} = {self._command(command)}")
        return f"{{{{- {self._command(words)} -}}}}"

    def _range(self, words: list[str]) -> str:
        at = words.index(":=") + 1 if ":=" in words else 0
        items, item = self._command(words[at:]), f"message{len(self._blocks)}"
        self._open("endfor", item)
        values = zip(reversed(words[:at:2]), (item, "loop.index0"), strict=False)
        named = (_tag(f"set {self._declare(name)} = {value}") for name, value in values)
        return "".join([_tag(f"for {item} in {items}"), *named])

    def _open(self, end: str, dot: str | None) -> None:
        if len(self._blocks) > MAX_NESTING:
            raise Untranslatable(f"more than {MAX_NESTING} levels of blocks")
        self._blocks.append(_Block(end, dot))

    def _declare(self, name: str) -> str:
        """Variables go in a namespace, because Jinja forgets a plain one that a loop sets."""
        self._declared += 1
        self._blocks[-1].variables[name] = f"go.variable{self._declared}"
        return self._blocks[-1].variables[name]

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise Untranslatable(name)

    def _command(self, words: list[str]) -> str:
        """Translates a Go expression, innermost parentheses first."""
        levels: list[list[str]] = [[]]
        for word in words:
            if word == "(" and len(levels) < MAX_NESTING:
                levels.append([])
            elif word == ")" and levels[1:]:
                inner = levels.pop()
                levels[-1].append(_call(inner))
            else:
                levels[-1].append(word if word.isalpha() and not levels[-1] else self._value(word))
        if levels[1:]:
            raise Untranslatable("a parenthesis with no end")
        return _call(levels[0])

    def _value(self, word: str) -> str:
        if re.fullmatch(r"true|false|0|[1-9][0-9]*", word):
            return word
        if re.fullmatch(_STRING, word):
            try:
                return _literal(word[1:-1] if word[0] == "`" else json.loads(word))
            except ValueError:
                raise Untranslatable(word) from None
        base, dot, name = word.partition(".")
        if base not in ("", "$"):
            owner: str | None = self._variable(base)
        else:
            owner = None if base else self._blocks[-1].dot
        if owner and not dot:
            return owner
        if name not in (_MESSAGE_FIELDS if owner else _ROOT_FIELDS):
            raise Untranslatable(word)
        return f"{owner}.{_MESSAGE_FIELDS[name]}" if owner else _ROOT_FIELDS[name]


def _call(words: list[str]) -> str:
    match words:
        case [value] if not value.isalpha() or value in ("true", "false"):
            return value
        case ["eq", left, *others] if others:
            return f"({' or '.join(f'{left} == {other}' for other in others)})"
        case [name, *values] if name in _OPERATORS and values[1:]:
            return f"({f' {_OPERATORS[name]} '.join(values)})"
        case ["not", value]:
            return f"(not {value})"
        case ["len", value]:
            return f"({value} | length)"
        case ["slice", value, start, *stop] if len(stop) < 2:
            return f"{value}[{start}:{''.join(stop)}]"
        case ["printf", form, *values] if form.count("%") == form.count("%s") == len(values):
            return "(" + form.replace("%s", '" + %s + "') % tuple(values) + ")"
    raise Untranslatable(words[0] if words else "an empty action")


def _pieces(template: str) -> Iterator[tuple[str, str]]:
    """Each `{{ action }}` with the text before it, trimmed as `{{-` and `-}}` ask."""
    at, trim = 0, False
    while True:
        start = template.find("{{", at)
        text = template[at : start if start >= 0 else None].lstrip(" \t\r\n" if trim else "")
        if start < 0:
            yield text, ""
            return
        if (action := _ACTION.match(template, start)) is None:
            raise Untranslatable("an action with no end")
        yield text.rstrip(" \t\r\n" if action[1] else ""), action[2].strip()
        at, trim = action.end(), bool(action[3])


def _literal(text: str) -> str:
    if re.search(r"[\x00-\x08\x0b\x0e-\x1f]", text):
        raise Untranslatable("a control character")
    return json.dumps(text, ensure_ascii=False)


def _tag(statement: str) -> str:
    return f"{{%- {statement} -%}}"
