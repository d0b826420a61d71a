"""Parses a model's `source`: a local path, or a repository on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

_HUB = re.compile(
    r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?"
    r"(?:/(?P<file>[^:]+\.gguf)|/?:(?P<quant>[\w.-]+)|/?)",
    re.ASCII | re.IGNORECASE,
)
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class HubSource:
    repo: str
    revision: str = "main"
    file: str | None = None
    quant: str | None = None


def parse_source(source: str) -> HubSource | Path:
    """Raises ValueError."""
    if not source.strip() or "\0" in source:
        raise ValueError("give a path, or hf://org/repo")
    if not re.match(r"\w+://|hf:", source, re.IGNORECASE):
        return Path(source)
    match = _HUB.fullmatch(source)
    if match is None or {"", ".."} & set((match["file"] or "-").split("/")):
        page = re.match(r"https?://(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)", source)
        raise ValueError(
            f"{source!r} is not a source; write hf://{page[1] if page else 'org/repo'}, "
            "with :QUANT or /FILE.gguf after it to choose a GGUF file, or a local path"
        )
    return HubSource(**{key: value for key, value in match.groupdict().items() if value})


def anchored(path: Path, folder: Path, home: Path | None = None) -> Path:
    """Makes `path` absolute, relative to `folder`, with `~` as `home` if that is given.

    Symbolic links are not resolved, because a shard's siblings are found by the link's name.
    """
    if home and path.parts[:1] == ("~",):
        return home.joinpath(*path.parts[1:])
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is no user's home; write the full path") from None
