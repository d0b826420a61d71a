"""Lets nodes that run different releases of Roost understand each other during an upgrade.

Ray pickles what they send. Python pickles a slotted dataclass by position, so one new field would
shift the others. Here records go by name: the reader drops a field that it does not know, and
gives its default to one that is missing. A field that is added must therefore have a default.
"""

import copyreg
import dataclasses
from functools import cache
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel

from placement.errors import RoostError

_seen: set[type] = set()


def pickle_by_name(*kinds: Any) -> None:
    """Applies to the records in these types, and to all the records that those hold."""
    for kind in kinds:
        pickle_by_name(*get_args(kind))
        if not isinstance(kind, type) or kind in _seen:
            continue
        _seen.add(kind)
        if issubclass(kind, BaseModel):
            copyreg.pickle(kind, _reduce)
            pickle_by_name(*(field.annotation for field in kind.model_fields.values()))
        elif dataclasses.is_dataclass(kind):
            copyreg.pickle(kind, _reduce)
            pickle_by_name(*get_type_hints(kind).values())


@cache
def _names(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, BaseModel):
        return tuple(kind.model_fields)
    return tuple(field.name for field in dataclasses.fields(kind) if field.init)


def _reduce(record: Any) -> tuple[Any, ...]:
    kind: type = type(record)
    return rebuild, (kind, {name: getattr(record, name) for name in _names(kind)})


def rebuild(kind: Any, values: dict[str, Any]) -> Any:
    """Pickles name this function, so it cannot move."""
    known = {name: values[name] for name in _names(kind) if name in values}
    if issubclass(kind, BaseModel):
        return kind.model_construct(**known)
    try:
        return kind(**known)
    except TypeError as error:
        raise RoostError(
            f"Another node runs a release of Roost that this one cannot work with ({error}). "
            "Install the same on every node, and start Roost again."
        ) from None
