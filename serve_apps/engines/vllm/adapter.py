"""Finds vLLM and starts it."""

import asyncio
import tempfile
from pathlib import Path

from fit.snapshot import Capabilities
from placement.config.catalogue import ModelSpec
from placement.errors import InputError
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.adapter import Adapter, HostContext
from serve_apps.engines.interface import EngineFailed, EngineOrder
from serve_apps.engines.tasks import task_of
from serve_apps.engines.vllm.command import serve_arguments, serve_environment
from serve_apps.engines.vllm.installation import survey, vllm_binary
from serve_apps.engines.vllm.options import check_variables, user_arguments
from serve_apps.engines.vllm.parsers import Parsers, choose_parsers
from serve_apps.engines.vllm.server import VllmServer


class VllmAdapter(Adapter):
    def abilities(self) -> Capabilities | None:
        binary = vllm_binary(self.settings)
        if binary is None or not binary.is_file():
            return None
        # One that cannot be read is taken for the official build: its load names any fault.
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
        check_variables(spec.env)
        for key, asked in (("projector", spec.projector), ("draft", spec.draft)):
            if asked:
                raise InputError(f"{key} is for llama.cpp; vllm reads only the model's folder.")

    async def start(self, order: EngineOrder, site: HostContext) -> VllmServer:
        binary = vllm_binary(self.settings)
        if binary is None:
            advice = "`roost doctor --fix` installs it."
            raise EngineFailed(
                Failure(cause=Cause.MISSING_ENGINE, message="vllm is not installed.", advice=advice)
            )
        files, parsers = order.files, Parsers()
        if task_of(order) == "generate":
            parsers = await asyncio.to_thread(
                choose_parsers, files.path, files.shape.architecture, order.spec.args
            )
        socket, log = site.new_socket(), site.log_path(order)
        command = [str(binary), *serve_arguments(order, socket, parsers)]
        # Not under the run folder: vLLM's long socket names would pass the limit on their paths.
        scratch = Path(tempfile.mkdtemp(prefix="roost-vllm-"))
        try:
            group = await site.spawn(command, serve_environment(order, binary, scratch, site.cores))
        except BaseException:
            scratch.rmdir()
            raise
        return VllmServer(
            order, group, socket, log, parsers=parsers, scratch=scratch, cores=site.cores
        )
