"""Errors whose message is written for the person who has to act on it."""

from typing import Any


class RoostError(Exception):
    """The command line prints the message, with no traceback, and exits with `exit_code`."""

    exit_code = 1


class InputError(RoostError):
    """Bad usage or a bad file. The message names the file, the key and how to fix it."""

    exit_code = 2


class ModelError(RoostError):
    """A model's files cannot be found, fetched, read, converted or trusted."""

    exit_code = 2


class RequestFailed(RoostError):
    """What a Serve handle raises. `error` is the object that the HTTP API would have sent."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error)
        self.error = error

    def __str__(self) -> str:
        return str(self.error["message"])
