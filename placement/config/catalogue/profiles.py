"""Profiles: named, frozen uses of a model."""

import json
from collections.abc import Sequence
from hashlib import sha256
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from placement.config.catalogue.json_schemas import checked_schema, read_schema
from placement.config.catalogue.lora import Lora
from placement.config.catalogue.values import Count, Digest, Name, Section, located

DIGEST_VERSION = 1


def _inline(value: object, info: ValidationInfo) -> object:
    return read_schema(located(value, info)) if isinstance(value, str) else value


def _portable(source: str) -> str:
    return source if source.startswith("hf://") else PurePath(source).name


class Sampling(Section):
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class Profile(Section):
    model: Name
    system: str = ""
    json_schema: (
        Annotated[dict[str, Any], AfterValidator(checked_schema), BeforeValidator(_inline)] | None
    ) = None
    sampling: Sampling = Field(default_factory=Sampling)
    max_tokens: Count
    max_input_chars: Count
    digest: Digest | None = None

    def digest_with(
        self, source: str, pinned: str | None, quantize: str | None, loras: Sequence[Lora] = ()
    ) -> str:
        """Covers all that shapes an answer, and nothing that differs between machines.

        The schema's keys keep their order, because a model writes the fields in that order.
        """
        weights = pinned or _portable(source)
        frozen = self.model_dump(exclude={"model", "digest"}, exclude_none=True)
        if loras:
            frozen["lora"] = [(_portable(lora.source), lora.scale) for lora in loras]
        return sha256(json.dumps([DIGEST_VERSION, weights, quantize, frozen]).encode()).hexdigest()
