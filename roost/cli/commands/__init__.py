"""One module for each `roost` command, with `add_arguments(parser)` and `run(args)`."""

from pathlib import Path

DEFAULT_CONFIG = Path("models.yaml")
