"""Validates a server that the user gives as a command under `engines`, and its models' keys."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from placement.config.catalogue.values import Section, resolve_path
from placement.config.quantities import Size

COMMAND_MODEL_KEYS = frozenset(
    """
    aliases context engine gpus idle_timeout max_tokens memory nodes pinned priority replicas
    slots source stop system task token_input
    """.split()  # noqa: SIM905
)
"""The keys that a command's model may set. The rest are for built-in engines, and with `args` or
`env` anyone who can call `roost apply` could make the command run any program."""
_PLACEHOLDER = re.compile(r"\{(model|name|port|context|slots)\}")
_FROM_THE_MODEL = re.compile(r"\{(?:model|name)\}")
_WHOLE_ARGUMENT = re.compile(r"(?:--?[\w.-]+=)?\{(?:model|name)\}")


class Memory(Section):
    ram: Annotated[Size, Field(gt=0)]
    gpu: Size = 0


def filled(command: Sequence[str], values: Mapping[str, object]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in command]


def check_route(path: str) -> str:
    if not re.fullmatch(r"/[!-~]*", path):
        raise ValueError("write the route's path alone, such as /health")
    return path


def _words(value: object) -> object:
    """Splits a command given as text by shell rules. No shell runs it."""
    if not isinstance(value, str):
        return value
    try:
        return shlex.split(value.replace("\\\n", " "))
    except ValueError:
        raise ValueError("a quote is not closed") from None


def _check_command(words: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    """`roost apply` can set {model} and {name} to anything, so they must never be run as code."""
    if not any("{port}" in word for word in words[1:]):
        raise ValueError("give the program and its arguments, with {port} for its port")
    program, *arguments = words
    if _PLACEHOLDER.search(program):
        raise ValueError("the program cannot be a placeholder; give its name or its path")
    for word in arguments:
        if _FROM_THE_MODEL.search(word) and not _WHOLE_ARGUMENT.fullmatch(word):
            raise ValueError(
                "{model} and {name} must each be a whole argument, or follow --OPTION=; "
                'give them to `sh -c` after its script, as "$1"'
            )
    return (str(resolve_path(program, info)) if "/" in program else program, *arguments)


EngineName = Annotated[str, AfterValidator(lambda name: name.strip().lower())]
Command = Annotated[tuple[str, ...], AfterValidator(_check_command), BeforeValidator(_words)]
