"""The API key and the admin key: from the environment, or the file that `roost serve` wrote."""

import os
import secrets
from pathlib import Path

from placement.storage.home import roost_home


def api_key() -> str | None:
    return os.environ.get("ROOST_API_KEY", "").strip() or None


def chosen_admin_key() -> str | None:
    return os.environ.get("ROOST_ADMIN_KEY", "").strip() or None


def stored_admin_key(port: int) -> str | None:
    try:
        return _admin_key_path(port).read_text().strip()
    except OSError:
        return None


def make_admin_key(port: int) -> str:
    """Makes the admin key for a run that was given none, in a file only this user can read."""
    key, path = secrets.token_urlsafe(32), _admin_key_path(port)
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    path.touch(mode=0o600)
    path.write_text(key)
    return key


def _admin_key_path(port: int) -> Path:
    return roost_home() / "keys" / f"admin-{port}"
