"""The program behind `FakeVllm`. Its options, log lines, errors and quirks follow vLLM 0.36."""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pynvml
from aiohttp import web

from fit.units import GiB, MiB
from tests.support.fake_nvml import book

CONTEXT_BYTES = 400 * MiB
DEFAULTS = {
    "weights": None,  # Bytes, over all its GPUs.
    "start_s": 0.0,
    "sleep_s": 0.0,  # Also the time to wake.
    "token_s": 0.002,
    "prefill_s": 0.0,  # For each token of the prompt.
    "sleep_leaves": CONTEXT_BYTES,  # Bytes on each GPU after a sleep that reports success.
    "sleep_fails": False,
    "wake_fails": False,  # It runs out of memory half way, and lives on.
    "reload_fails": False,
    "reload_spoils": False,  # After sleep level 2 it reports success, with other weights.
    "kv_needs": 0,  # Bytes for one request, where that is not to be worked out from its config.
    "media_tokens": 0,  # Of one image, which it must take in one batch.
    "takes_tools": False,  # Its chat template has a place for them.
    "no_gpu": False,  # It allocates nothing. With "announced" its log says so too.
    "worker": False,  # A child holds the memory, and outlives the server unless it is killed.
    "hang": False,  # The core stands still, while /health answers 200.
    "dies": "",  # Its last words at start.
}
_VALUED = """
    uds served-model-name kv-cache-dtype allowed-media-domains distributed-executor-backend runner
    master-addr dtype seed tool-call-parser reasoning-parser chat-template compilation-config
"""
_NUMBERS = {
    "max-model-len": 2048,
    "max-num-seqs": 256,
    "max-num-batched-tokens": 8192,
    "kv-cache-memory-bytes": 0,
    "tensor-parallel-size": 1,
    "pipeline-parallel-size": 1,
    "nnodes": 1,
    "node-rank": 0,
    "master-port": 29501,
    "gpu-memory-utilization": 0.92,
    "cpu-offload-gb": 0.0,
    "mm-processor-cache-gb": 4.0,
}
_SWITCHES = """
    log-error-stack disable-uvicorn-access-log enable-prompt-tokens-details enable-sleep-mode
    headless enforce-eager enable-auto-tool-choice enable-prefix-caching
"""


def parse():
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model_tag")
    for name in _VALUED.split():
        parser.add_argument(f"--{name}")
    for name, default in _NUMBERS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction)
    args = parser.parse_args()
    if args.enable_auto_tool_choice and not args.tool_call_parser:
        sys.exit("TypeError: Error: --enable-auto-tool-choice requires --tool-call-parser")
    return args


def say(line):
    print(f"(EngineCore pid={os.getpid()}) INFO {line}", flush=True)


def core_dies(error):
    """Its own traceback is followed by the server's, which does not repeat the cause."""
    print(f"(EngineCore pid=1) ERROR 01-01 00:00:00 [core.py:1510] {error}")
    print('(APIServer pid=2)   File "contextlib.py", line 210, in __aenter__\n' * 60, flush=True)
    sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")


def refusal(message, status=400):
    error = {"message": message, "type": "BadRequestError", "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


def prompt_tokens(body):
    texts = [str(message["content"]) for message in body.get("messages", ())]
    return len(" ".join(texts or [body["prompt"]]).split())


class Server:
    def __init__(self, folder, nvml):
        self.folder, self.nvml, self.args = Path(folder), nvml, parse()
        self.name = self.args.served_model_name
        self.gpus = [uuid for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if uuid]
        self.holder = os.getpid()
        self.awake = asyncio.Event()
        self.slots = asyncio.Semaphore(self.args.max_num_seqs)
        self.running = {}  # Each request's tokens in the KV pool.
        self.asleep = set()  # Of "weights" and "kv_cache".
        self.sound = True  # Its weights are those of its files.
        self.prompt_total = self.generation_total = 0

    def told(self, key):
        told = json.loads((self.folder / "behaviours.json").read_text())
        return (DEFAULTS | told["*"] | told.get(self.name, {}))[key]

    def record(self, event, **more):
        with (self.folder / "events.jsonl").open("a") as file:
            file.write(json.dumps({"model": self.name, "event": event, "at": time.time(), **more}))
            file.write("\n")

    def hold(self, size):
        if self.nvml and not self.told("no_gpu"):
            book(self.nvml, self.holder, dict.fromkeys(self.gpus, size))

    def full_bytes(self):
        files = Path(self.args.model_tag).glob("*.safetensors")
        weights = self.told("weights") or sum(file.stat().st_size for file in files) or GiB
        kept = weights // max(1, len(self.gpus)) - int(self.args.cpu_offload_gb * GiB)
        return max(0, kept) + self.args.kv_cache_memory_bytes + CONTEXT_BYTES

    def gpu_memory(self):
        if not self.nvml or self.told("no_gpu"):
            return []
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByUUID, self.gpus)
        return list(map(pynvml.nvmlDeviceGetMemoryInfo, handles))

    async def start(self):
        args = self.args
        listener = socket.socket(socket.AF_UNIX)
        if not args.headless:
            listener.bind(args.uds)  # Long before it listens.
        self.record("starting", args=vars(args), env=dict(os.environ))
        if self.told("dies"):
            sys.exit(self.told("dies"))
        world = args.tensor_parallel_size * args.pipeline_parallel_size
        if self.gpus and world != len(self.gpus) * args.nnodes:
            sys.exit("ValueError: World size is not the number of available GPUs")
        device = "cuda" if self.gpus and self.told("no_gpu") != "announced" else "cpu"
        say(f"Initializing a V1 LLM engine (v0.36.0) with config: device_config={device}, seed=0")
        for memory in self.gpu_memory():
            figures = f"{memory.free / GiB:.2f}/{memory.total / GiB:.2f} GiB"
            if memory.free < memory.total * args.gpu_memory_utilization:
                core_dies(f"ValueError: Free memory on device cuda:0 ({figures}) on startup")
            if memory.free < self.full_bytes():
                core_dies("torch.OutOfMemoryError: CUDA out of memory.")
        self.check_sizes()
        if self.told("worker"):
            code = (
                "import mmap, os, time\n"
                "file = open(f'/dev/shm/psm_fake{os.getpid()}', 'w+b'); file.truncate(4096)\n"
                "kept = mmap.mmap(file.fileno(), 0); print(flush=True); time.sleep(600)"
            )
            worker = await asyncio.create_subprocess_exec(
                sys.executable, "-Sc", code, stdout=subprocess.PIPE
            )
            await worker.stdout.readline()
            self.holder = worker.pid
            self.record("worker", pid=worker.pid)
        self.ranks = await self.meet() if args.nnodes > 1 else []
        self.hold(self.full_bytes())
        await asyncio.sleep(self.told("start_s"))
        say("Model loading took 1.00 GiB memory and 0.100000 seconds")
        if args.headless:
            await asyncio.Future()
        self.awake.set()
        runner = web.AppRunner(self.application(), handler_cancellation=True)
        await runner.setup()
        self.record("started")
        print("INFO:     Application startup complete.", flush=True)
        await web.SockSite(runner, listener).start()
        await asyncio.Future()

    def check_sizes(self):
        args, needed, item = self.args, self.told("kv_needs"), self.told("media_tokens")
        path = Path(args.model_tag, "config.json")
        if path.exists() and self.gpus:
            from tests.support import fake_vllm_rules as rules

            config, split = json.loads(path.read_text()), os.environ.get("VLLM_PP_LAYER_PARTITION")
            item = item or rules.media_tokens(config)
            needed = needed or rules.needed_kv_bytes(
                config,
                context=args.max_model_len,
                batch=args.max_num_batched_tokens,
                stages=split and [int(layers) for layers in split.split(",")],
                ranks=args.tensor_parallel_size,
                kv_type=args.kv_cache_dtype,
            )
        if item > args.max_num_batched_tokens:
            core_dies(
                f"ValueError: Chunked MM input disabled but max_tokens_per_mm_item ({item}) is "
                f"larger than max_num_batched_tokens ({args.max_num_batched_tokens}). Please "
                "increase max_num_batched_tokens."
            )
        if needed > args.kv_cache_memory_bytes:
            core_dies(
                "ValueError: To serve at least one request with the model's max seq len "
                f"({args.max_model_len}), ({round(needed / GiB, 2)} GiB KV cache is needed, which "
                "is larger than the available KV cache memory "
                f"({round(args.kv_cache_memory_bytes / GiB, 2)} GiB)."
            )

    async def meet(self):
        """The first rank listens for the others, and nobody loads before all are there."""
        args, arrivals = self.args, asyncio.Queue()
        place = (args.master_addr, args.master_port)
        if not args.node_rank:
            await asyncio.start_server(lambda _, writer: arrivals.put_nowait(writer), *place)
            return [await arrivals.get() for _ in range(args.nnodes - 1)]
        while True:
            try:
                return [await asyncio.open_connection(*place)]
            except OSError:
                await asyncio.sleep(0.05)

    def application(self):
        app = web.Application(client_max_size=32 * MiB)
        app.router.add_get("/health", self.health)
        app.router.add_get("/metrics", self.metrics)
        app.router.add_post("/tokenize", self.tokenize)
        app.router.add_post("/v1/chat/completions", self.complete)
        app.router.add_post("/v1/completions", self.complete)
        if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
            app.router.add_post("/sleep", self.sleep)
            app.router.add_post("/wake_up", self.wake)
            app.router.add_post("/collective_rpc", self.collective_rpc)
            app.router.add_get("/is_sleeping", self.is_sleeping)
        return app

    async def health(self, _):
        return web.Response()

    async def metrics(self, _):
        values = {
            "num_requests_running": len(self.running),
            "kv_cache_usage_perc": sum(self.running.values()) / self.args.max_model_len,
            "prompt_tokens_total": self.prompt_total,
            "generation_tokens_total": self.generation_total,
            "generation_tokens_created": time.time(),
        }
        labels = f'{{engine="0",model_name="{self.name}"}}'
        return web.Response(
            text="".join(f"vllm:{k}{labels} {float(v)}\n" for k, v in values.items())
        )

    async def tokenize(self, http):
        try:
            body = await http.json()
            tools = len(body.get("tools", ())) if self.told("takes_tools") else 0
            return web.json_response({"count": prompt_tokens(body) + tools})
        except (ValueError, KeyError, TypeError):
            return refusal("1 validation error")

    async def is_sleeping(self, _):
        return web.json_response({"is_sleeping": not self.awake.is_set()})

    async def sleep(self, http):
        level = int(http.query.get("level", 1))
        self.record("sleeping", level=level)
        await asyncio.sleep(self.told("sleep_s"))
        if self.told("sleep_fails"):
            say("AssertionError: Memory usage increased after sleeping.")
            return refusal("Call to sleep method failed", 500)
        self.awake.clear()
        self.asleep, self.sound = {"weights", "kv_cache"}, self.sound and level < 2
        if self.args.enable_sleep_mode:  # Otherwise the weights are outside the pool that it frees.
            self.hold(self.told("sleep_leaves"))
        self.record("slept")
        return web.json_response({"status": "sleeping", "level": level})

    async def wake(self, http):
        self.record("waking")
        await asyncio.sleep(self.told("sleep_s"))
        tags = set(http.query.getall("tags", self.asleep))
        needed = self.full_bytes() - self.told("sleep_leaves") if "weights" in tags else 0
        if self.told("wake_fails") or any(each.free < needed for each in self.gpu_memory()):
            self.hold(self.full_bytes() // 2)
            say("CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:139")
            return refusal("Call to wake_up method failed", 500)
        self.hold(self.full_bytes())
        self.asleep -= tags
        if not self.asleep:
            self.awake.set()
            self.record("woke")
        return web.json_response({"status": "sleeping" if self.asleep else "awake"})

    async def collective_rpc(self, http):
        known = (await http.json())["method"] == "reload_weights"
        if not known or "weights" in self.asleep or self.told("reload_fails"):
            return refusal("Call to collective_rpc method failed", 500)
        self.sound = not self.told("reload_spoils")
        self.record("reloaded")
        return web.json_response({"results": [None]})

    async def complete(self, http):
        try:
            body = await http.json()
            prompt = prompt_tokens(body)
        except (ValueError, KeyError, TypeError):
            say(f"RequestValidationError caught: {await http.text()}")
            return refusal("1 validation error")
        context = self.args.max_model_len
        if (
            body.get("tools")
            and body.get("tool_choice") != "none"
            and not self.args.tool_call_parser
        ):
            return refusal(
                '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'
            )
        if body.get("model") != self.name and "VLLM_SKIP_MODEL_NAME_VALIDATION" not in os.environ:
            return refusal(f"The model `{body.get('model')}` does not exist.", 404)
        if prompt >= context:
            return refusal(
                f"This model's maximum context length is {context} tokens. However, your prompt "
                f"contains at least {context + 1} input tokens, which exceeds this limit even "
                "without any output tokens. Please reduce the length of the input prompt."
            )
        asked = body.get("max_completion_tokens") or body.get("max_tokens")
        if asked and asked > context:
            return refusal(f"max_tokens={asked} cannot be greater than max_model_len={context}.")
        await self.awake.wait()  # A request to a sleeping engine waits, with no error.
        async with self.slots:
            self.running[id(http)] = 0
            try:
                return await self.answer(http, body, prompt, min(asked or 16, context - prompt))
            finally:
                del self.running[id(http)]

    async def step(self, http, tokens, seconds):
        while self.told("hang"):  # noqa: ASYNC110 - another process ends it, through a file
            await asyncio.sleep(0.05)
        await asyncio.sleep(seconds)
        self.running[id(http)] += tokens

    async def answer(self, http, body, prompt, count):
        chat, streamed = "messages" in body, body.get("stream")
        kind = f"chat.completion{'.chunk' if streamed else ''}" if chat else "text_completion"
        head = {"id": "cmpl-1", "object": kind, "created": 0, "model": self.name}
        usage = {"prompt_tokens": prompt, "completion_tokens": count}
        usage["total_tokens"] = prompt + count

        def reply(text, reason):
            message = {"delta" if streamed else "message": {"role": "assistant", "content": text}}
            choice = {"index": 0, "finish_reason": reason} | (message if chat else {"text": text})
            if body.get("echo") and body.get("logprobs") is not None:
                each = -1.5 if self.sound else -9.0
                choice["logprobs"] = {"token_logprobs": [None, *[each] * (prompt + count - 1)]}
            return head | {"choices": [choice]}

        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        if streamed:
            await stream.prepare(http)
        for done in range(0, prompt, 16):
            await self.step(http, min(16, prompt - done), 16 * self.told("prefill_s"))
        self.prompt_total += prompt
        for index in range(1, count + 1):
            await self.step(http, 1, self.told("token_s"))
            self.generation_total += 1
            if streamed:
                chunk = reply("Paris ", "length" if index == count else None)
                await stream.write(f"data: {json.dumps(chunk)}\n\n".encode())
        if not streamed:
            return web.json_response(reply("Paris " * count, "length") | {"usage": usage})
        if (body.get("stream_options") or {}).get("include_usage"):
            last = head | {"choices": [], "usage": usage}
            await stream.write(f"data: {json.dumps(last)}\n\n".encode())
        await stream.write(b"data: [DONE]\n\n")
        return stream


def main(folder, nvml):
    asyncio.run(Server(folder, nvml).start())
