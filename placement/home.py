"""Where Roost keeps its state."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def roost_home() -> Path:
    return Path(os.environ.get("ROOST_HOME") or user_cache_path("roost")).expanduser().absolute()
