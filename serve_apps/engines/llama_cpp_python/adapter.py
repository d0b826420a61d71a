"""Finds and starts llama-cpp-python, and refuses the requests that it cannot serve."""

import importlib.metadata
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fit.snapshot import Capabilities
from placement.config.catalogue import ModelSpec
from placement.errors import InputError
from placement.protocol.failures import Cause
from serve_apps.apis import objects
from serve_apps.engines.adapter import Adapter, HostContext, launcher_command
from serve_apps.engines.interface import EngineFailed, EngineOrder, Unsupported
from serve_apps.engines.llama_cpp.adapter import TUNING
from serve_apps.engines.llama_cpp.server import LlamaServer
from serve_apps.engines.llama_cpp_python.settings import (
    NO_GPU,
    SAMPLING_DEFAULTS,
    Settings,
    user_settings,
)
from serve_apps.engines.process.diagnosis import LogPattern
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.request_checks import task_of

_CPU_ONLY = LogPattern(
    Cause.CPU_ONLY_BUILD,
    NO_GPU,
    "was planned for a GPU, but this build has no CUDA",
    "`roost doctor` prints the command that rebuilds it. Or set `device: cpu`.",
)
_POOLINGS = {"mean": 1, "cls": 2, "last": 3}
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/tokenize")
_UNSUPPORTED_FIELDS = """
    dimensions dry_multiplier dynatemp_range echo lora mirostat suffix top_logprobs with_pieces
    xtc_probability
""".split()  # noqa: SIM905


class LlamaCppPythonAdapter(Adapter):
    def capabilities(self) -> Capabilities | None:
        try:
            package = importlib.metadata.distribution("llama-cpp-python")
        except importlib.metadata.PackageNotFoundError:
            return None
        gpu = any(Path(str(package.locate_file("llama_cpp/lib"))).glob("libggml-cuda*"))
        return Capabilities(
            build=f"llama-cpp-python {package.version}",
            gpu=gpu,
            layer_offload=gpu,
            multi_gpu=gpu,
            parks_on_cpu=True,
        )

    def check(self, spec: ModelSpec) -> None:
        user_settings(spec.args)
        for key, asked in (
            ("projector", spec.projector),
            ("draft", spec.draft),
            ("task: rerank", spec.task == "rerank"),
        ):
            if asked:
                raise InputError(
                    f"{key} is not supported by llama-cpp-python; set `engine: llama.cpp`."
                )

    async def start(self, order: EngineOrder, host: HostContext) -> "LlamaCppPythonServer":
        if problem := self._problem(order):
            raise EngineFailed.because(Cause.BAD_ARGUMENT, problem)
        args = user_settings(order.spec.args)
        socket, threads = host.new_socket(), args.pop("threads", host.cores)
        env = engine_environment(order.placement.parts[0].gpus) | TUNING
        env |= {"OPENBLAS_NUM_THREADS": "1"} | order.spec.env
        command = launcher_command(f"{__package__}.server", site_packages=True)
        settings = json.dumps(asdict(settings_for(order, socket, threads, args)))
        group = await host.spawn([*command, settings], env)
        return LlamaCppPythonServer(order, group, socket, host.log_path(order), threads)

    def _problem(self, order: EngineOrder) -> str | None:
        if self.settings.binary:
            return "engines.llama-cpp-python takes no `binary`: install it beside Roost."
        for lack, needed in (
            ("keep experts in RAM", order.placement.launch.cpu_moe),
            ("split a model across nodes", order.placement.parts[1:]),
            ("rerank", task_of(order) == "rerank"),
        ):
            if needed:
                return f"llama-cpp-python cannot {lack}; set `engine: llama.cpp`."
        return None


class LlamaCppPythonServer(LlamaServer):
    """Reuses `LlamaServer`, because server.py imitates llama-server's progress and token routes."""

    shared_pool = False

    def __init__(
        self, order: EngineOrder, group: ProcessGroup, socket: Path, log: Path, threads: int
    ) -> None:
        super().__init__(order, group, socket, log, threads)
        self.log_patterns = (*self.log_patterns, _CPU_ONLY)
        self.concurrency = 1

    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        refuse_unsupported(route, request)
        return super().adapt(route, request)


def settings_for(order: EngineOrder, socket: Path, threads: int, args: dict[str, Any]) -> Settings:
    launch, shape = order.placement.launch, order.files.shape
    llama: dict[str, Any] = {
        "model_path": str(order.files.path.absolute()),
        "n_ctx": launch.context,
        "n_batch": launch.ubatch,
        "n_ubatch": launch.ubatch,
        "n_threads": threads,
        "n_threads_batch": threads,
        "n_gpu_layers": sum(launch.gpu_layers),
        "tensor_split": list(launch.gpu_layers) or None,
        "type_k": launch.kv_type,
        "type_v": launch.kv_type,
        "flash_attn": launch.flash_attn,
        "embedding": task_of(order) == "embed",
        "use_mmap": True,
        "use_mlock": False,
        "logits_all": False,
        "swa_full": False,
    }
    if llama["embedding"] and shape.pooling != "rank":
        usual = _POOLINGS["last" if shape.causal else "mean"]
        llama["pooling_type"] = _POOLINGS.get(shape.pooling, usual)
    args = dict(args)
    return Settings(
        name=order.placement.model,
        socket=str(socket),
        context=launch.context,
        repack=launch.repack,
        chat_template=args.pop("chat_template", None),
        sampling={name: args.pop(name, value) for name, value in SAMPLING_DEFAULTS.items()},
        llama=llama | args,
    )


def refuse_unsupported(route: str, request: dict[str, Any]) -> None:
    if feature := route if route not in _ROUTES else _unsupported(request):
        raise Unsupported(
            f"llama-cpp-python does not support {feature}. Choose another `engine` for this model."
        )


def _unsupported(request: dict[str, Any]) -> str | None:
    for name in _UNSUPPORTED_FIELDS:
        if request.get(name):
            return f"`{name}`"
    if "content" in request and not request.get("add_special"):
        return "/tokenize without `add_special`"
    if request.get("n") not in (None, 1):
        return "`n` other than 1"
    if (logprobs := request.get("logprobs")) is not None and logprobs is not False:
        return "`logprobs`"
    if request.get("tools") and request.get("tool_choice") != "none":
        return "`tools`"
    prompt = request.get("prompt")
    if isinstance(prompt, list) and sum(isinstance(each, str | list) for each in prompt) > 1:
        return "several texts in `prompt`"
    for message in objects(request.get("messages")):
        if any(part.get("type") != "text" for part in objects(message.get("content"))):
            return "`content` other than text, such as image_url"
    return None
