"""Printing for the commands: warnings, plain tables, and text made safe for a terminal."""

import sys
from collections.abc import Sequence

from placement.storage.log_file import printable

__all__ = ["aligned", "printable", "warn"]


def warn(message: str) -> None:
    print(f"roost: {printable(message)}", file=sys.stderr)


def aligned(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose columns are as wide as their widest cells."""
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (heads, *rows)]
