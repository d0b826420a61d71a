"""The machines file of `roost size`, and its candidates: one for each combination of choices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from fit.cards import known_name
from fit.snapshot import NodeView, Snapshot, Speeds
from fit.units import GiB
from placement.config.catalogue import Catalogue, ModelSpec
from placement.config.catalogue.values import Count, Section
from placement.config.yaml_file import MisplacedValueError, load_record
from placement.errors import InputError, ModelError
from placement.hardware.file import STATE_SPEED, Bandwidth, GpuSpec, Hardware, Memory
from placement.hardware.named_models import PREFIX, named_shapes

MAX_CANDIDATES = 500
LISTED = "listed"
"""The value of `--weights` that means the catalogue's own."""


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple | range) else [value]


_Money = Annotated[float, Field(ge=0)]
_SEVERAL = (BeforeValidator(_listed), Field(min_length=1, max_length=MAX_CANDIDATES))


class Price(Section):
    """Any currency and period will do, if all machines use it. A bare number means `node`."""

    node: _Money = 0.0
    gpu: _Money = 0.0
    ram_gib: _Money = 0.0

    @model_validator(mode="before")
    @classmethod
    def _from_a_number(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"node": value}


class MachineType(Section):
    """One kind of machine. `gpus`, `ram` and `nodes` may each list several values to try."""

    name: str = ""
    gpu: GpuSpec | None = None
    gpus: Annotated[tuple[Count, ...], *_SEVERAL] = (1,)
    ram: Annotated[tuple[Memory | None, ...], *_SEVERAL] = (None,)
    nodes: Annotated[tuple[Annotated[Count, Field(le=1000)], ...], *_SEVERAL] = (1,)
    price: Price
    cores: Count = 16
    ram_bandwidth: Bandwidth | None = None
    disk: Bandwidth | None = None

    @model_validator(mode="after")
    def _is_priced_and_timed(self) -> Self:
        if self.gpu is None and "gpus" in self.model_fields_set:
            raise MisplacedValueError(["gpus"], "counts cards; name the card too, as `gpu: L40S`")
        if self.gpu and not (self.gpu.model or self.gpu.compute):
            raise MisplacedValueError(["gpu"], f"has only a size; name the card, or {STATE_SPEED}")
        if self.gpu and self.gpu.count > 1:
            raise MisplacedValueError(["gpu", "count"], "write the number of cards as `gpus`")
        if len(self.gpus) > 1 and not self.price.gpu:
            problem = "must grow with `gpus`; write it like {node: 0.2, gpu: 0.9, ram_gib: 0.002}"
            raise MisplacedValueError(["price"], problem)
        return self


class Machines(Section):
    machines: Annotated[tuple[MachineType, ...], Field(min_length=1)]


class HardwareCandidate(NamedTuple):
    name: str
    price: float
    weights: str
    gpu: str
    gpus: int
    """On each node."""
    ram_bytes: int
    nodes: tuple[NodeView, ...]

    @property
    def label(self) -> str:
        copies = f"{len(self.nodes)} nodes of " if len(self.nodes) > 1 else ""
        cards = f"{self.gpus} x {self.gpu}" if self.gpus else "CPU"
        parts = [f"{copies}{cards}", f"{self.ram_bytes / GiB:.0f} GiB", self.weights]
        label = ", ".join(part for part in parts if part != LISTED)
        return f"{self.name} ({label})" if self.name else label


def candidates_of(
    machines: Machines, weights: Sequence[str], where: str, measured: Snapshot | None
) -> list[HardwareCandidate]:
    """Cheapest first. At one price, the weights that are listed earlier, then the least RAM."""
    offers = machines.machines
    count = len(weights) * sum(len(o.gpus) * len(o.ram) * len(o.nodes) for o in offers)
    if count > MAX_CANDIDATES:
        raise InputError(f"{where}: gives {count:,} candidates; list at most {MAX_CANDIDATES}")
    found: dict[tuple[str, float], HardwareCandidate] = {}
    for (index, offer), each in product(enumerate(offers), weights):
        try:
            found |= {(c.label, c.price): c for c in _combinations(offer, each, measured)}
        except InputError as error:
            problem = str(error).partition(": ")[2]
            raise InputError(f"{where}: machines[{index}]: {problem}") from None
    return sorted(found.values(), key=lambda c: (c.price, weights.index(c.weights), c.ram_bytes))


def _combinations(
    offer: MachineType, weights: str, measured: Snapshot | None
) -> Iterator[HardwareCandidate]:
    gpu, price = offer.gpu, offer.price
    shared = offer.model_dump(include={"cores", "ram_bandwidth", "disk"})
    for gpus, ram, copies in product(offer.gpus if gpu else (0,), offer.ram, offer.nodes):
        node = {"name": "node", "count": copies, "ram": ram, "gpus": [gpu] * min(gpus, 1000)}
        views = load_record({"nodes": [node | shared]}, Hardware).views()
        ram_bytes = views[0].ram.total_bytes
        each = price.node + gpus * price.gpu + ram_bytes / GiB * price.ram_gib
        yield HardwareCandidate(
            name=offer.name,
            price=round(copies * each, 6),
            weights=weights,
            gpu=(views[0].gpus[0].name or "GPU") if gpu else "",
            gpus=gpus,
            ram_bytes=ram_bytes,
            nodes=tuple(_with_speeds(view, measured) if measured else view for view in views),
        )


def _with_speeds(node: NodeView, measured: Snapshot) -> NodeView:
    """The node, with the speeds that were measured on real cards of the same name."""
    engines = dict(node.engines)
    for engine, capabilities in node.engines.items():
        gpus = tuple(
            replace(gpu, name=known_name(gpu.name) or gpu.name)
            for real in measured.nodes
            if (speeds := real.engines.get(engine, capabilities).speeds)
            for gpu in speeds.gpus
        )
        engines[engine] = replace(capabilities, speeds=Speeds(gpus=gpus)) if gpus else capabilities
    return replace(node, engines=engines)


def catalogues_of(catalogue: Catalogue, weights: Sequence[str]) -> Mapping[str, Catalogue]:
    """A catalogue for each of `weights`, which is `LISTED`, a YAML file or a weight type."""
    found = {}
    for each in weights:
        if each.lower() == LISTED:
            found[LISTED] = catalogue
        elif each.lower().endswith((".yaml", ".yml")):
            found[each] = other = load_record(each, Catalogue)
            if odd := other.models.keys() ^ catalogue.models.keys():
                raise InputError(
                    f"{each}: must list the same models, but only one has {min(odd)!r}"
                )
        else:
            models = {name: _retyped(name, spec, each) for name, spec in catalogue.models.items()}
            found[each.upper()] = catalogue.model_copy(update={"models": models})
    return found


def _retyped(name: str, spec: ModelSpec, weights: str) -> ModelSpec:
    source = PurePath(spec.source).name.lower()
    if not source.startswith(PREFIX):
        raise InputError(
            f"weights: {weights} can be tried only for `named:` sources, and {name!r} has real "
            "files; give as the weights a second catalogue that lists its other files"
        )
    model = source.split(":")[1]
    try:
        readers = named_shapes(model, weights)
    except ModelError as error:
        raise InputError(f"weights: {error}") from None
    changes = {"source": f"{PREFIX}{model}:{weights}", "quantize": None}
    if spec.engine not in readers:
        changes["engine"] = "auto"
    return ModelSpec(**spec.model_dump(exclude_unset=True) | changes)
