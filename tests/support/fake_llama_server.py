"""A `llama-server` with faults that the real one cannot be made to show on demand.

A request's `script` is a list of steps: text to send, seconds to wait, or null to hang up. It
passes for a CUDA build, and puts no layer on a GPU.
"""

import asyncio
import shlex
import sys
from pathlib import Path


def write_fake_llama_server(folder):
    """While `folder/slow` exists, its loads wait."""
    from tests.support.llama_server_shim import write_program

    folder.mkdir(exist_ok=True)
    command = shlex.join([sys.executable, "-m", __name__, str(folder)])
    root = shlex.quote(str(Path(__file__).parents[2]))
    return write_program(folder / "llama-server", f'PYTHONPATH={root} exec {command} "$@"')


async def answer(request):
    body = await request.json()
    if "script" not in body:
        choice = {"index": 0, "finish_reason": "stop", "message": {"content": "Paris"}}
        return web.json_response({"choices": [choice]})
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await stream.prepare(request)
    for step in body["script"]:
        if step is None:
            request.transport.close()
        elif isinstance(step, str):
            await stream.write(step.encode())
        else:
            await asyncio.sleep(step)
    return stream


async def slots(_):
    return web.json_response([])


async def serve(folder, words):
    while (folder / "slow").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    print("load_tensors: offloaded 0/5 layers to GPU", flush=True)
    app = web.Application(client_max_size=0)
    app.add_routes([web.post("/v1/{route:.*}", answer), web.get("/slots", slots)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.UnixSite(runner, words[words.index("--host") + 1]).start()
    print("main: model loaded", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    if "--host" in sys.argv:
        from aiohttp import web

        asyncio.run(serve(Path(sys.argv[1]), sys.argv[2:]))
    else:
        print("version: 0 (fake)\n  CUDA0: fake")
