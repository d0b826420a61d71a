"""Which `args` and `env` llama.cpp is given, and which are refused."""

import pytest

from fit.launch import Engine
from placement.config.catalogue import ModelSpec
from placement.errors import InputError
from serve_apps.engines.llama_cpp import options
from serve_apps.engines.llama_cpp.installed import wheel_program
from serve_apps.engines.registry import check_settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"args": {"ctx-size": 9}}, "args.ctx-size is refused: set `context`"),
        ({"args": {"n_gpu_layers": 9}}, "args.n_gpu_layers is refused: set `gpu_layers`"),
        ({"args": {"-ngl": 9}}, "args.-ngl is refused"),
        ({"args": {"--no-kv-offload": True}}, "args.--no-kv-offload is refused"),
        ({"args": {"tools": "all"}}, "args.tools is refused"),
        ({"args": {"log-prompts-dir": "/tmp"}}, "must hold no prompts"),
        ({"args": {"gpt-oss-20b-default": True}}, "not an option that Roost passes"),
        ({"args": {"tmep": 0.5}}, "Did you mean temp?"),
        ({"args": {"jinja": "maybe"}}, "args.jinja must be true or false"),
        ({"args": {"threads": 0}}, "args.threads must be a whole number"),
        ({"env": {"LLAMA_ARG_CTX_SIZE": "9"}}, "env.LLAMA_ARG_CTX_SIZE is refused"),
    ],
)
def test_settings_that_would_break_the_plan_are_refused_by_name(settings, message):
    with pytest.raises(InputError) as raised:
        check_settings(ModelSpec(source="m.gguf", **settings), Engine.LLAMA_CPP)
    assert message in str(raised.value)


def test_arguments_become_the_words_that_llama_cpp_expects():
    args = {
        "top_k": 5,
        "--reasoning": False,
        "jinja": False,
        "no-cache-prompt": True,
        "special": False,
        "ignore-eos": True,
        "threads": 2,
        "reverse-prompt": "--ctx-size 9; $(x)",
    }
    assert options.user_arguments(args) == [
        *("--top-k", "5", "--reasoning", "off", "--no-jinja", "--no-cache-prompt"),
        *("--ignore-eos", "--reverse-prompt", "--ctx-size 9; $(x)"),
    ]


def test_llama_cpp_has_every_listed_option_and_agrees_on_which_take_a_value():
    """An option wrongly thought to take a value would let that value through as an option."""
    usages = {}
    for line in wheel_program()._output("--help").splitlines():
        if line.startswith("-") and not line.startswith("---"):
            words = line.replace(",  ", ", ").replace(",  ", ", ").replace(",  ", ", ")
            words = " ".join(words.split(",")).split("   ")[0].split()
            names = [word for word in words if word.startswith("-")]
            usages |= dict.fromkeys(names, len(words) > len(names))
    assert [n for n in options._VALUED.split() if usages.get(f"--{n}") is not True] == []
    for name in options._SWITCHES.split():
        assert f"--{name}" in usages
    for name in options._NEGATABLE.split():
        assert {f"--{name}", f"--no-{name}"} <= usages.keys()
