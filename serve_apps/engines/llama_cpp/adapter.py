"""Finds llama.cpp and starts it."""

import asyncio
import os
from pathlib import Path

from fit.snapshot import Capabilities
from fit.units import MiB
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.protocol.failures import Cause
from serve_apps.addresses import free_port
from serve_apps.engines.adapter import Adapter, HostContext
from serve_apps.engines.caches import speeds_key, stored_speeds
from serve_apps.engines.interface import EngineFailed, EngineOrder, PartOrder
from serve_apps.engines.llama_cpp.command import PER_SLOT_CONTEXT, server_arguments
from serve_apps.engines.llama_cpp.installed import Program, find_program, machine_kind
from serve_apps.engines.llama_cpp.options import resumable, thread_limit, user_arguments
from serve_apps.engines.llama_cpp.rpc import (
    RPC_ENVIRONMENT,
    RPC_PROGRAM,
    RpcServer,
    rpc_arguments,
)
from serve_apps.engines.llama_cpp.server import LlamaServer
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.request_checks import task_of

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")
TUNING = {
    # How long a thread spins at a barrier before it sleeps. With OpenMP's default of 300,000,
    # threads that share a core spin through each other's CPU time; with too few, every barrier is a
    # sleep. x86 needs fewer spins, because only there does each one pause for tens of cycles.
    "GOMP_SPINCOUNT": "1000" if os.uname().machine == "x86_64" else "30000",
    # glibc otherwise raises these as large blocks are freed, and then never returns freed prompts.
    "MALLOC_MMAP_THRESHOLD_": str(1 * MiB),
    "MALLOC_TRIM_THRESHOLD_": str(2 * MiB),
    # Otherwise a process that fails an assertion keeps its memory while it waits for a debugger.
    "GGML_NO_BACKTRACE": "1",
    # Stops llama.cpp from finding the user's config.ini.
    "XDG_CONFIG_HOME": os.devnull,
}
# Per-thread malloc arenas grow a page at a time, which slows loading a tokenizer by a tenth.
_CPU_TUNING = {"MALLOC_ARENA_MAX": "1"}


class LlamaServerAdapter(Adapter):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._measured: set[str] = set()
        """GPU launches that have already been warmed up and measured; later starts skip that."""

    def capabilities(self) -> Capabilities | None:
        program = find_program(self.settings)
        if program is None or not program.path.is_file():
            return None
        gpu, key = program.has_cuda, speeds_key(program.path, machine_kind())
        return Capabilities(
            build=program.build,
            gpu=gpu,
            layer_offload=gpu,
            expert_offload=gpu,
            multi_gpu=gpu,
            multi_node=program.rpc_server is not None and program.knows("--rpc"),
            parks_on_cpu=True,
            larger_pool=program.knows(PER_SLOT_CONTEXT),
            speeds=stored_speeds(key),
            speeds_key=key,
        )

    def check(self, spec: ModelSpec) -> None:
        user_arguments(spec.args)

    async def start(self, order: EngineOrder, host: HostContext) -> LlamaServer:
        if (program := find_program(self.settings)) is None:
            raise _missing("llama.cpp")
        if SYSTEM_CONFIG.exists():
            message = f"llama.cpp would take options from {SYSTEM_CONFIG}, outside the plan."
            advice = "Move that file to ~/.config/llama.cpp/, which engines do not read."
            raise EngineFailed.because(Cause.BAD_ARGUMENT, message, advice)
        socket, threads = host.new_socket(), thread_limit(order.spec.args) or host.cores
        arguments = await asyncio.to_thread(server_arguments, order, socket, threads, program.knows)
        group = await host.spawn([*program.command, *arguments], _environment(order))
        server = LlamaServer(order, group, socket, host.log_path(order), threads)
        # Builds that predate PER_SLOT_CONTEXT cannot continue a chat once reasoning has begun.
        server.continues_answers = PER_SLOT_CONTEXT in arguments and resumable(order.spec.args)
        # With LoRA adapters in `args`, requests set their own scales, which a saved slot loses.
        if task_of(order) == "generate" and not any("lora" in key for key in order.spec.args):
            server.state_format = _state_format(order, program)
        launch = repr((program.path, order.spec, order.placement.launch, order.part.gpus))
        server.runs_full_batch = bool(order.part.gpus) and launch not in self._measured

        def remember(_: object) -> None:
            if server.runs_full_batch and server.measurable:
                self._measured.add(launch)

        server.settled.add_done_callback(remember)
        return server

    async def start_worker(self, order: PartOrder, host: HostContext) -> RpcServer:
        program = find_program(self.settings)
        if program is None or program.rpc_server is None or order.wiring is None:
            raise _missing(RPC_PROGRAM)
        ip, threads = order.wiring.host, thread_limit(order.spec.args) or host.cores
        port = free_port(ip)
        command = [str(program.rpc_server), *rpc_arguments(order.part, ip, port, threads)]
        group = await host.spawn(command, _environment(order))
        return RpcServer(order, group, host.new_socket(), host.log_path(order), ip, port)


def _environment(order: PartOrder) -> dict[str, str]:
    env = engine_environment(order.part.gpus) | TUNING | ({} if order.part.gpus else _CPU_TUNING)
    return env | (RPC_ENVIRONMENT if order.wiring else {}) | order.spec.env


def _state_format(order: EngineOrder, program: Program) -> str:
    """The key of saved conversations. It omits the context, pool and slots, which may change."""
    launch, spec, loras = order.placement.launch, order.spec, (*order.files.loras, order.spec.loras)
    return repr((program.path, launch.kv_type, launch.flash_attn, spec.args, spec.env, loras))


def _missing(what: str) -> EngineFailed:
    message, advice = f"{what} is not installed.", "`roost doctor --fix` builds it."
    return EngineFailed.because(Cause.MISSING_ENGINE, message, advice)
