"""Lets nodes that run different releases of Roost understand each other during an upgrade.

Ray pickles messages, and Python pickles a slotted dataclass by position, so one new field would
shift the others. Here records are pickled by field name: the reader drops a field that it does not
know, and uses the default for one that is missing. A new field must therefore have a default.
"""

import copyreg
import dataclasses
from functools import cache
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel

from placement.errors import RoostError

PROTOCOL = 1
"""Releases with the same number can run in one cluster. Others need a full restart of Roost.

Raise it when a pickled class, a deployment's class, a field or a method of the controller is moved,
renamed or removed, or when a new kind of message is added. `ray up` then does the full restart.
"""
FULL_RESTART = (
    "Roost has to be started afresh on all nodes at once. Run `ray up` again. On a cluster of your "
    "own, install the release on every node, run `roost down`, and deploy Roost again."
)

_seen: set[type] = set()


def require_protocol(running: int) -> None:
    """Raises `RoostError` unless this code can work with a Roost that speaks protocol `running`."""
    if running != PROTOCOL:
        raise RoostError(
            f"This release speaks protocol {PROTOCOL}, and the running Roost speaks {running}. "
            + FULL_RESTART
        )


def pickle_by_name(*kinds: Any) -> None:
    """Registers the records in these types, and every record that those contain."""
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
    """Every pickled record names this function, so moving it changes `PROTOCOL`."""
    known = {name: values[name] for name in _names(kind) if name in values}
    if issubclass(kind, BaseModel):
        return kind.model_construct(**known)
    try:
        return kind(**known)
    except TypeError as error:
        raise RoostError(
            f"Another node runs a release of Roost that this one cannot work with ({error}). "
            + FULL_RESTART
        ) from None
