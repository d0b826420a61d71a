"""The real engine's peak RSS, started as Roost starts it and with its context filled."""

import asyncio
import re
from base64 import b64encode
from pathlib import Path
from random import Random

from fit.units import KiB
from serve_apps.engines.interface import EngineOrder
from tests.support.engines import CHAT, chat, load, post, running_host

_PIXEL = "data:image/x-portable-pixmap;base64," + b64encode(b"P6 2 2 255 " + bytes(12)).decode()


async def measured_peak_bytes(order: EngineOrder, log_dir: Path, more_prompts=()) -> int:
    """After a prompt as long as the context, a short one in every slot at once, and any more.

    `more_prompts` are lengths. A model with a projector gets one image instead, because the engine
    then takes no prompt made of token ids.
    """
    launch, shape = order.placement.launch, order.files.shape
    random = Random(0)

    async def ask(length: int) -> None:
        tokens = [random.randrange(300, shape.dims.vocab) for _ in range(length)]
        if shape.encoder:
            await post(engine, "/v1/embeddings", {"input": tokens})
        else:
            body = {"prompt": tokens, "max_tokens": 3, "ignore_eos": True}
            await post(engine, "/v1/completions", body)

    async with running_host(log_dir) as host:
        engine = await load(host, order)
        if shape.projector:
            image = {"type": "image_url", "image_url": {"url": _PIXEL}}
            await post(engine, CHAT, chat([image], max_tokens=1))
        else:
            await ask(min(launch.context, shape.train_context) - 8)
            await asyncio.gather(*(ask(8) for _ in range(launch.slots)))
        for length in more_prompts:
            await ask(length)
        status = Path(f"/proc/{engine.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * KiB
