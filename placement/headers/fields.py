"""Reads a header's keys with type and range checks, so that an error can name the bad key."""

import reprlib
from collections.abc import Mapping

from placement.errors import ModelError

MAX_LAYERS = 1024
MAX_TENSORS = 1_000_000
MAX_NUMBER = 2**32


class HeaderError(ModelError):
    """A header is truncated, foreign, inconsistent or past a limit. Callers add the file's name."""


class Fields:
    """The keys of a GGUF header or of `config.json`. A null counts as absent."""

    def __init__(self, values: Mapping[str, object], where: str, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise HeaderError(f"{where} must hold a JSON object")
        self.values, self._where, self._prefix = values, where, prefix

    def get(self, key: str) -> object:
        return self.values.get(self._prefix + key)

    def number(self, *keys: str, default: int | None = None, limit: int = MAX_NUMBER) -> int:
        """The first of `keys` that is set. With no `default`, one must be set, and positive."""
        for key in keys:
            if (value := self.get(key)) is not None:
                return self._checked(key, value, 1 if default is None else 0, limit)
        if default is None:
            raise HeaderError(f"{self._where} has no {self._prefix}{keys[0]}")
        return default

    def per_layer(self, key: str, layers: int, default: int) -> list[int]:
        value = self.get(key)
        if not isinstance(value, list):
            return [self.number(key, default=default)] * layers
        return [self._checked(key, item, 0, MAX_NUMBER) for item in self.items(key, layers)]

    def items(self, key: str, layers: int) -> list[object]:
        value = self.get(key)
        if not isinstance(value, list | str) or len(value) < layers:
            raise self.wrong(key, f"an entry for each of the {layers} layers")
        return list(value[:layers])

    def text(self, key: str) -> str:
        value = self.get(key)
        if value is None:
            return ""
        if not isinstance(value, str) or len(value) > 200 or not value.isprintable():
            raise self.wrong(key, "a short name")
        return value

    def section(self, key: str) -> "Fields":
        value = self.get(key)
        if value is not None and not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return Fields(value or {}, f"{key} in {self._where}")

    def wrong(self, key: str, wanted: str) -> HeaderError:
        found = reprlib.repr(self.get(key))
        return HeaderError(f"{self._prefix}{key} in {self._where} must be {wanted}, not {found}")

    def _checked(self, key: str, value: object, least: int, limit: int) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, int) or not least <= value <= limit:
            raise self.wrong(key, f"a whole number from {least} to {limit:,}")
        return int(value)
