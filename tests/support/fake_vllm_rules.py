"""What vLLM 0.36 asks of a launch, for the fake one. It shares no sums with `fit`.

tests/serve_apps/engines/vllm/test_launches.py holds these to the real one.
"""

from itertools import pairwise
from math import ceil

from placement.headers import read_safetensors

BLOCK_TOKENS = 64
MEDIA_TOKENS = {"gemma4": 2496}


def needed_kv_bytes(config, *, context, batch, stages, ranks, kv_type):
    """For one request, and the block that it sets aside. Recurrent state is left out.

    `stages` has the layers of each pipeline stage, or is None for one stage.
    """
    shape = read_safetensors(config, [])
    stages = stages or [shape.layers]
    whole, dims, fp8 = shape.before[-1], shape.dims, kv_type.startswith("fp8")
    if dims.index_length:
        token_bytes = {"full": (656 if fp8 else 1152) + 132}
    else:
        token_bytes = {}
        for kind in ("full", "window"):
            if layers := getattr(whole, f"{kind}_layers"):
                values = getattr(whole, f"{kind}_values") // layers
                heads = values // (2 * dims.key_length) if kind == "full" else dims.kv_heads
                token_bytes[kind] = values // min(ranks, max(heads, 1)) * (1 if fp8 else 2)
    if not token_bytes:
        return 0
    counts = {kind: getattr(whole, f"{kind}_layers") for kind in token_bytes}
    fewest, most = min(counts.values()), max(counts.values())
    groups = {k: ceil(n / (most if most < 1.5 * fewest else fewest)) for k, n in counts.items()}
    page_bytes, blocks = BLOCK_TOKENS * max(token_bytes.values()), 1
    for kind, size in token_bytes.items():
        held = context
        if kind == "window":  # Async scheduling keeps one more batch under way than it has stages.
            held = min(context, dims.window - 1 + (len(stages) + 1) * batch)
        blocks += groups[kind] * (ceil(held / (page_bytes // size)) + (kind == "window"))
    ends = [sum(stages[:at]) for at in range(len(stages) + 1)]
    widest = max(
        ceil(getattr(shape.blocks(start, stop), f"{kind}_layers") / groups[kind])
        for start, stop in pairwise(ends)
        for kind in groups
    )
    return blocks * widest * page_bytes


def media_tokens(config):
    """Of the largest image or video that it must take in one batch."""
    return MEDIA_TOKENS.get(config["model_type"], 0)
