"""What the doctor reports."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    subject: str
    message: str
    command: tuple[str, ...] = ()
    """The command that mends it, or else the one that shows more."""
    automatic: bool = False
    """`--fix` runs the command."""
