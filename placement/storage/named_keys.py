"""Stores the keys that `roost keys` hands out, and each key's usage counts.

A key is 256 random bits, so its plain SHA-256 is as safe as a slow hash, and far quicker.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from placement.errors import InputError
from placement.storage.files import exclusively, read_state, write_state

FORMAT_VERSION = 1
API_KEY_NAME, ADMIN_KEY_NAME, HANDLE_KEY_NAME = "ROOST_API_KEY", "ROOST_ADMIN_KEY", "serve-handle"
BUILT_IN_NAMES = (API_KEY_NAME, ADMIN_KEY_NAME, HANDLE_KEY_NAME)
"""The names under which the use of Roost's other keys is counted."""
LOCK_TIMEOUT_S = 10.0
_NAME = re.compile(r"\w[\w.@+-]{0,63}")


@dataclass(frozen=True, slots=True)
class NamedKey:
    sha256: str
    created_at: float


@dataclass(slots=True)
class KeyUse:
    requests: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    last_used_at: float | None = None

    def add(self, more: "KeyUse") -> None:
        self.requests += more.requests
        self.failed += more.failed
        self.input_tokens += more.input_tokens
        self.output_tokens += more.output_tokens
        self.last_used_at = max(self.last_used_at or 0.0, more.last_used_at or 0.0)


@dataclass(frozen=True, slots=True)
class _StoredKeys:
    keys: dict[str, NamedKey]


@dataclass(frozen=True, slots=True)
class _StoredUse:
    use: dict[str, KeyUse]


def new_key() -> str:
    return f"roost-{secrets.token_urlsafe(32)}"


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class KeyStore:
    """Its methods raise `InputError` for a bad name or a damaged file, and `OSError`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "keys.json"
        self.use_path = folder / "key-use.json"
        self._lock_path = folder / "keys.lock"
        """The command line and several Roosts may share the folder."""

    def keys(self) -> dict[str, NamedKey] | None:
        """By name. None if no key was ever added, which is not the same as all being revoked."""
        stored = read_state(self.path, FORMAT_VERSION, _StoredKeys)
        return stored.keys if stored else None

    def add(self, name: str, sha256: str) -> None:
        if not _NAME.fullmatch(name):
            raise InputError(
                "A key's name is at most 64 letters, digits and `_.@+-`, and begins with a letter "
                "or a digit."
            )
        if name in BUILT_IN_NAMES:
            raise InputError(f"The name {name} is Roost's own. Choose another.")
        with self._editing() as keys:
            if same := [other for other in keys if other.casefold() == name.casefold()]:
                raise InputError(f"{same[0]} already has a key. To replace it, revoke it first.")
            keys[name] = NamedKey(sha256, time.time())

    def revoke(self, name: str) -> None:
        if name in (API_KEY_NAME, ADMIN_KEY_NAME):
            raise InputError(f"To change {name}, set that variable and start Roost again.")
        with self._editing() as keys:
            if keys.pop(name, None) is None:
                raise InputError(f"No key is named {name[:64]!r}; `roost keys list` has the names.")

    def use(self) -> dict[str, KeyUse]:
        stored = read_state(self.use_path, FORMAT_VERSION, _StoredUse)
        return stored.use if stored else {}

    def add_use(self, more: Mapping[str, KeyUse]) -> None:
        with exclusively(self._lock_path, LOCK_TIMEOUT_S):
            use = self.use()
            add_up(use, more)
            write_state(self.use_path, FORMAT_VERSION, _StoredUse(use))

    def listing(self) -> list[dict[str, Any]]:
        """Every name that has a key or has been used, as JSON. It holds no digest."""
        keys, use = self.keys() or {}, self.use()

        def row(name: str) -> dict[str, Any]:
            key = keys.get(name)
            state = "active" if key else "built in" if name in BUILT_IN_NAMES else "revoked"
            facts = {"name": name, "state": state, "created_at": key and key.created_at}
            return facts | asdict(use.get(name, KeyUse()))

        return [row(name) for name in sorted(keys.keys() | use.keys())]

    @contextmanager
    def _editing(self) -> Iterator[dict[str, NamedKey]]:
        with exclusively(self._lock_path, LOCK_TIMEOUT_S):
            keys = self.keys() or {}
            yield keys
            write_state(self.path, FORMAT_VERSION, _StoredKeys(keys))


def add_up(total: dict[str, KeyUse], more: Mapping[str, KeyUse]) -> None:
    for name, use in more.items():
        total.setdefault(name, KeyUse()).add(use)
