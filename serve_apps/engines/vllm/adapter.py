"""Finds vLLM and starts it."""

import asyncio
import tempfile
from pathlib import Path

from fit.snapshot import Capabilities
from placement.config.catalogue import ModelSpec
from placement.errors import InputError
from placement.protocol.failures import Cause
from serve_apps.engines.adapter import Adapter, HostContext
from serve_apps.engines.interface import EngineFailed, EngineOrder
from serve_apps.engines.process.environment import check_environment
from serve_apps.engines.request_checks import task_of
from serve_apps.engines.vllm.command import serve_arguments, serve_environment
from serve_apps.engines.vllm.installation import survey, vllm_binary
from serve_apps.engines.vllm.options import REFUSED_ENV, user_arguments
from serve_apps.engines.vllm.parsers import Parsers, choose_parsers
from serve_apps.engines.vllm.server import VllmServer


class VllmAdapter(Adapter):
    def capabilities(self) -> Capabilities | None:
        binary = vllm_binary(self.settings)
        if binary is None or not binary.is_file():
            return None
        # Assume the official GPU build if it cannot be inspected; a load then reports any fault.
        found = survey(binary)
        cpu = found is not None and found.for_cpu
        return Capabilities(
            build=f"vllm {found.version if found else '(version unknown)'}",
            cpu=cpu,
            gpu=not cpu,
            layer_offload=not cpu,
            multi_gpu=not cpu,
            multi_node=not cpu,
            parks_on_gpu=not cpu,
            larger_pool=True,
        )

    def check(self, spec: ModelSpec) -> None:
        user_arguments(spec.args)
        check_environment(spec.env, REFUSED_ENV)
        for key, asked in (("projector", spec.projector), ("draft", spec.draft)):
            if asked:
                raise InputError(f"{key} is for llama.cpp; vllm reads only the model's folder.")

    async def start(self, order: EngineOrder, host: HostContext) -> VllmServer:
        binary = vllm_binary(self.settings)
        if binary is None:
            advice = "`roost doctor --fix` installs it."
            raise EngineFailed.because(Cause.MISSING_ENGINE, "vllm is not installed.", advice)
        files, parsers = order.files, Parsers()
        if task_of(order) == "generate":
            parsers = await asyncio.to_thread(
                choose_parsers, files.path, files.shape.architecture, order.spec.args
            )
        socket, log = host.new_socket(), host.log_path(order)
        command = [str(binary), *serve_arguments(order, socket, parsers)]
        # Not under the run folder, where vLLM's long socket names would exceed the path limit.
        scratch = Path(tempfile.mkdtemp(prefix="roost-vllm-"))
        try:
            group = await host.spawn(command, serve_environment(order, binary, scratch, host.cores))
        except BaseException:
            scratch.rmdir()
            raise
        return VllmServer(order, group, socket, log, parsers, scratch, host.cores)
