"""Stock Ray Serve as a peer: one replica that multiplexes llama-cpp-python models.

Usage: python -m benchmarks.peers.multiplexed FOLDER PORT RESIDENT THREADS CONTEXT
"""

import asyncio
import json
import signal
import sys
from collections import Counter, defaultdict

from serve_apps.embedded import embedded_ray


def deploy(folder, port, resident, threads, context):
    from ray import serve
    from starlette.concurrency import iterate_in_threadpool
    from starlette.responses import StreamingResponse

    @serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})
    class Models:
        def __init__(self):
            self.loads = 0
            self.locks = defaultdict(asyncio.Lock)
            self.busy = Counter()
            self.changed = asyncio.Condition()

        @serve.multiplexed(max_num_models_per_replica=resident)
        async def model(self, name):
            from llama_cpp import Llama

            self.loads += 1
            settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
            path = f"{folder}/{name}.gguf"
            llama = await asyncio.to_thread(Llama, path, n_ctx=context, verbose=False, **settings)
            # Serve calls a model's `__del__` on eviction, even in mid-request. Held in a list, it
            # is freed when its last request ends.
            return [llama]

        async def events(self, body):
            name = body["model"]
            async with self.changed:
                await self.changed.wait_for(lambda: self.busy[name] or len(+self.busy) < resident)
                self.busy[name] += 1
            try:
                async with self.locks[name]:
                    (llama,) = await self.model(name)
                    async for chunk in iterate_in_threadpool(llama.create_chat_completion(**body)):
                        yield f"data: {json.dumps(chunk)}\n\n"
                yield "data: [DONE]\n\n"
            finally:
                async with self.changed:
                    self.busy[name] -= 1
                    self.changed.notify_all()

        async def __call__(self, request):
            if request.method == "GET":
                return {"loads": self.loads}
            return StreamingResponse(self.events(await request.json()))

    logging = {"enable_access_log": False, "log_level": "WARNING"}
    serve.start(http_options={"port": port}, logging_config=logging)
    serve.run(Models.bind(), logging_config=logging)


if __name__ == "__main__":
    with embedded_ray():
        deploy(sys.argv[1], *map(int, sys.argv[2:]))
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.pause()
