"""A request's token counts: those that the engine reported, else an estimate."""

import re
from typing import Any

CHARACTERS_PER_TOKEN = 4
PROMPT_KEYS = (
    *("messages", "prompt", "input", "system", "instructions", "tools"),
    *("query", "documents"),
)
MEDIA_KEYS = frozenset({"image_url", "input_audio", "source", "file_data"})
WALK_LIMIT = 20_000
"""Values looked at in one prompt, which bounds the time that a huge request can take."""

# Generated text cannot match, because a quote inside a JSON string follows a backslash.
_COUNT = re.compile(
    rb'"((?:prompt|completion|input|output|cache_read_input)_tokens|(?:prompt|cache|predicted)_n)"'
    rb": ?(\d{1,9})\b"
)
_WRITING_MS = re.compile(rb'"predicted_ms": ?(\d{1,12}(?:\.\d+)?)[,}]')


def reported(reply: bytes) -> tuple[int | None, int | None]:
    """Input and output tokens from OpenAI's or Anthropic's `usage` or llama.cpp's `timings`."""
    counts = {key: int(value) for key, value in _COUNT.findall(reply)}
    if b"prompt_tokens" in counts:
        return counts[b"prompt_tokens"], counts.get(b"completion_tokens", 0)
    if b"prompt_n" in counts:
        return counts[b"prompt_n"] + counts.get(b"cache_n", 0), counts.get(b"predicted_n")
    if (fresh := counts.get(b"input_tokens")) is not None:
        return fresh + counts.get(b"cache_read_input_tokens", 0), counts.get(b"output_tokens")
    return None, counts.get(b"output_tokens")


def reported_writing_s(reply: bytes) -> float | None:
    """The time in which the answer was generated, from llama.cpp's `timings`."""
    found = _WRITING_MS.search(reply)
    return float(found[1]) / 1000 if found else None


def estimated_input(request: dict[str, Any]) -> int:
    """From the length of the prompt's text. Images and sound count for nothing."""
    values = [request[key] for key in PROMPT_KEYS if key in request]
    characters = 0
    for value in values:
        room = WALK_LIMIT - len(values)
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list) and value and isinstance(value[0], int):
            characters += len(value) * CHARACTERS_PER_TOKEN
        elif isinstance(value, list):
            values += value[:room]
        elif isinstance(value, dict) and len(value) <= room:
            values += [item for key, item in value.items() if key not in MEDIA_KEYS]
    return max(1, characters // CHARACTERS_PER_TOKEN)
