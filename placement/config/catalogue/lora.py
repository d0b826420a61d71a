"""The `lora` key, and the grouping of entries that can share an instance.

Entries that differ only in `lora` and `aliases` load their base model once. One of them, the
leader, stays in `Catalogue.models`, and the others become its `variants`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field, model_validator

from placement.config.catalogue.values import Name, Section, Source, one_or_list

if TYPE_CHECKING:
    from placement.config.catalogue.schema import ModelSpec

MAX_SHARING = 16
"""The most entries that share one instance, and also the most adapters of one entry."""


class Lora(Section):
    source: Source
    scale: Annotated[float, Field(ge=-100, le=100)] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str | Path) else value


def _distinct(loras: tuple[Lora, ...]) -> tuple[Lora, ...]:
    if len({lora.source for lora in loras}) < len(loras):
        raise ValueError("an adapter is listed twice; list it once, with a `scale`")
    if len(loras) > MAX_SHARING:
        raise ValueError(f"{len(loras)} adapters are listed, and the limit is {MAX_SHARING}")
    return loras


Loras = Annotated[tuple[Lora, ...], one_or_list(str, Path, dict), AfterValidator(_distinct)]


class Variant(Section):
    """An entry that is served by its leader's instances. Its other keys are the leader's."""

    lora: Loras
    aliases: tuple[Name, ...] = ()


def shared(listed: "Mapping[str, ModelSpec]") -> "dict[str, ModelSpec]":
    """Groups the entries under leaders. An entry with no adapter always leads its own group."""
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


def unshared(models: "Mapping[str, ModelSpec]") -> "dict[str, ModelSpec]":
    """The inverse of `shared`: the entries as the user wrote them."""
    listed = {}
    for name, spec in models.items():
        listed[name] = own = spec.model_copy(update={"variants": {}}) if spec.variants else spec
        for other, variant in spec.variants.items():
            listed[other] = own.model_copy(update=dict(variant))
    return listed
