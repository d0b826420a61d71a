"""The pydantic types of the values in `models.yaml`, each with the forms that it accepts."""

import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from placement.config.catalogue.names import check_name
from placement.config.catalogue.source import anchored, parse_source
from placement.config.quantities import Duration
from placement.config.yaml_file import suggest


class Section(BaseModel):
    """The base of every mapping in a user's file: immutable, and with unknown keys refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def one_of(*choices: str) -> BeforeValidator:
    """Accepts each choice in any letter case."""

    def choose(value: object) -> str:
        if (word := str(value).strip().lower()) in choices:
            return word
        problem = "has no value" if value is None else f"{word[:60]!r} is not known"
        raise ValueError(f"{problem}; {suggest(word, choices)}")

    return BeforeValidator(choose)


def one_or_list(*kinds: type) -> BeforeValidator:
    """For a list field: accepts a single value of one of these types as a list of one."""
    return BeforeValidator(lambda value: [value] if isinstance(value, kinds) else value)


def resolve_path(path: Path | str, info: ValidationInfo) -> Path:
    """Makes a path absolute, relative to the YAML file that is being read."""
    context = info.context or {"folder": Path.cwd()}
    return anchored(Path(path), context["folder"], context.get("home"))


def _on_nodes(path: Path, info: ValidationInfo) -> Path:
    """Resolves a path that the nodes open. `roost apply` sends it unresolved (`as_written`)."""
    return path if info.context and info.context.get("as_written") else resolve_path(path, info)


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _source(source: str, info: ValidationInfo) -> str:
    source = source.strip()
    parsed = parse_source(source)
    return str(_on_nodes(parsed, info)) if isinstance(parsed, Path) else "hf" + source[2:]


def _digest(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("a digest is 64 hexadecimal digits, as `sha256sum FILE` prints it")
    return digest


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,5}) ?[kK]", value)):
        raise ValueError(f"write the number in full, such as {int(match[1]) * 1024}")
    return value


def _network(text: str) -> str:
    try:
        return str(ip_network(text.strip(), strict=False))
    except ValueError:
        raise ValueError(f"{text!r} is not a network; write one like 10.0.0.0/24") from None


def _origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][\w+.-]*://[^\s/*?#@]+", origin):
        raise ValueError(
            f"{text[:80]!r} is not an origin; write one like https://chat.example:8443"
        )
    return re.sub(r"(?<=^http:)(.*):80$|(?<=^https:)(.*):443$", r"\1\2", origin)


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("a variable's name holds letters, digits and _ only")
    return name


Count = Annotated[int, Field(ge=1, le=2**31 - 1), BeforeValidator(_number)]
Layers = Annotated[int, Field(ge=0, le=2**31 - 1), BeforeValidator(_number)]
Digest = Annotated[str, AfterValidator(_digest)]
LocalPath = Annotated[Path, AfterValidator(_on_nodes)]
Name = Annotated[str, AfterValidator(check_name)]
Network = Annotated[str, AfterValidator(_network)]
Origin = Annotated[str, AfterValidator(_origin)]
Source = Annotated[str, AfterValidator(_source), BeforeValidator(_path_as_text)]
Timeout = Annotated[Duration, Field(gt=0)]
Variable = Annotated[str, AfterValidator(_variable)]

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
