"""Questions that the controller puts to every node for an operator. They change nothing."""

from dataclasses import dataclass
from typing import Any

from placement.config.catalogue import Catalogue


@dataclass(frozen=True, slots=True)
class ReadLogs:
    """Asks for the last lines of the engine logs of the model's latest starts."""

    model: str
    lines: int


@dataclass(frozen=True, slots=True)
class ReadModels:
    """Asks for an `Inspection` or an error for each model that can be read within `within_s`."""

    catalogue: Catalogue
    names: tuple[str, ...]
    within_s: float


Subject = ReadLogs | ReadModels


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    subject: Subject


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    value: Any
