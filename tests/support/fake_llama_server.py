"""An imagined CUDA build of `llama-server`, whose streams can be scripted.

It books on each GPU the share of the file that its arguments put there, and logs its arguments.
A request's `script` is a list of steps: text to send, seconds to wait, or null to hang up.
"""

import asyncio
import json
import os
import shlex
import sys
from pathlib import Path


def write_fake_llama_server(folder, nvml):
    """`folder/arguments.jsonl` gets a line for each start. While `folder/no-gpu` exists, it loads
    no layer on a GPU, and while `folder/slow` does, its loads wait."""
    from tests.support.llama_server_shim import write_program

    folder.mkdir(exist_ok=True)
    command = shlex.join([sys.executable, "-m", __name__, str(folder), str(nvml.folder)])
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


def take_gpus(folder, nvml, options):
    from placement.headers import read_gguf
    from tests.support.fake_nvml import book

    with Path(options["--model"]).open("rb") as file:
        shape = read_gguf([file])
    layers = 0 if (folder / "no-gpu").exists() else int(options["--gpu-layers"])
    experts = shape.before[int(options.get("--n-cpu-moe", 0))].expert_bytes
    size = (shape.weight_bytes - experts) * layers // (shape.layers + 1)
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    book(nvml, os.getpid(), dict.fromkeys(gpus, size // len(gpus)))
    print(f"load_tensors: offloaded {layers}/{shape.layers + 1} layers to GPU", flush=True)


async def serve(folder, nvml, words):
    options = dict(zip(words, words[1:], strict=False))  # noqa: RUF007
    with (folder / "arguments.jsonl").open("a") as log:
        print(json.dumps(options | {"gpus": os.environ["CUDA_VISIBLE_DEVICES"]}), file=log)
    while (folder / "slow").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    if "--gpu-layers" in options:
        take_gpus(folder, nvml, options)
    app = web.Application(client_max_size=0)
    app.add_routes([web.post("/v1/{route:.*}", answer), web.get("/slots", slots)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.UnixSite(runner, options["--host"]).start()
    print("main: model loaded", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    if "--host" in sys.argv:
        from aiohttp import web

        asyncio.run(serve(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
    else:
        print("version: 0 (imagined)\n  CUDA0: imagined")
