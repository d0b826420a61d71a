"""The sections and keys of `models.yaml`. Once loaded, sizes are bytes and durations seconds."""

import re
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fit.engines import BUILT_IN, DESCRIPTIONS, KV_TYPES, readers_of
from fit.launch import Engine
from fit.request import Device, FitPolicy, ModelRules, Offload
from fit.shape import ModelShape
from fit.units import GiB, MiB
from placement.config.catalogue.commands import (
    COMMAND_MODEL_KEYS,
    Command,
    EngineName,
    Memory,
    check_route,
)
from placement.config.catalogue.names import folded, index_names, near_names
from placement.config.catalogue.profiles import Profile
from placement.config.catalogue.values import (
    MAX_SHARING,
    Count,
    Digest,
    Layers,
    LocalPath,
    Lora,
    Loras,
    Name,
    Network,
    Origin,
    Section,
    Source,
    Timeout,
    Variable,
    one_of,
    one_or_list,
)
from placement.config.quantities import Duration, Size
from placement.config.yaml_file import MisplacedValueError, suggest

Task = Literal["auto", "generate", "embed", "rerank", "transcribe", "speak", "image"]
MEDIA_TASKS = ("transcribe", "speak", "image")
"""The tasks that only a command's server can do."""
MAX_SLOTS = 1024


class Range(Section):
    """`{min: A, max: B}`, or one number for both."""

    min: int | None
    max: int | None

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: object) -> object:
        if isinstance(value, list):
            raise ValueError("write one number, or {min: A, max: B}")
        return {"min": value, "max": value} if isinstance(value, int | float | str) else value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); raise max")
        return self


class Band(Range):
    min: Count | None = None
    max: Count | None = None


class Replicas(Range):
    min: Annotated[int, Field(ge=0)] = 0
    max: Count = 1


def _refuse_commas(value: object) -> object:
    """`a, b` without brackets is one text to YAML, and hardly ever what was meant."""
    if isinstance(value, str) and ("," in value or ";" in value):
        raise ValueError("write several as a list, as in [a, b]")
    return value


def _label_values(value: object) -> object:
    """Turns values into text, as Ray's labels are. YAML reads `rack: 7` as a number."""
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(each, str | int | float) for each in values):
        raise ValueError("write the label's value, or a list of those that will do")
    return [str(each).lower() if isinstance(each, bool) else str(each) for each in values]


def _gpus(value: object) -> object:
    listed = [value] if isinstance(_refuse_commas(value), int | str) else value
    words = [str(gpu).strip() for gpu in listed] if isinstance(listed, list | tuple) else [""]
    if not all(re.fullmatch(r"[0-9]{1,4}|(GPU|MIG)-[\w/-]{1,80}", word) for word in words):
        raise ValueError("write indices or UUIDs as `nvidia-smi -L` prints them, as in [0, 1]")
    gpus = [int(word) if word.isdigit() else word for word in words]
    if len(set(gpus)) < len(gpus):
        raise ValueError("a GPU is listed twice")
    return gpus


_LabelValues = Annotated[tuple[str, ...], BeforeValidator(_label_values)]


class Variant(Section):
    """An entry that differs from another only in these keys, and runs on its instances."""

    lora: Loras
    aliases: tuple[Name, ...] = ()


class ModelSpec(Section):
    """One entry under `models`. docs/reference/configuration.md describes every key."""

    source: Source
    engine: EngineName = "auto"
    """A built-in engine, or the name of a command under `engines`."""
    memory: Memory | None = None
    """The memory that the model takes. Set for a command's model, and for no other."""
    task: Annotated[Task, one_of(*get_args(Task))] = "auto"
    quantize: Annotated[Literal["q8_0"], one_of("q8_0")] | None = None
    """For a safetensors model that is converted to GGUF. None keeps the weights' precision."""
    projector: Source | None = None
    draft: Source | None = None
    lora: Loras = ()
    variants: dict[Name, Variant] = Field(default_factory=dict)
    """The other entries that share this one's instances. `Catalogue` fills it in."""
    context: Band = Field(default_factory=Band)
    slots: Annotated[Count, Field(le=MAX_SLOTS)] = 4
    max_tokens: Count | None = None
    """The output limit of requests that give none."""
    system: str = ""
    """The system prompt of conversations that have none."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], one_or_list(str)] = ()
    """The stop strings of requests that give none."""
    token_input: bool = False
    """Whether to embed token ids, which is right only if clients use this model's tokenizer."""
    kv_type: Annotated[str, one_of(*KV_TYPES)] = "f16"
    flash_attn: bool = True
    ubatch: Count | None = None
    repack: bool | None = None
    prompt_cache: Size | None = None
    device: Annotated[Device, one_of(*get_args(Device))] = "auto"
    offload: Annotated[Offload, one_of(*get_args(Offload))] = "auto"
    min_gpu_share: Annotated[float, Field(ge=0, le=1)] = 0.25
    gpu_layers: Layers | None = None
    cpu_moe: Layers | None = None
    gpus: Annotated[tuple[int | str, ...], BeforeValidator(_gpus)] = ()
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000)] = 0
    pinned: bool = False
    idle_timeout: Duration | None = None
    replicas: Replicas = Field(default_factory=Replicas)
    nodes: dict[str, _LabelValues] = Field(default_factory=dict)
    """The labels that a node must have to run the model, each with its accepted values."""
    sha256: Digest | None = None
    aliases: Annotated[tuple[Name, ...], one_or_list(str), BeforeValidator(_refuse_commas)] = ()
    args: dict[str, str | int | float | bool] = Field(default_factory=dict)
    env: dict[Variable, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.pinned and self.idle_timeout is not None:
            raise MisplacedValueError(
                ["idle_timeout"], "a pinned model is never unloaded; remove one of the two keys"
            )
        if self.memory:
            return self._check_command_model()
        if self.engine not in ("auto", *BUILT_IN):
            advice = suggest(self.engine, ("auto", *map(str, BUILT_IN)))
            problem = f"{self.engine[:60]!r} is not known; {advice} (for a command, add `memory`)"
            raise MisplacedValueError(["engine"], problem)
        if self.task in MEDIA_TASKS:
            problem = "no built-in engine does this; give a server as a command under `engines`"
            raise MisplacedValueError(["task"], problem)
        engine = self.rules.engine
        if self.quantize and engine and DESCRIPTIONS[engine].file_format != "gguf":
            raise MisplacedValueError(
                ["quantize"],
                f"{self.engine} reads the weights unconverted; "
                f"remove it, or use {readers_of('gguf')[0]}",
            )
        return self

    def task_for(self, shape: ModelShape) -> Task:
        """The model's task, with `auto` resolved from its shape."""
        if self.task != "auto":
            return self.task
        return "rerank" if shape.pooling == "rank" else "embed" if shape.encoder else "generate"

    def runs_on(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(key) in values for key, values in self.nodes.items())

    @model_validator(mode="after")
    def _check_layout_and_adapters(self) -> Self:
        fixed = [key for key in ("gpus", "gpu_layers", "cpu_moe") if getattr(self, key)]
        if fixed and self.device == "cpu":
            raise MisplacedValueError(fixed[:1], "`device: cpu` uses no GPU; remove one of the two")
        if self.gpu_layers == 0 and self.device == "gpu":
            raise MisplacedValueError(["gpu_layers"], "0 means the CPU; remove `device: gpu`")
        if self.gpu_layers is not None and self.gpu_layers < len(self.gpus):
            raise MisplacedValueError(["gpu_layers"], "each of `gpus` needs a layer; raise it")
        if self.lora and (engine := self.rules.engine) and not DESCRIPTIONS[engine].applies_loras:
            problem = f"{self.engine} applies no adapters; use {readers_of('gguf')[0]}"
            raise MisplacedValueError(["lora"], problem)
        if self.lora and any("lora" in key for key in self.args):
            raise MisplacedValueError(["lora"], "`args` has an option for adapters too; remove it")
        return self

    @property
    def loras(self) -> dict[str | None, tuple[Lora, ...]]:
        """The adapters of each entry that shares these instances. This entry's key is None."""
        return {None: self.lora, **{name: each.lora for name, each in self.variants.items()}}

    @property
    def sources(self) -> list[str]:
        """The sources of the model, its projector, its draft model and all adapters."""
        loras = (lora.source for loras in self.loras.values() for lora in loras)
        return list(dict.fromkeys(filter(None, (self.source, self.projector, self.draft, *loras))))

    def _check_command_model(self) -> Self:
        if self.engine in ("auto", *BUILT_IN):
            problem = "this is declared only for a command; remove it, or name one as `engine`"
            raise MisplacedValueError(["memory"], problem)
        for key, field in type(self).model_fields.items():
            default = field.get_default(call_default_factory=True)
            if key not in COMMAND_MODEL_KEYS and getattr(self, key) != default:
                problem = f"a command's model takes no `{key}`; set up the server under `engines`"
                raise MisplacedValueError([key], problem)
        return self

    @property
    def floor(self) -> int:
        """The number of instances that stay ready even with no requests."""
        return max(self.replicas.min, int(self.pinned))

    @cached_property
    def rules(self) -> ModelRules:
        """The keys that the planner reads. Each is copied by name, unless it is derived here."""
        engine, device = None, self.device
        if self.memory:
            engine, device = readers_of("any")[0], "gpu" if self.memory.gpu else "cpu"
        elif self.engine != "auto":
            engine = Engine(self.engine)
        derived: dict[str, Any] = {
            "engine": engine,
            "context_min": self.context.min,
            "context_max": self.context.max,
            "prompt_cache_bytes": self.prompt_cache,
            "device": "cpu" if self.gpu_layers == 0 else "gpu" if self.gpus else device,
        }
        copied = [field.name for field in fields(ModelRules) if field.name not in derived]
        return ModelRules(**derived, **{key: getattr(self, key) for key in copied})


def _grouped(listed: Mapping[str, ModelSpec]) -> dict[str, ModelSpec]:
    """Groups the entries that differ only in `lora` and `aliases`, so that they share instances.

    Each group's leader is returned, with the others as its `variants`. An entry with no adapter
    always leads, so two such entries remain two models.
    """
    if not any(spec.lora for spec in listed.values()):
        return dict(listed)
    leaders: dict[str, str] = {}
    variants: dict[str, dict[str, Variant]] = {}
    for name, spec in sorted(listed.items(), key=lambda item: bool(item[1].lora)):
        settings = spec.model_dump_json(exclude={"lora", "aliases"})
        leader = leaders.setdefault(settings, name)
        if leader == name or not spec.lora:
            variants[name] = {}
        elif 1 + len(variants[leader]) < MAX_SHARING:
            variants[leader][name] = Variant.model_construct(lora=spec.lora, aliases=spec.aliases)
        else:
            leaders[settings], variants[name] = name, {}
    return {
        name: spec.model_copy(update={"variants": variants[name]}) if variants[name] else spec
        for name, spec in listed.items()
        if name in variants
    }


def _ungrouped(models: Mapping[str, ModelSpec]) -> dict[str, ModelSpec]:
    """The inverse of `_grouped`: the entries as the user wrote them."""
    listed = {}
    for name, spec in models.items():
        listed[name] = own = spec.model_copy(update={"variants": {}}) if spec.variants else spec
        for other, variant in spec.variants.items():
            listed[other] = own.model_copy(update=dict(variant))
    return listed


class EngineSettings(Section):
    binary: LocalPath | None = None
    sha256: Digest | None = None
    command: Command | None = None
    env: dict[Variable, str] = Field(default_factory=dict)
    health: Annotated[str, AfterValidator(check_route)] = "/health"

    def __hash__(self) -> int:
        """Settings are cache keys, and the default hash would fail on `env`, which is a dict."""
        return hash((self.binary, self.sha256, self.command))

    @model_validator(mode="after")
    def _check_pin(self) -> Self:
        if self.sha256 and not self.binary:
            raise MisplacedValueError(["sha256"], "there is no file to check; add `binary`")
        return self


class Policy(Section):
    gpu_headroom: Size = 512 * MiB
    ram_headroom: Size = 1 * GiB
    queue_timeout: Timeout = 120.0
    stall_timeout: Timeout = 60.0
    drain_timeout: Timeout = 1800.0
    load_timeout: Timeout = 1800.0
    slow_request: Duration = 10.0
    max_queue: Count = 1024
    max_queue_memory: Annotated[Size, Field(gt=0)] = 256 * MiB
    parking: bool = True
    start_ahead: bool = True
    saved_conversations: Size = 16 * GiB
    trusted_network: Network | None = None
    allowed_origins: Annotated[
        tuple[Origin, ...], one_or_list(str), BeforeValidator(_refuse_commas)
    ] = ()

    @cached_property
    def fit(self) -> FitPolicy:
        return FitPolicy(
            gpu_headroom_bytes=self.gpu_headroom,
            ram_headroom_bytes=self.ram_headroom,
            parking=self.parking,
            split_across_nodes=self.trusted_network is not None,
        )


class Catalogue(Section):
    models: dict[Name, ModelSpec]
    """The models that are planned and run. Entries that differ only in `lora` are one item here,
    and separate items in `listed`."""
    profiles: dict[Name, Profile] = Field(default_factory=dict)
    engines: dict[EngineName, EngineSettings] = Field(default_factory=dict)
    policy: Policy = Field(default_factory=Policy)

    def resolve(self, name: str) -> str | None:
        """The key in `models` that a requested name or alias means."""
        return self._index.get(folded(name))

    @cached_property
    def listed(self) -> dict[str, ModelSpec]:
        """Every entry, as the user wrote it."""
        return _ungrouped(self.models)

    def resolve_listed(self, name: str) -> str | None:
        """The key in `listed` that a requested name or alias means."""
        return self._listed_index.get(folded(name))

    def near(self, name: str) -> list[str]:
        """Models and profiles to suggest for an unknown name. Never serve one in its place."""
        return near_names(name, self._listed_index | self._profile_index)

    def advice_on(self, name: str) -> str:
        """Advice for an error message about a name that is not in `models`."""
        if close := near_names(name, self._listed_index):
            return f"did you mean {', '.join(close)}?"
        some = ", ".join(list(self.models)[:5])
        return f"add it, or name one such as {some}" if some else "add it"

    def resolve_profile(self, name: str) -> str | None:
        return self._profile_index.get(folded(name))

    def model_of(self, profile: str) -> str:
        return self._index[folded(self.profiles[profile].model)]

    @cached_property
    def digests(self) -> dict[str, str]:
        """Each profile's digest."""
        digests = {}
        for name, profile in self.profiles.items():
            spec = self.listed[self._listed_index[folded(profile.model)]]
            digests[name] = profile.digest_with(spec.source, spec.sha256, spec.quantize, spec.lora)
        return digests

    @cached_property
    def _profile_index(self) -> dict[str, str]:
        return {folded(name): name for name in self.profiles}

    @cached_property
    def _listed_index(self) -> dict[str, str]:
        return index_names({name: spec.aliases for name, spec in self.listed.items()})

    @cached_property
    def _index(self) -> dict[str, str]:
        leaders = {other: name for name, spec in self.models.items() for other in spec.variants}
        return {key: leaders.get(name, name) for key, name in self._listed_index.items()}

    @model_validator(mode="after")
    def _check_names_and_group_adapters(self) -> Self:
        listed = _ungrouped(self.models)
        index_names({name: spec.aliases for name, spec in listed.items()})
        self.models.clear()
        self.models.update(_grouped(listed))
        return self

    @model_validator(mode="after")
    def _check_engines(self) -> Self:
        for name, settings in self.engines.items():
            if name not in BUILT_IN and not settings.command:
                advice = suggest(name, map(str, BUILT_IN))
                problem = f"{name[:60]!r} is not known; {advice} (for your own, add `command`)"
                raise MisplacedValueError(["engines", name], problem)
            own = {"binary", "sha256"} if name in BUILT_IN else {"command", "env", "health"}
            for key in settings.model_dump(exclude=own, exclude_defaults=True):
                kind = "a built-in engine" if name in BUILT_IN else "a command"
                raise MisplacedValueError(["engines", name, key], f"{kind} takes no `{key}`")
        for name, spec in self.models.items():
            if spec.memory and spec.engine not in self.engines:
                problem = "there is no command of this name; add it under `engines`"
                raise MisplacedValueError(["models", name, "engine"], problem)
            if spec.memory and name.startswith("-"):
                problem = "its command could take this name for an option; rename it"
                raise MisplacedValueError(["models", name], problem)
        return self

    @model_validator(mode="after")
    def _check_profiles(self) -> Self:
        for name, profile in self.profiles.items():
            if self.resolve(name) or self.resolve_profile(name) != name:
                problem = "a model or another profile has this name; rename one of them"
                raise MisplacedValueError(["profiles", name], problem)
            if self.resolve(profile.model) is None:
                problem = f"no model has this name; {suggest(profile.model, self.models)}"
                raise MisplacedValueError(["profiles", name, "model"], problem)
        for name, profile in self.profiles.items():
            if profile.digest not in (None, self.digests[name]):
                problem = f"the profile has changed; restore it, or pin {self.digests[name]}"
                raise MisplacedValueError(["profiles", name, "digest"], problem)
        return self
