"""Finds llama-cpp-python and starts it."""

import importlib.metadata
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fit.snapshot import Capabilities
from placement.config.catalogue import ModelSpec
from placement.errors import InputError
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.adapter import Adapter, HostContext, launcher_command
from serve_apps.engines.interface import EngineFailed, EngineOrder
from serve_apps.engines.llama_cpp.adapter import TUNING
from serve_apps.engines.llama_cpp.server import LlamaServer
from serve_apps.engines.llama_cpp_python.limits import refuse_unsupported
from serve_apps.engines.llama_cpp_python.settings import (
    NO_GPU,
    SAMPLING_DEFAULTS,
    Settings,
    user_settings,
)
from serve_apps.engines.process.diagnosis import LogPattern
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.tasks import task_of

_CPU_ONLY = LogPattern(
    Cause.CPU_ONLY_BUILD,
    NO_GPU,
    "was planned for a GPU, but this build has no CUDA",
    "`roost doctor` prints the command that rebuilds it. Or set `device: cpu`.",
)
_POOLINGS = {"mean": 1, "cls": 2, "last": 3}


class LlamaCppPythonAdapter(Adapter):
    def abilities(self) -> Capabilities | None:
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
                raise InputError(f"{key} is beyond llama-cpp-python; set `engine: llama.cpp`.")

    async def start(self, order: EngineOrder, site: HostContext) -> "LlamaCppPythonServer":
        if problem := self._problem(order):
            raise EngineFailed(Failure(cause=Cause.BAD_ARGUMENT, message=problem))
        args = user_settings(order.spec.args)
        socket, threads = site.new_socket(), args.pop("threads", site.cores)
        env = engine_environment(order.placement.parts[0].gpus) | TUNING
        env |= {"OPENBLAS_NUM_THREADS": "1"} | order.spec.env
        command = launcher_command(f"{__package__}.launcher", site_packages=True)
        settings = json.dumps(asdict(settings_for(order, socket, threads, args)))
        group = await site.spawn([*command, settings], env)
        return LlamaCppPythonServer(order, group, socket, site.log_path(order), threads)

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
    """Its server answers the questions about progress and tokens as llama.cpp's does."""

    shared_pool = False

    def __init__(
        self, order: EngineOrder, group: ProcessGroup, socket: Path, log: Path, threads: int
    ) -> None:
        super().__init__(order, group, socket, log, threads)
        self.signs = (*self.signs, _CPU_ONLY)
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
