"""Matches the name in a request to a model, and suggests names when none matches."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from placement.config.yaml_file import MisplacedValueError

MAX_NAME_LENGTH = 256
_NEAR_CANDIDATES = 50
_MAX_SUGGESTIONS = 5


def folded(name: str) -> str:
    """The form in which names are compared: lower case, with no trailing `:latest` or `-GGUF`."""
    return name.lower().removesuffix(":latest").removesuffix("-gguf")


def check_name(name: str) -> str:
    if not (name.isprintable() and folded(name).strip() and len(name) <= MAX_NAME_LENGTH):
        raise ValueError(f"a name is 1 to {MAX_NAME_LENGTH} printable characters; rename it")
    return name


def index_names(aliases: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Maps each folded name and alias to its model. Raises if two models share one."""
    index: dict[str, str] = {}
    names = [(model, model) for model in aliases]
    names += [(alias, model) for model in aliases for alias in aliases[model]]
    for name, model in names:
        if (owner := index.setdefault(folded(name), model)) != model:
            raise MisplacedValueError(
                ("models", model) if name == model else ("models", model, "aliases"),
                f"{name!r} already means the model {owner!r} (names ignore letter case and a "
                "trailing -GGUF or :latest); rename one of them",
            )
    return index


def near_names(name: str, index: Mapping[str, str]) -> list[str]:
    """The models whose names look most like `name`, best first."""
    wanted = folded(name[:MAX_NAME_LENGTH])
    # difflib is slow and any client can send a wrong name, so shortlist by letter pairs first.
    pairs = list({wanted[at : at + 2] for at in range(len(wanted) - 1)})[:24]
    shortlist = sorted(index, key=lambda key: -sum(map(key.__contains__, pairs)))
    del shortlist[_NEAR_CANDIDATES:]
    close = get_close_matches(wanted, shortlist, n=_MAX_SUGGESTIONS)
    close += [key for key in shortlist if wanted and (wanted in key or key in wanted)]
    return list(dict.fromkeys(index[key] for key in close))[:_MAX_SUGGESTIONS]
