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
from fit.units import GiB, MiB
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.config.yaml_file import load_record, load_yaml
from placement.errors import InputError
from placement.probes import Prober
from roost.importing.imported import MAX_MODELS, Imported
from serve_apps.engines.command_lines import Entry, Note, full_path
from serve_apps.engines.registry import COMMAND_READERS, check_settings

MAX_COMMAND_CHARS = 65_536
"""The longest `cmd`, after its macros are expanded."""
MAX_MACRO_DEPTH = 32
CONTAINERS = ("docker", "podman", "nerdctl")
WEIGHTS_FACTOR, OVERHEAD_BYTES = 1.25, 1 * GiB
"""A first guess at a server's memory. Roost raises the claim if it measures more."""

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_NOT_NEEDED = re.compile(r"healthCheckTimeout|startPort|log[A-Z]\w+|proxy|unloadTimeout")
"""Settings for things that Roost handles by itself. They are dropped without a note."""
_ADVICE = {
    "apiKeys": "give each user a key with `roost keys add`",
    "hooks": "set `pinned: true` to load a model at the start",
    "filters": "set `args` for a model's sampling, or use a profile to fix it",
    "peers": "other machines can join as a Ray cluster",
    "concurrencyLimit": "requests past a model's `slots` wait in a queue",
}
_SWAPPING = "Roost decides by their memory which models run together"


class _SwapSection(BaseModel):
    model_config = ConfigDict(extra="allow")


class _SwapModel(_SwapSection):
    cmd: str = ""
    macros: dict[str, str] = Field(default_factory=dict)
    aliases: list[str] = Field(default_factory=list)
    env: list[str] = Field(default_factory=list)
    ttl: int | str = -1
    health: str | None = Field(None, alias="checkEndpoint")


class _SwapConfig(_SwapSection):
    models: dict[str, _SwapModel]
    macros: dict[str, str] = Field(default_factory=dict)
    global_ttl: int = Field(0, alias="globalTTL")


def read_config(path: Path) -> Imported:
    config, imported = load_yaml(path, _SwapConfig), Imported()
    if len(config.models) > MAX_MODELS:
        raise InputError(f"{path} lists more than the limit of {MAX_MODELS:,} models")
    if not any(model.cmd for model in config.models.values()):
        raise InputError(f"{path} is not a llama-swap config: no model in it has a `cmd`")
    reader = _SwapReader(config, path.absolute().parent, imported)
    for name, model in config.models.items():
        try:
            imported.add(name, reader.entry(name, model))
        except InputError as error:
            imported.note(name, f"not imported: {error}")
    reader.keep_binaries()
    _note_unused_keys(None, config, imported)
    return imported


class _SwapReader:
    def __init__(self, config: _SwapConfig, folder: Path, imported: Imported) -> None:
        self._config, self._folder, self._imported = config, folder, imported
        self._persistent = _persistent(config.model_extra or {})
        self._programs: dict[Engine, set[str]] = {}

    def entry(self, name: str, model: _SwapModel) -> Entry:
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
            settings, entry = _other_server(command, variables, health, devices, self._folder, note)
            entry["engine"] = f"{name}-server".lower()
            self._imported.engines[entry["engine"]] = settings
        entry["aliases"] = [_expanded(alias, macros) for alias in model.aliases]
        ttl = _expanded(str(self._config.global_ttl if model.ttl == -1 else model.ttl), macros)
        entry["idle_timeout"] = None if ttl == "0" else f"{ttl}s"
        entry["pinned"] = (name in self._persistent and ttl == "0") or None
        _note_unused_keys(name, model, self._imported)
        return entry

    def _built_in(self, command: list[str], variables: Entry, note: Note) -> Entry | None:
        """The model's keys, if the command starts one of Roost's built-in engines."""
        for engine, read in COMMAND_READERS.items():
            if entry := read(command, self._folder, note):
                self._programs.setdefault(engine, set()).add(command[0])
                source = entry["source"]
                if not source.startswith("hf://") and not os.access(source, os.F_OK):
                    note(f"{source} is not on this machine")
                given = {"args": entry["args"], "env": variables}
                return entry | {key: _accepted(key, given[key], engine, note) for key in given}
        return None

    def keep_binaries(self) -> None:
        """Sets each engine's `binary` to the user's own, which is likely built for their GPUs."""
        for engine, programs in self._programs.items():
            found = {shutil.which(self._folder / p if "/" in p else p) for p in programs}
            if len(found) == 1 and (binary := found.pop()):
                self._imported.engines[str(engine)] = {"binary": os.path.abspath(binary)}  # noqa: PTH100
            else:
                listed = ", ".join(sorted(programs)[:3])
                advice = f"set `engines.{engine}.binary`, or run `roost doctor --fix`"
                self._imported.note(
                    None, f"Roost's own {engine} runs in place of {listed}; {advice}"
                )


def _accepted(key: str, given: Entry, engine: Engine, note: Note) -> Entry:
    """The entries of a model's `args` or `env` that Roost allows. The others are noted."""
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
    """The model keys that mean the same as this value of CUDA_VISIBLE_DEVICES."""
    if visible is None:
        return {}
    gpus = [int(gpu) if gpu.isdecimal() else gpu for gpu in re.findall(r"[^\s,]+", visible)]
    return {"device": "cpu"} if gpus in ([], ["-1"]) else {"gpus": gpus}


def _persistent(settings: dict[str, Any]) -> list[object]:
    """The models that llama-swap keeps loaded: those of its `persistent` groups."""
    match settings:
        case {"groups": dict(groups)} | {
            "routing": {"router": {"settings": {"groups": dict(groups)}}}
        }:
            kept = [group for group in groups.values() if isinstance(group, dict)]
        case _:
            return []
    models = []
    for group in kept:
        match group:
            case {"persistent": True, "members": list(names)}:
                # Models that swap among themselves are not all loaded at once.
                models += names if len(names) == 1 or group.get("swap") is False else []
    return models


def _note_unused_keys(name: str | None, section: _SwapSection, imported: Imported) -> None:
    others = [key for key, value in (section.model_extra or {}).items() if value]
    others = [key for key in others if not _NOT_NEEDED.fullmatch(key)]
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


def _other_server(
    command: list[str], env: Entry, health: str | None, devices: Entry, folder: Path, note: Note
) -> tuple[Entry, Entry]:
    """Describes a server that is not a built-in engine as a `command` under `engines`.

    Returns the engine's settings and the model's keys, or raises `InputError`. The largest file or
    folder among the arguments is assumed to be the model.
    """
    program, *words = command
    if (name := Path(program).name) in CONTAINERS:
        raise InputError(f"it runs {name}, and Roost can neither measure nor stop a container")
    values = [word.partition("=")[2] if word.startswith("-") else word for word in words]
    sizes = [_size_bytes(full_path(value, folder)) if value else 0 for value in values]
    if not any(sizes):
        raise InputError(
            f"its command for {name} names no model file on this machine, so its memory is not "
            "known; add it by hand, as docs/reference/other-servers.md describes"
        )
    at = sizes.index(max(sizes))
    words[at] = words[at].removesuffix(values[at]) + "{model}"
    program = full_path(program, folder) if "/" in program else program
    settings = {"command": [program, *words], "env": env, "health": health}
    settings = {key: value for key, value in settings.items() if value}
    load_record(settings, EngineSettings)
    needed = f"{round((sizes[at] * WEIGHTS_FACTOR + OVERHEAD_BYTES) / MiB)}MiB"
    on_gpu = "gpus" in devices or (not devices and bool(Prober().sample({}).gpus))
    note("its `memory` is a guess from the size of its model; set it to the most that it takes")
    return settings, {
        "source": full_path(values[at], folder),
        "memory": {"gpu": needed, "ram": "2GiB"} if on_gpu else {"ram": needed},
        "gpus": devices.get("gpus"),
    }


def _size_bytes(path: str) -> int:
    """The size of a file, or of the files directly in a folder. Scripts count as 0."""
    try:
        if Path(path).is_dir():
            return sum(file.stat().st_size for file in os.scandir(path) if file.is_file())
        return 0 if path.endswith((".py", ".sh")) else Path(path).stat().st_size
    except (OSError, ValueError):
        return 0
