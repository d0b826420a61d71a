"""The real engine's peak RSS, started as Roost starts it and with its context filled."""

import asyncio
import re
from base64 import b64encode
from pathlib import Path
from random import Random

from fit.units import KiB
from serve_apps.engines import EngineOrder
from tests.support.engines import CHAT, chat, load, post, running_host

_PIXEL = "data:image/x-portable-pixmap;base64," + b64encode(b"P6 2 2 255 " + bytes(12)).decode()


async def measured_peak_bytes(order: EngineOrder, log_dir: Path, *, rounds: int = 1) -> int:
    async with running_host(log_dir) as host:
        engine = await load(host, order)
        random = Random(0)
        for _ in range(rounds):
            await fill(engine, order, random)
        return peak_rss_bytes(engine.pid)


async def fill(engine, order: EngineOrder, random: Random) -> None:
    """One prompt as long as the context, then a short one in every slot at once."""
    launch, shape = order.placement.launch, order.files.shape

    async def ask(length: int) -> None:
        tokens = [random.randrange(300, shape.dims.vocab) for _ in range(length)]
        if shape.encoder:
            await post(engine, "/v1/embeddings", {"input": tokens})
        else:
            body = {"prompt": tokens, "max_tokens": 3, "ignore_eos": True}
            await post(engine, "/v1/completions", body)

    if shape.projector:
        # With a projector, the engine takes no prompt made of token ids.
        image = {"type": "image_url", "image_url": {"url": _PIXEL}}
        await post(engine, CHAT, chat([image], max_tokens=1))
        return
    await ask(min(launch.context, shape.train_context) - 8)
    await asyncio.gather(*(ask(8) for _ in range(launch.slots)))


def peak_rss_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * KiB
