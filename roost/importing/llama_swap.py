"""Reads a llama-swap config, in which each model is a command line. It runs none of them."""

import os
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fit.launch import Engine
from placement.config.catalogue import ModelSpec
from placement.config.yaml_file import load_yaml
from placement.errors import InputError
from roost.importing.imported import MAX_MODELS, Imported
from roost.importing.other_servers import as_command
from serve_apps.engines.command_lines import Entry, Note
from serve_apps.engines.registry import COMMAND_READERS, check_settings

MAX_COMMAND_CHARS = 65_536
"""With its macros expanded."""
MAX_MACRO_DEPTH = 32

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_MOOT = re.compile(r"healthCheckTimeout|startPort|log[A-Z]\w+|proxy|unloadTimeout")
"""Settings of work that Roost does in its own way."""
_ADVICE = {
    "apiKeys": "give each user a key with `roost keys add`",
    "hooks": "set `pinned: true` to load a model at the start",
    "filters": "set `args` for a model's sampling, or use a profile to fix it",
    "peers": "other machines can join as a Ray cluster",
    "concurrencyLimit": "requests past a model's `slots` wait their turn",
}
_SWAPPING = "Roost decides by their memory which models run together"


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow")


class _Model(_Section):
    cmd: str = ""
    macros: dict[str, str] = Field(default_factory=dict)
    aliases: list[str] = Field(default_factory=list)
    env: list[str] = Field(default_factory=list)
    ttl: int | str = -1
    health: str | None = Field(None, alias="checkEndpoint")


class _Config(_Section):
    models: dict[str, _Model]
    macros: dict[str, str] = Field(default_factory=dict)
    global_ttl: int = Field(0, alias="globalTTL")


def read_config(path: Path) -> Imported:
    config, imported = load_yaml(path, _Config), Imported()
    if len(config.models) > MAX_MODELS:
        raise InputError(f"{path} lists more than the limit of {MAX_MODELS:,} models")
    if not any(model.cmd for model in config.models.values()):
        raise InputError(f"{path} is not a llama-swap config: no model in it has a `cmd`")
    reader = _Reader(config, path.absolute().parent, imported)
    for name, model in config.models.items():
        try:
            imported.add(name, reader.entry(name, model))
        except InputError as error:
            imported.note(name, f"not imported: {error}")
    reader.name_programs()
    _note_others(None, config, imported)
    return imported


class _Reader:
    def __init__(self, config: _Config, folder: Path, imported: Imported) -> None:
        self._config, self._folder, self._imported = config, folder, imported
        self._persistent = _persistent(config.model_extra or {})
        self._programs: dict[Engine, set[str]] = {}

    def entry(self, name: str, model: _Model) -> Entry:
        note = partial(self._imported.note, name)
        macros = self._config.macros | model.macros | {"MODEL_ID": name, "PORT": "{port}"}
        command, variables = _words(_expanded(_without_comments(model.cmd), macros)), {}
        for variable, _, value in (line.partition("=") for line in model.env):
            if "${env." in value:
                note(f"env.{variable} is left out, so that no secret is written to the file")
            else:
                variables[variable] = _expanded(value, macros)
        devices = _devices(variables.pop("CUDA_VISIBLE_DEVICES", None))
        if entry := self._built_in(command, variables, note):
            entry |= {} if entry.get("device") == "cpu" else devices
        else:
            health = model.health if model.health != "none" else None
            settings, entry = as_command(command, variables, health, devices, self._folder, note)
            entry["engine"] = f"{name}-server".lower()
            self._imported.engines[entry["engine"]] = settings
        entry["aliases"] = [_expanded(alias, macros) for alias in model.aliases]
        ttl = _expanded(str(self._config.global_ttl if model.ttl == -1 else model.ttl), macros)
        entry["idle_timeout"] = None if ttl == "0" else f"{ttl}s"
        entry["pinned"] = (name in self._persistent and ttl == "0") or None
        _note_others(name, model, self._imported)
        return entry

    def _built_in(self, command: list[str], variables: Entry, note: Note) -> Entry | None:
        for engine, read in COMMAND_READERS.items():
            if entry := read(command, self._folder, note):
                self._programs.setdefault(engine, set()).add(command[0])
                source = entry["source"]
                if not source.startswith("hf://") and not os.access(source, os.F_OK):
                    note(f"{source} is not on this machine")
                given = {"args": entry["args"], "env": variables}
                return entry | {key: _accepted(key, given[key], engine, note) for key in given}
        return None

    def name_programs(self) -> None:
        """The user's own build is likely one for their GPUs, so Roost goes on with it."""
        for engine, programs in self._programs.items():
            found = {shutil.which(self._folder / p if "/" in p else p) for p in programs}
            if len(found) == 1 and (binary := found.pop()):
                self._imported.engines[str(engine)] = {"binary": os.path.abspath(binary)}  # noqa: PTH100
            else:
                listed = ", ".join(sorted(programs)[:3])
                mend = f"set `engines.{engine}.binary`, or run `roost doctor --fix`"
                self._imported.note(None, f"Roost's own {engine} runs in place of {listed}; {mend}")


def _accepted(key: str, given: Entry, engine: Engine, note: Note) -> Entry:
    """Those of a model's `args` or `env` that Roost passes to the engine."""
    kept = {}
    for name in given:
        try:
            check_settings(
                ModelSpec.model_validate({"source": "-", key: {name: given[name]}}), engine
            )
        except InputError as error:
            note(str(error).rstrip("."))
        except ValueError:
            note(f"{key}.{name} is left out: it is not valid")
        else:
            kept[name] = given[name]
    return kept


def _devices(visible: str | None) -> Entry:
    """The keys for a value of CUDA_VISIBLE_DEVICES."""
    if visible is None:
        return {}
    gpus = [int(gpu) if gpu.isdecimal() else gpu for gpu in re.findall(r"[^\s,]+", visible)]
    return {"device": "cpu"} if gpus in ([], ["-1"]) else {"gpus": gpus}


def _persistent(settings: dict[str, Any]) -> list[object]:
    """The members of the groups that no other group may unload."""
    match settings:
        case {"groups": dict(groups)} | {
            "routing": {"router": {"settings": {"groups": dict(groups)}}}
        }:
            kept = [group for group in groups.values() if isinstance(group, dict)]
        case _:
            return []
    members = []
    for group in kept:
        match group:
            case {"persistent": True, "members": list(names)}:
                # Members that swap among themselves are not all loaded at once.
                members += names if len(names) == 1 or group.get("swap") is False else []
    return members


def _note_others(name: str | None, section: _Section, imported: Imported) -> None:
    others = [key for key, value in (section.model_extra or {}).items() if value]
    others = [key for key in others if not _MOOT.fullmatch(key)]
    advice = _ADVICE | dict.fromkeys(("groups", "matrix", "routing"), _SWAPPING)
    for key in filter(advice.__contains__, others):
        imported.note(name, f"`{key}` is left out: {advice[key]}")
    if plain := [f"`{key}`" for key in others if key not in advice]:
        imported.note(name, f"left out: {', '.join(plain)}")


def _expanded(text: str, macros: dict[str, str]) -> str:
    room = MAX_COMMAND_CHARS - len(text)

    def value(match: re.Match[str]) -> str:
        nonlocal room
        name = match[1]
        found = os.environ.get(name[4:]) if name.startswith("env.") else macros.get(name)
        if found is None:
            raise InputError(f"{match[0]} is not set")
        room -= len(found)
        return _without_comments(found) if room >= 0 else ""

    for _ in range(MAX_MACRO_DEPTH):
        text, count = _MACRO.subn(value, text)
        if room < 0:
            raise InputError(f"its command is over the limit of {MAX_COMMAND_CHARS:,} characters")
        if not count:
            return text
    raise InputError(f"its macros are nested over the limit of {MAX_MACRO_DEPTH} deep")


def _without_comments(command: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*$|\\[ \t]*$", " ", command)


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"its `cmd` cannot be read: {str(error).lower()}") from None
    if not words:
        raise InputError("it has no `cmd`")
    return words
