"""Which requested names mean which model."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from placement.config.yaml_file import MisplacedValueError

MAX_NAME_LENGTH = 256
_NEAR_CANDIDATES = 50


def folded(name: str) -> str:
    """Letter case, Ollama's default tag and one trailing -GGUF are ignored. Nothing else is."""
    return name.lower().removesuffix(":latest").removesuffix("-gguf")


def check_name(name: str) -> str:
    if not (name.isprintable() and folded(name).strip() and len(name) <= MAX_NAME_LENGTH):
        raise ValueError(f"a name is 1 to {MAX_NAME_LENGTH} printable characters; rename it")
    return name


def index_names(aliases: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """From each folded name and alias to its model. Two models may not share one."""
    index: dict[str, str] = {}
    claims = [(model, model) for model in aliases]
    claims += [(alias, model) for model in aliases for alias in aliases[model]]
    for name, model in claims:
        if (owner := index.setdefault(folded(name), model)) != model:
            raise MisplacedValueError(
                ("models", model) if name == model else ("models", model, "aliases"),
                f"{name!r} already means the model {owner!r} (names ignore letter case and a "
                "trailing -GGUF or :latest); rename one of them",
            )
    return index


def near_names(name: str, index: Mapping[str, str], count: int = 5) -> list[str]:
    """The models whose names look most like `name`, best first."""
    wanted = folded(name[:MAX_NAME_LENGTH])
    # difflib is slow, and anyone can ask for a wrong name: shortlist by shared letter pairs.
    pairs = list({wanted[at : at + 2] for at in range(len(wanted) - 1)})[:24]
    shortlist = sorted(index, key=lambda key: -sum(map(key.__contains__, pairs)))
    del shortlist[_NEAR_CANDIDATES:]
    close = get_close_matches(wanted, shortlist, n=count)
    close += [key for key in shortlist if wanted and (wanted in key or key in wanted)]
    return list(dict.fromkeys(index[key] for key in close))[:count]
