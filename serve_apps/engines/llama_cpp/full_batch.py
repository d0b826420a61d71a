"""A request that makes llama.cpp take the GPU memory that it otherwise takes on first use.

Its scratch pool, cuBLAS's workspace and a projector's scratch all come after the load. So does the
driver's compiling of kernels, which can take a minute.
"""

import base64
from collections.abc import Iterator
from typing import Any

from serve_apps.engines.interface import EngineOrder
from serve_apps.engines.tasks import task_of

_IMAGE_SIDE = 2048
"""Pixels. A projector scales it down to the most that it takes."""


def full_batch_requests(order: EngineOrder) -> Iterator[tuple[str, dict[str, Any]]]:
    launch = order.placement.launch
    tokens = [1] * max(1, min(launch.ubatch, launch.context - 8))
    if task_of(order) != "generate":
        yield "/embeddings", {"input": tokens}
        return
    brief = {"max_tokens": 2, "ignore_eos": True, "cache_prompt": False, "id_slot": 0}
    if order.files.projector:
        black = b"P5 %d %d 255\n" % (_IMAGE_SIDE, _IMAGE_SIDE) + bytes(_IMAGE_SIDE**2)
        url = f"data:image/x-portable-graymap;base64,{base64.b64encode(black).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        yield "/v1/chat/completions", brief | {"messages": [{"role": "user", "content": content}]}
    yield "/completion", brief | {"prompt": tokens}
