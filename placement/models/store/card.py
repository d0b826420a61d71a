"""What clients want to know of a model that its memory does not depend on."""

import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from math import prod
from pathlib import Path

from fit.units import MiB
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.headers.gguf_file import read_header
from placement.models.convert.support import parse_json
from placement.models.store.records import ModelCard
from placement.models.store.sources import Located, locate

MAX_TEMPLATE_BYTES = 16 * MiB
"""What is searched of each file that may hold a chat template."""
_SIGNS = {
    "tools": re.compile(r"\btools\b"),
    "thinking": re.compile(r"think|reason|<\|channel", re.IGNORECASE),
}
"""How a chat template shows that it has a place for each ability."""
_INFILL_KEYS = ("tokenizer.ggml.fim_suf_token_id", "tokenizer.ggml.suffix_token_id")


def read_card(spec: ModelSpec) -> ModelCard:
    """Downloads no weights. The card is empty if the files cannot be read."""
    with suppress(ModelError, OSError):
        return _card(locate(spec.source), _own_template(spec))
    return ModelCard()


def _own_template(spec: ModelSpec) -> str | None:
    """The one that `args` gives the engine in place of the model's, as a file or as text."""
    for name, value in spec.args.items():
        if name.strip("-").replace("_", "-") in ("chat-template", "chat-template-file"):
            with suppress(OSError, ValueError), Path(str(value)).open(errors="replace") as file:
                return file.read(MAX_TEMPLATE_BYTES)
            return str(value)
    return None


@lru_cache(maxsize=4096)
def _card(model: Located, own_template: str | None) -> ModelCard:
    if model.config:
        abilities = _abilities(own_template or _template_beside_weights(model))
        return ModelCard(file_format="safetensors", abilities=abilities)
    values: dict[str, object] = {}
    counts: Counter[str] = Counter()
    for shard in model.weights:
        with shard.open() as stream:
            header = read_header(stream)
        values |= header.values
        for tensor in header.tensors:
            counts[tensor.kind.name] += prod(tensor.dims)
    templates = (str(v) for key, v in values.items() if key.startswith("tokenizer.chat_template"))
    infills = any(key in values for key in _INFILL_KEYS)
    return ModelCard(
        file_format="gguf",
        parameters=counts.total(),
        quantization=max(counts, key=counts.__getitem__, default=""),
        abilities=_abilities(own_template or "\n".join(templates)) + ("insert",) * infills,
    )


def _template_beside_weights(model: Located) -> str:
    texts = []
    for file in model.settings:
        in_json = file.path.name in ("tokenizer_config.json", "chat_template.json")
        if in_json or file.path.suffix == ".jinja":
            with file.open() as stream:
                text = stream.read(min(file.origin.size, MAX_TEMPLATE_BYTES))
            texts.append(_template_in(text) if in_json else text.decode(errors="replace"))
    return "\n".join(texts)


def _template_in(settings: bytes) -> str:
    parsed = parse_json(settings, "The tokenizer's settings")
    return str(parsed.get("chat_template", "")) if isinstance(parsed, dict) else ""


def _abilities(template: str) -> tuple[str, ...]:
    return tuple(name for name, sign in _SIGNS.items() if sign.search(template))
