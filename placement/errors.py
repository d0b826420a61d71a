"""Errors whose message is written for the person who has to act on it."""


class RoostError(Exception):
    """Shown as it is, with no traceback."""

    exit_code = 1


class InputError(RoostError):
    """Bad usage or a bad file. The message names the file, the key and the mend."""

    exit_code = 2


class ModelError(RoostError):
    """A model's files cannot be found, fetched, read, converted or trusted."""

    exit_code = 2
