"""Profiles: named, frozen uses of a model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from fit.units import MiB
from placement.config.catalogue.lora import Lora
from placement.config.catalogue.values import Count, Digest, Name, Section, located
from placement.config.yaml_file import MisplacedValueError, suggest

# JOINED from json_schemas.py:
# A profile's JSON schema: reading it, checking it, and the longest text that it allows.

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_FILE_BYTES = 1 * MiB
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_NOTES = (
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "minContains", "maxContains", "discriminator"),
    *("exclusiveMinimum", "exclusiveMaximum", "contentEncoding", "contentMediaType"),
)
_FIXED_CHARS = {"null": 4, "boolean": 5, "integer": 17, "number": 40}
"""llama.cpp's grammar stops each run of digits at 16."""
_FORMAT_CHARS = {"date": 10, "time": 18, "date-time": 29, "uuid": 36}

Keys = tuple[str | int, ...]


class Unbounded(Exception):
    """The message names the first place where a schema sets no limit."""


def read_schema(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES // MiB} MiB")
        return json.loads(content)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON schema: {error}") from None


def validator_of(schema: Mapping[str, Any]) -> "Validator":
    """Checks formats too, and fetches no reference."""
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


def checked_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Stricter than the standard, under which a misspelt keyword checks nothing."""
    from jsonschema import SchemaError

    try:
        validator = validator_of(schema)
        validator.check_schema(schema)
    except SchemaError as error:
        raise MisplacedValueError(list(error.absolute_path), error.message[:200]) from None
    except (RecursionError, TypeError, AttributeError):
        raise ValueError("not a JSON schema; check `$schema` and its nesting") from None
    known = [*validator.VALIDATORS, *_BY_NAME, *_NESTED, *_NOTES]
    for keys, part in _parts(schema, ()):
        for key in part:
            if key not in known and not key.startswith("x-"):
                raise MisplacedValueError((*keys, key), f"unknown key; {suggest(key, known)}")
        if "$ref" in part and _target(schema, part["$ref"]) is None:
            problem = "refer to a place in this schema, as in '#/$defs/name'"
            raise MisplacedValueError((*keys, "$ref"), problem)
    return schema


def longest_chars(schema: Mapping[str, Any]) -> int:
    """With a space after each comma and colon, and no escapes. Raises `Unbounded`."""
    known: dict[str, int | None] = {}

    def longest(part: Any, place: str) -> int:
        if not isinstance(part, dict):
            raise Unbounded(f"{place} may be anything")
        if reference := part.get("$ref"):
            if reference not in known:
                known[reference] = None
                known[reference] = longest(_target(schema, reference), place)
            if (size := known[reference]) is None:
                raise Unbounded(f"{place} contains itself")
            return size
        if values := [part["const"]] if "const" in part else part.get("enum"):
            return max(len(json.dumps(value, ensure_ascii=False)) for value in values)
        if options := part.get("anyOf") or part.get("oneOf") or part.get("allOf"):
            return max(longest(option, place) for option in options)
        kinds = part.get("type") or ("object" if "properties" in part else None)
        if kinds is None:
            raise Unbounded(f"{place} has no `type`")
        return max(of_kind(k, part, place) for k in ([kinds] if isinstance(kinds, str) else kinds))

    def of_kind(kind: str, part: dict[str, Any], place: str) -> int:
        if kind == "object":
            if part.get("additionalProperties") is not False or "patternProperties" in part:
                raise Unbounded(f"{place} lacks `additionalProperties: false`")
            fields = part.get("properties", {}).items()
            return 2 + sum(len(key) + 6 + longest(of, f"{place}.{key}") for key, of in fields)
        if kind == "array":
            if "maxItems" not in part:
                raise Unbounded(f"{place} has no `maxItems`")
            members = [*part.get("prefixItems", ()), part.get("items")][: int(part["maxItems"])]
            each = max((longest(member, f"{place}[]") for member in members), default=0)
            return 2 + int(part["maxItems"]) * (each + 2)
        if kind == "string":
            length = part.get("maxLength", _FORMAT_CHARS.get(part.get("format", "")))
            if length is None:
                raise Unbounded(f"{place} has no `maxLength`")
            return 2 + int(length)
        if kind == "integer" and "minimum" in part and "maximum" in part:
            return max(len(str(part[end])) for end in ("minimum", "maximum"))
        return _FIXED_CHARS.get(kind, 0)

    return longest(schema, "$")


def _parts(part: object, keys: Keys) -> Iterator[tuple[Keys, dict[str, Any]]]:
    if isinstance(part, list):
        for index, member in enumerate(part):
            yield from _parts(member, (*keys, index))
    elif isinstance(part, dict):
        yield keys, part
        for key, value in part.items():
            if key in _BY_NAME and isinstance(value, dict):
                for name, member in value.items():
                    yield from _parts(member, (*keys, key, name))
            elif key in _NESTED:
                yield from _parts(value, (*keys, key))


def _target(schema: Mapping[str, Any], reference: str) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    try:
        return resolver.lookup(reference).contents if reference.startswith("#") else None
    except (Unresolvable, ValueError, TypeError):
        return None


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
