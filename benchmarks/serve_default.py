"""Ray Serve's default path to an engine: proxy, gateway, deployment handle, runner.

Usage: python -m benchmarks.serve_default ENGINE_URL PORT
"""

import signal
import sys

from serve_apps.ray.embedded import embedded_ray


def deploy(engine_url, port):
    import aiohttp
    from ray import serve
    from starlette.responses import StreamingResponse

    deployment = serve.deployment(
        max_ongoing_requests=1000,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )

    @deployment
    class Runner:
        async def __init__(self):
            self.session = aiohttp.ClientSession(engine_url)

        async def relay(self, body):
            async with self.session.post("/v1/chat/completions", data=body) as reply:
                async for chunk in reply.content.iter_any():
                    yield chunk

    @deployment
    class Gateway:
        def __init__(self, runner):
            self.runner = runner.options(stream=True)

        async def __call__(self, request):
            chunks = self.runner.relay.remote(await request.body())
            return StreamingResponse(chunks, media_type="text/event-stream")

    serve.start(http_options={"port": port}, logging_config={"enable_access_log": False})
    serve.run(Gateway.bind(Runner.bind()))


if __name__ == "__main__":
    with embedded_ray():
        deploy(sys.argv[1], int(sys.argv[2]))
        print("ready", flush=True)
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.pause()
