"""Loads a user's YAML file into a pydantic model. Errors give the line and how to fix it."""

import gc
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fit.units import MiB
from placement.config.yaml_tree import TOO_DEEP, TreeError, YamlNode, read_tree
from placement.errors import InputError

MAX_FILE_BYTES = 8 * MiB
_MAX_PROBLEMS = 10
_SYNTAX_ADVICE = {
    "```": "remove the ``` lines around the text",
    "\N{NO-BREAK SPACE}": "this line or the one above has a no-break space: retype its spaces",
    "\t": "indent with spaces, not tabs",
}
_MAPPINGS = ("dict_type", "model_type")
_LISTS = ("list_type", "tuple_type", "set_type", "frozen_set_type")

Model = TypeVar("Model", bound=BaseModel)
Keys = Sequence[str | int]


class MisplacedValueError(ValueError):
    """Raised by a validator of a whole section. `keys` is the path from there to the bad value."""

    def __init__(self, keys: Keys, problem: str) -> None:
        super().__init__(problem)
        self.keys = tuple(keys)


def load_yaml(
    path: Path | str, model: type[Model], content: bytes | None = None, **context: object
) -> Model:
    """Raises `InputError`. Validators receive `context`, plus the file's folder as "folder".

    If `content` is given it is read in place of the file, to check a change before it is saved.
    """
    file, collecting = Path(path), gc.isenabled()
    gc.disable()  # Loading makes no cycles, and the collector would double a large file's time.
    try:
        root = _parse(file, read_yaml_bytes(file) if content is None else content, model)
        context.setdefault("folder", file.absolute().parent)
        while True:
            try:
                return model.model_validate(root.value, context=context)
            except ValidationError as error:
                details = error.errors(include_url=False)
            if not sum(_retype(root, detail) for detail in details):
                raise InputError(_report(path, root, model, details))
    finally:
        if collecting:
            gc.enable()


def _report(
    path: Path | str, root: YamlNode, model: type[BaseModel], details: list[ErrorDetails]
) -> str:
    """One problem per value, in file order. Missing keys go last: a typo often causes them."""
    first: dict[tuple[bool, int, str], ErrorDetails] = {}
    for detail in details:
        keys, nodes = _follow(root, detail["loc"])
        first.setdefault((detail["type"] == "missing", nodes[-1].line, str(keys)), detail)
    problems = []
    for detail in (first[at] for at in sorted(first)[:_MAX_PROBLEMS]):
        keys, nodes = _follow(root, _location(detail))
        problem = problem_of(detail, model, nodes[-1].text)
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:80]}" for key in keys)
        place = f"{path}:{nodes[-1].line}"
        problems.append(f"{place}: {where[1:]}: {problem}" if where else f"{place}: {problem}")
    if len(first) > _MAX_PROBLEMS:
        problems.append(f"and {len(first) - _MAX_PROBLEMS} more")
    return "\n".join(problems)


def read_yaml_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def _parse(path: Path, content: bytes, model: type[BaseModel]) -> YamlNode:
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // MiB} MiB")
    try:
        root = read_tree(content)
    except TreeError as error:
        raise InputError(f"{path}:{error.line}: {error}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise InputError(f"{path}:{line}: {error.reason}; save the file as UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(_describe_syntax(path, content, error)) from None
    if root is None or not isinstance(root.value, dict):
        raise InputError(f"{path}: holds no keys; start with `{next(iter(model.model_fields))}:`")
    return root


def _describe_syntax(path: Path, content: bytes, error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    if "nesting depth" in (error.problem or ""):
        return f"{path}:{line + 1}: {TOO_DEEP}"
    problem = f"{path}:{line + 1}: not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != line:
        problem += f" {error.context} from line {error.context_mark.line + 1}"
    nearby = b"".join(content.splitlines()[max(0, line - 1) : line + 1])
    for suspect, advice in _SYNTAX_ADVICE.items():
        if suspect.encode() in nearby:
            return f"{problem}; {advice}"
    return (
        f"{problem}; check the indentation, put a space after each colon, "
        "and quote a value that holds punctuation"
    )


def _follow(root: YamlNode, loc: Keys) -> tuple[list[str | int], list[YamlNode]]:
    """Follows pydantic's error location through the file. Returns the keys and nodes on the way."""
    keys, nodes = [], [root]
    for key in loc:
        if (child := (nodes[-1].children or {}).get(key)) is not None:
            keys.append(key)
            nodes.append(child)
    return keys, nodes


def _retype(root: YamlNode, detail: ErrorDetails) -> bool:
    """Fixes a scalar whose type only the schema can tell, and returns whether it did.

    `3.10` becomes text where text is expected, and an empty value becomes an empty section or list.
    """
    keys, nodes = _follow(root, detail["loc"])
    node = nodes[-1]
    if node.text is None or isinstance(node.value, str | dict | list):
        return False
    if detail["type"] == "string_type" and node.value is not None:
        node.value = node.text
    elif detail["type"] in _MAPPINGS + _LISTS and node.value is None:
        node.value = [] if detail["type"] in _LISTS else {}
    else:
        return False
    nodes[-2].value[keys[-1]] = node.value
    return True


def _location(detail: ErrorDetails) -> Keys:
    cause = detail.get("ctx", {}).get("error")
    return detail["loc"] + (cause.keys if isinstance(cause, MisplacedValueError) else ())


def problem_of(detail: ErrorDetails, model: type[BaseModel], written: str | None = None) -> str:
    """Says what is wrong and how to fix it, but not where. `written` is the value's source text."""
    kind, loc = detail["type"], detail["loc"]
    if (cause := detail.get("ctx", {}).get("error")) is not None:
        return str(cause)
    if kind == "missing":
        return f"the key {loc[-1]!r} is missing; add it"
    if kind in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"unknown key; {suggest(str(loc[-1]), _keys_at(model, loc[:-1]))}"
    if kind in _MAPPINGS:
        return "expected `key: value` lines, indented under it"
    if kind in _LISTS:
        return "expected a list, as in [a, b]"
    if detail["input"] is None:
        return "has no value; give one or remove the key"
    problem = detail["msg"].replace("Input should", "should").split(", unable")[0]
    return problem if written is None or loc[-1] == "[key]" else f"{problem}, not {written[:60]!r}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Advice for an unknown word: the closest of the choices, or else the list of them."""
    choices = list(choices)
    if close := get_close_matches(word[:80].lower(), choices, n=1, cutoff=0.65):
        return f"did you mean {close[0]!r}?"
    return f"use one of: {', '.join(choices)}"


def _keys_at(annotation: Any, keys: Keys) -> list[str]:
    """The keys that the section at `keys` accepts."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _keys_at(arguments[0], keys)
    if origin in (dict, list, tuple):
        return _keys_at(arguments[1 if origin is dict else 0], keys[1:])
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        if not keys:
            return list(fields)
        field = fields.get(str(keys[0]))
        return _keys_at(field.annotation, keys[1:]) if field else []
    return [key for argument in arguments for key in _keys_at(argument, keys)]


def load_record(
    given: Model | Mapping[str, Any] | Path | str, model: type[Model], **context: object
) -> Model:
    """Loads `model` from a YAML file's path, or from equivalent data. Raises `InputError`."""
    if isinstance(given, Path | str):
        return load_yaml(given, model, None, **context)
    try:
        return model.model_validate(given, context=context or None)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, _location(detail)))}: {problem_of(detail, model)}"
            for detail in error.errors()[:_MAX_PROBLEMS]
        )
        raise InputError("\n".join(problems)) from None


def label_of(given: object, otherwise: str) -> str:
    """What error messages call an input of `load_record`: its path, if it is a file."""
    return str(given) if isinstance(given, Path | str) else otherwise


def file_digest(path: Path) -> str | None:
    """A YAML file's SHA-256, to compare it between machines. None if unreadable or too large."""
    try:
        small = path.is_file() and path.stat().st_size <= MAX_FILE_BYTES
        return hashlib.sha256(path.read_bytes()).hexdigest() if small else None
    except OSError:
        return None
