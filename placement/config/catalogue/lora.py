"""The `lora` key, and the entries that share one instance because only their adapters differ."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from placement.config.catalogue.values import Name, Section, Source

if TYPE_CHECKING:
    from placement.config.catalogue.schema import ModelSpec

MAX_SHARING = 16
"""Entries to one instance, which holds all of their adapters. Also the adapters of one entry."""


class Lora(Section):
    source: Source
    scale: Annotated[float, Field(ge=-100, le=100)] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str | Path) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | Path | dict) else value


def _distinct(loras: tuple[Lora, ...]) -> tuple[Lora, ...]:
    if len({lora.source for lora in loras}) < len(loras):
        raise ValueError("an adapter is listed twice; list it once, with a `scale`")
    if len(loras) > MAX_SHARING:
        raise ValueError(f"{len(loras)} adapters are listed, and the limit is {MAX_SHARING}")
    return loras


Loras = Annotated[tuple[Lora, ...], BeforeValidator(_as_list), AfterValidator(_distinct)]


class Variant(Section):
    """What is left of an entry that another entry's instances serve."""

    lora: Loras
    aliases: tuple[Name, ...] = ()


def shared(listed: "Mapping[str, ModelSpec]") -> "dict[str, ModelSpec]":
    """Moves each entry into the `variants` of one that differs only in `lora` and `aliases`.

    The entry without an adapter leads, if there is one. Two without stay two models.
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


def unshared(models: "Mapping[str, ModelSpec]") -> "dict[str, ModelSpec]":
    """The entries as the user wrote them."""
    listed = {}
    for name, spec in models.items():
        listed[name] = own = spec.model_copy(update={"variants": {}}) if spec.variants else spec
        for other, variant in spec.variants.items():
            listed[other] = own.model_copy(update=dict(variant))
    return listed
