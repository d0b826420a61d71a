"""Shared parsing for `roost import`, which turns an engine's command line into a model's keys."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from placement.config.catalogue.source import anchored
from placement.errors import InputError

ALL_LAYERS = 99
"""By convention, `-ngl 99` or more means every layer."""
NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")

Value = str | int | float | bool
Entry = dict[str, Any]
"""A model's keys, as models.yaml has them. None stands for a key that is not set."""
Note = Callable[[str], None]
CommandReader = Callable[[list[str], Path, Note], Entry | None]
"""Takes a command, the base folder of its relative paths, and a callback for what is left out.

Returns None for another program's command, and raises `InputError` if no model is named. Options
that have no key in models.yaml all stay in `args`, even those that the engine would refuse.
"""


def options(words: list[str], note: Note) -> Iterator[tuple[str, Value]]:
    """Yield each option's name and its value, or True. Notes omit values, which may be secrets."""
    starts = [at for at, word in enumerate(words) if re.match(r"--?[A-Za-z]", word)]
    seen = set()
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        name, *values = *words[start].lstrip("-").split("=", 1), *words[start + 1 : end]
        name = name.replace("_", "-")
        if values[1:]:
            note(f"the option {name} is left out: it has several values")
            continue
        if name in seen:
            note(f"only the last of its {name} options is used")
        seen.add(name)
        yield name, typed(values[0]) if values else True


def typed(word: str) -> Value:
    if match := NUMBER.fullmatch(word):
        return float(word) if match[1] else int(word)
    return word


def positive(value: Value) -> Value | None:
    """The value, or None for 0 and -1, which servers take to mean "choose for me"."""
    return None if value in (0, -1) else value


def full_path(value: Value, folder: Path) -> str:
    try:
        return str(anchored(Path(str(value)), folder))
    except ValueError as error:
        raise InputError(str(error)) from None


def layers_on_gpu(count: object) -> Entry:
    """The keys for a number of layers on GPUs. Asking for all of them leaves it to the planner."""
    if count == 0:
        return {"device": "cpu"}
    return {"gpu_layers": count} if isinstance(count, int) and 0 < count < ALL_LAYERS else {}
