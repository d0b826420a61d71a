"""The `profiles` section: a model with a fixed system prompt, JSON schema, sampling and limits.

Also checks a profile's JSON schema, and works out the longest output that the schema allows.
`jsonschema` is slow to import, so it is imported only where a profile has a schema.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from fit.units import MiB
from placement.config.catalogue.values import Count, Digest, Lora, Name, Section, resolve_path
from placement.config.yaml_file import Keys, MisplacedValueError, suggest

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_FILE_BYTES = 1 * MiB
DIGEST_VERSION = 1
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_OTHER_KEYWORDS = (
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "minContains", "maxContains", "discriminator"),
    *("exclusiveMinimum", "exclusiveMaximum", "contentEncoding", "contentMediaType"),
)
_FIXED_CHARS = {"null": 4, "boolean": 5, "integer": 17, "number": 40}
"""The longest JSON text of each type. llama.cpp's grammar allows at most 16 digits in a row."""
_FORMAT_CHARS = {"date": 10, "time": 18, "date-time": 29, "uuid": 36}


class Unbounded(Exception):
    """A schema allows output of any length. The message names the first place with no limit."""


def _read_if_path(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, str):
        return value
    path = resolve_path(value, info)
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
    """A validator that also checks `format`, and never fetches a remote `$ref`."""
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


def _checked_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuses an invalid schema, and also unknown keywords, which the standard silently ignores."""
    from jsonschema import SchemaError

    try:
        validator = validator_of(schema)
        validator.check_schema(schema)
    except SchemaError as error:
        raise MisplacedValueError(list(error.absolute_path), error.message[:200]) from None
    except (RecursionError, TypeError, AttributeError):
        raise ValueError("not a JSON schema; check `$schema` and its nesting") from None
    known = [*validator.VALIDATORS, *_BY_NAME, *_NESTED, *_OTHER_KEYWORDS]
    for keys, part in _subschemas(schema, ()):
        for key in part:
            if key not in known and not key.startswith("x-"):
                raise MisplacedValueError((*keys, key), f"unknown key; {suggest(key, known)}")
        if "$ref" in part and _target(schema, part["$ref"]) is None:
            problem = "refer to a place in this schema, as in '#/$defs/name'"
            raise MisplacedValueError((*keys, "$ref"), problem)
    return schema


def longest_chars(schema: Mapping[str, Any]) -> int:
    """The length of the longest JSON that the schema allows, with a space after each comma and
    colon, and no escapes. Raises `Unbounded`."""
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
            items = [*part.get("prefixItems", ()), part.get("items")][: int(part["maxItems"])]
            each = max((longest(item, f"{place}[]") for item in items), default=0)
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


def _subschemas(part: object, keys: Keys) -> Iterator[tuple[Keys, dict[str, Any]]]:
    if isinstance(part, list):
        for index, item in enumerate(part):
            yield from _subschemas(item, (*keys, index))
    elif isinstance(part, dict):
        yield keys, part
        for key, value in part.items():
            if key in _BY_NAME and isinstance(value, dict):
                for name, item in value.items():
                    yield from _subschemas(item, (*keys, key, name))
            elif key in _NESTED:
                yield from _subschemas(value, (*keys, key))


def _target(schema: Mapping[str, Any], reference: str) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    try:
        return resolver.lookup(reference).contents if reference.startswith("#") else None
    except (Unresolvable, ValueError, TypeError):
        return None


def _portable(source: str) -> str:
    """A source without its local folder, which differs between machines."""
    return source if source.startswith("hf://") else PurePath(source).name


_JsonSchema = Annotated[dict[str, Any], AfterValidator(_checked_schema)]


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
    json_schema: Annotated[_JsonSchema, BeforeValidator(_read_if_path)] | None = None
    sampling: Sampling = Field(default_factory=Sampling)
    max_tokens: Count
    max_input_chars: Count
    digest: Digest | None = None

    def digest_with(
        self, source: str, pinned: str | None, quantize: str | None, loras: Sequence[Lora] = ()
    ) -> str:
        """A digest of the settings that decide an answer, which is the same on every machine.

        The schema's keys are not sorted, because a model writes the fields in their order.
        """
        weights = pinned or _portable(source)
        frozen = self.model_dump(exclude={"model", "digest"}, exclude_none=True)
        if loras:
            frozen["lora"] = [(_portable(lora.source), lora.scale) for lora in loras]
        return sha256(json.dumps([DIGEST_VERSION, weights, quantize, frozen]).encode()).hexdigest()
