"""Text from files and from other programs, made safe for a terminal."""

import sys

from placement.storage.log_file import printable

__all__ = ["printable", "warn"]


def warn(message: str) -> None:
    print(f"roost: {printable(message)}", file=sys.stderr)
