"""The hardware file's keys: hypothetical nodes, for `roost plan` and `roost simulate`."""

import re
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fit.cards import NAMED_GPUS, SIZE_IN_NAME, TFLOPS, Card, known_name
from fit.engines import DESCRIPTIONS
from fit.launch import Engine
from fit.snapshot import RAM, NodeView, Pool
from fit.units import GB, GiB, MiB, format_size
from placement.config.catalogue.values import Count, Name, Section, one_of
from placement.config.quantities import Duration, Size, parse_size
from placement.config.yaml_file import MisplacedValueError

MAX_NODES = 10_000
MAX_GPUS_ON_A_NODE = 64
STATE_SPEED = "state its speed, like `bandwidth: 864GB/s` and `compute: 362 TFLOPS` (dense FP16)"
HYPOTHETICAL_ENGINES = {engine: each.capabilities for engine, each in DESCRIPTIONS.items()}


def _is_memory(size_bytes: int) -> int:
    if 0 < size_bytes < MiB:
        raise ValueError(f"{size_bytes} is a number of bytes; write a size like {size_bytes}GiB")
    return size_bytes


def _bytes_per_s(value: object) -> int:
    with suppress(ValueError):
        if MiB <= (rate := parse_size(re.sub(r"(?i)\s*(/s|ps)$", "", str(value)))) <= 1e6 * GB:
            return rate
    raise ValueError(f"{str(value)[:40]!r} is not a bandwidth; write one like 864GB/s or 3.35 TB/s")


def _flops(value: object) -> float:
    written = re.fullmatch(r"(?i)(\d{1,6}(?:\.\d+)?)\s*([TP])FLOP/?S", str(value).strip())
    if not (written and float(written[1])):
        raise ValueError(f"{str(value)[:40]!r} is not a speed; write one like 362 TFLOPS")
    return float(written[1]) * TFLOPS * (1000 if written[2] in "Pp" else 1)


Memory = Annotated[Size, AfterValidator(_is_memory)]
Bandwidth = Annotated[int, BeforeValidator(_bytes_per_s)]


class GpuSpec(Section):
    """A GPU, written as a size, as a name from `NAMED_GPUS`, or with these keys."""

    name: str = ""
    memory: Annotated[Memory, Field(gt=0)] | None = None
    bandwidth: Bandwidth | None = None
    compute: Annotated[float, BeforeValidator(_flops)] | None = None
    """Dense FP16 on the tensor cores."""
    foreign: Memory = 0
    """Held by other programs."""
    count: Annotated[Count, Field(le=MAX_GPUS_ON_A_NODE)] = 1
    unknown: bool = False
    """Its free memory cannot be read."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_word(cls, value: Any) -> Any:
        if isinstance(value, dict) or value is None:
            return value
        word = str(value).strip()
        named = known_name(word) or not word[:1].isdigit()
        return {"name": word} if named else {"memory": value}

    @model_validator(mode="after")
    def _is_a_card(self) -> Self:
        stated = (self.bandwidth, self.compute)
        if self.model is None and self.name and not (self.memory and all(stated)):
            raise ValueError(
                f"{self.name!r} is not a GPU that Roost knows; give its `memory` and "
                f"{STATE_SPEED}, or name one of {', '.join(NAMED_GPUS)}"
            )
        if self.model is None and any(stated) and not all(stated):
            raise ValueError(f"has only half of its speed; {STATE_SPEED}")
        if not self.memory_bytes:
            raise ValueError("has no size; give its `memory`, or a `name` such as RTX 4090")
        written = None if self.memory else SIZE_IN_NAME.search(self.name)
        if written and abs(int(written[1]) * GiB / self.memory_bytes - 1) > 0.1:
            raise ValueError(
                f"Roost knows the {known_name(self.name)} with {format_size(self.memory_bytes)}; "
                f"for another size write {{name: {known_name(self.name)}, memory: {written[1]}GiB}}"
            )
        if self.foreign > self.memory_bytes:
            problem = f"is more than the GPU's {format_size(self.memory_bytes)}; lower it"
            raise MisplacedValueError(["foreign"], problem)
        return self

    @property
    def model(self) -> Card | None:
        return NAMED_GPUS.get(known_name(self.name) or "")

    @property
    def memory_bytes(self) -> int:
        return self.memory or (self.model.memory_bytes if self.model else 0)


class RunningSpec(Section):
    model: Name
    gpus: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    """Indices on the node; empty for the CPU. By default, where the planner would put it."""
    context: Count | None = None
    busy: bool = False
    drain: Duration = 5.0
    """How long its requests need to finish, if it is busy."""
    idle: Duration = 0.0
    requests_per_minute: Annotated[float, Field(ge=0)] = 0.0
    prompt_cache: Duration = 0.0
    """How long its prompt cache took to build."""
    parked: bool = False


class NodeSpec(Section):
    name: Name
    count: Annotated[Count, Field(le=MAX_NODES)] = 1
    """Above 1, the nodes are named `name-1`, `name-2` and so on."""
    ram: Annotated[Memory, Field(gt=0)] | None = None
    foreign: Memory = 0
    """RAM held by other programs."""
    ram_bandwidth: Bandwidth | None = None
    disk: Bandwidth | None = None
    """How fast it reads model files."""
    cores: Count = 16
    gpus: tuple[GpuSpec, ...] = ()
    unified: bool = False
    engines: tuple[Annotated[Engine, one_of(*map(str, Engine))], ...] = tuple(Engine)
    running: tuple[RunningSpec, ...] = ()

    @model_validator(mode="after")
    def _is_a_machine(self) -> Self:
        gpus = sum(gpu.count for gpu in self.gpus)
        if self.shares_ram and gpus > 1:
            raise MisplacedValueError(["gpus"], "unified memory has one GPU; list one, or none")
        if gpus > MAX_GPUS_ON_A_NODE:
            raise MisplacedValueError(["gpus"], f"a node has at most {MAX_GPUS_ON_A_NODE}")
        if not self.ram_bytes:
            raise ValueError("has no `ram`; add a line like `ram: 64GiB`")
        if self.foreign > self.ram_bytes:
            raise MisplacedValueError(["foreign"], "is more than the node's `ram`; lower it")
        gpus = max(gpus, self.shares_ram)
        for at, running in enumerate(self.running):
            indices = running.gpus or ()
            if len(set(indices)) < len(indices) or max(indices, default=-1) >= gpus:
                advice = f"list each of 0 to {gpus - 1} at most once" if gpus else "remove the key"
                problem = f"the node has {gpus} GPUs; {advice}"
                raise MisplacedValueError(["running", at, "gpus"], problem)
        return self

    @property
    def shares_ram(self) -> bool:
        return self.unified or any(gpu.model and gpu.model.unified for gpu in self.gpus)

    @property
    def ram_bytes(self) -> int:
        return self.ram or (self.gpus[0].memory_bytes if self.shares_ram and self.gpus else 0)

    @property
    def names(self) -> list[str]:
        if self.count == 1:
            return [self.name]
        return [f"{self.name}-{number}" for number in range(1, self.count + 1)]

    def view(self, name: str) -> NodeView:
        """The node with nothing of Roost's running on it."""
        specs = [gpu for gpu in self.gpus for _ in range(gpu.count)]
        ram_bytes, foreign = self.ram_bytes, self.foreign
        if self.shares_ram:
            spec = specs[0] if specs else GpuSpec(memory=ram_bytes)
            if not (spec.model or spec.compute):
                like = NAMED_GPUS["GB10"]
                speed = {"bandwidth": like.bandwidth_bytes_s, "compute": like.flops}
                spec = spec.model_copy(update=speed)
            foreign = min(ram_bytes, foreign + spec.foreign)
            specs = [spec.model_copy(update={"memory": ram_bytes, "foreign": foreign})]
        unknown = self.shares_ram and specs[0].unknown
        return NodeView(
            name=name,
            ram=Pool(
                key=RAM,
                total_bytes=ram_bytes,
                free_bytes=None if unknown else ram_bytes - foreign,
                bandwidth_bytes_s=self.ram_bandwidth,
            ),
            gpus=tuple(
                Pool(
                    key=f"GPU-{name}-{index}",
                    total_bytes=gpu.memory_bytes,
                    free_bytes=None if gpu.unknown else gpu.memory_bytes - gpu.foreign,
                    index=index,
                    name=known_name(gpu.name) or gpu.name,
                    bandwidth_bytes_s=gpu.bandwidth,
                    flops=gpu.compute,
                )
                for index, gpu in enumerate(specs)
            ),
            unified=self.shares_ram,
            cores=self.cores,
            disk_bytes_s=self.disk,
            engines={engine: HYPOTHETICAL_ENGINES[engine] for engine in self.engines},
        )


class Hardware(Section):
    nodes: tuple[NodeSpec, ...]

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        if not 0 < sum(node.count for node in self.nodes) <= MAX_NODES:
            raise MisplacedValueError(["nodes"], f"list between 1 and {MAX_NODES} nodes")
        taken: set[str] = set()
        for at, node in enumerate(self.nodes):
            if repeated := taken.intersection(node.names):
                problem = f"another node is called {min(repeated)!r}; rename one of them"
                raise MisplacedValueError(["nodes", at, "name"], problem)
            taken.update(node.names)
        return self

    def views(self) -> tuple[NodeView, ...]:
        """Every node, without its `running` models."""
        return tuple(node.view(name) for node in self.nodes for name in node.names)
