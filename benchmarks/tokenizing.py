"""The memory that llama.cpp takes to tokenize the largest chat message that the gateway passes."""

import asyncio
import json
import re
import tempfile
from pathlib import Path

from fit.units import KiB, MiB
from placement.config.catalogue import ModelSpec
from serve_apps.calls import ApiError, Call
from serve_apps.gateway.requests.lengths import refuse_too_long
from tests.support import engines
from tests.support.models import smol_gguf

CONTEXTS = (8192, 32768)
UNITS = {
    "prose": (Path(__file__).parents[1] / "LICENSE").read_text(),
    "digits": "1",
    "spaces": " ",
    "lines of spaces": " " * 60_000 + "a",
}


def call_of(unit: str, size: int) -> Call:
    request = engines.chat(f"a{(unit * (size // len(unit) + 1))[:size]}a")
    return Call(engines.CHAT, "chat", json.dumps(request).encode(), request)


async def largest_passed(unit: str, context: int) -> int:
    """To within 2%, for a model that is loaded."""
    spec, low, high = ModelSpec(source=str(smol_gguf()), context=context), 0, 4 * MiB
    while high - low > high // 50:
        middle = (low + high) // 2
        try:
            await refuse_too_long(call_of(unit, middle), spec, context)
            low = middle
        except ApiError:
            high = middle
    return low


def status_bytes(pid: int, key: str) -> int:
    return int(re.findall(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * KiB


async def main(logs: str) -> None:
    async with engines.running_host(logs) as host:
        for context in CONTEXTS:
            for name, unit in UNITS.items():
                size = await largest_passed(unit, context)
                engine = await engines.load(host, engines.order_for(smol_gguf()))
                await engine.count_tokens(engines.CHAT, call_of(unit, 1).body)
                Path(f"/proc/{engine.pid}/clear_refs").write_text("5")  # Resets the peak.
                before = status_bytes(engine.pid, "VmRSS")
                tokens = await engine.count_tokens(engines.CHAT, call_of(unit, size).body)
                rise = (status_bytes(engine.pid, "VmHWM") - before) / MiB
                print(f"{context} {name}: {size // KiB} KiB, {tokens} tokens, {rise:.0f} MiB")
                engine.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
