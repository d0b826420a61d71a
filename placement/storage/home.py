"""Where Roost keeps its files."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_state_path


def roost_home() -> Path:
    """The cache: Roost can make all of it again, so users may delete it."""
    return Path(os.environ.get("ROOST_HOME") or user_cache_path("roost")).expanduser().absolute()


def roost_state() -> Path:
    """What users told Roost and it cannot make again, such as their keys."""
    return Path(os.environ.get("ROOST_STATE") or user_state_path("roost")).expanduser().absolute()
