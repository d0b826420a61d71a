"""Finds llama.cpp and starts it."""

import asyncio
import os
from pathlib import Path

from fit.snapshot import Capabilities
from fit.units import MiB
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.protocol.failures import Cause, Failure
from serve_apps.addresses import free_port
from serve_apps.engines.adapter import Adapter, HostContext
from serve_apps.engines.interface import EngineFailed, EngineOrder, PartOrder
from serve_apps.engines.llama_cpp.command import PER_SLOT_CONTEXT, server_arguments
from serve_apps.engines.llama_cpp.installed import machine_kind
from serve_apps.engines.llama_cpp.options import constrains, thread_limit, user_arguments
from serve_apps.engines.llama_cpp.program import Program, find_program
from serve_apps.engines.llama_cpp.rpc import (
    RPC_ENVIRONMENT,
    RPC_PROGRAM,
    RpcServer,
    rpc_arguments,
)
from serve_apps.engines.llama_cpp.server import LlamaServer
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.speeds import speeds_key, stored_speeds
from serve_apps.engines.tasks import task_of

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")
TUNING = {
    # How long a thread spins at a barrier before it sleeps. OpenMP's default of 300,000 makes
    # threads that share a core wait out each other's time slices; too few makes every barrier a
    # sleep. Only x86 pauses for tens of cycles in each spin.
    "GOMP_SPINCOUNT": "1000" if os.uname().machine == "x86_64" else "30000",
    # By default glibc raises these as large blocks are freed, and then keeps dropped prompts.
    "MALLOC_MMAP_THRESHOLD_": str(1 * MiB),
    "MALLOC_TRIM_THRESHOLD_": str(2 * MiB),
    # Else a failed assertion holds its memory while it waits for a debugger.
    "GGML_NO_BACKTRACE": "1",
    # Where llama.cpp looks for the user's config.ini. Nothing can be under this.
    "XDG_CONFIG_HOME": os.devnull,
}
# A thread's own heap grows a page at a time, which slows the reading of a tokenizer by a tenth.
_CPU_TUNING = {"MALLOC_ARENA_MAX": "1"}


class LlamaServerAdapter(Adapter):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._measured: set[str] = set()
        """GPU launches that have run a full batch. A swap need not wait for that again."""

    def abilities(self) -> Capabilities | None:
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

    async def start(self, order: EngineOrder, site: HostContext) -> LlamaServer:
        if (program := find_program(self.settings)) is None:
            raise _missing("llama.cpp")
        if SYSTEM_CONFIG.exists():
            raise EngineFailed(
                Failure(
                    cause=Cause.BAD_ARGUMENT,
                    message=f"llama.cpp would take options from {SYSTEM_CONFIG}, outside the plan.",
                    advice="Move that file to ~/.config/llama.cpp/, which engines do not read.",
                )
            )
        socket, threads = site.new_socket(), thread_limit(order.spec.args) or site.cores
        arguments = await asyncio.to_thread(server_arguments, order, socket, threads, program.knows)
        group = await site.spawn([*program.command, *arguments], _environment(order))
        server = LlamaServer(order, group, socket, site.log_path(order), threads)
        # Builds from before that option cannot continue a chat that has begun to reason.
        server.continues_answers = PER_SLOT_CONTEXT in arguments and not constrains(order.spec.args)
        # With adapters from `args`, a request sets its own scales, which a saved slot would lose.
        if task_of(order) == "generate" and not any("lora" in key for key in order.spec.args):
            server.state_format = _state_format(order, program)
        launch = repr((program.path, order.spec, order.placement.launch, order.part.gpus))
        server.runs_full_batch = bool(order.part.gpus) and launch not in self._measured

        def remember(_: object) -> None:
            if server.runs_full_batch and server.measurable:
                self._measured.add(launch)

        server.settled.add_done_callback(remember)
        return server

    async def lend(self, order: PartOrder, site: HostContext) -> RpcServer:
        program = find_program(self.settings)
        if program is None or program.rpc_server is None or order.wiring is None:
            raise _missing(RPC_PROGRAM)
        host, threads = order.wiring.host, thread_limit(order.spec.args) or site.cores
        port = free_port(host)
        command = [str(program.rpc_server), *rpc_arguments(order.part, host, port, threads)]
        group = await site.spawn(command, _environment(order))
        return RpcServer(order, group, site.new_socket(), site.log_path(order), f"{host}:{port}")


def _environment(order: PartOrder) -> dict[str, str]:
    env = engine_environment(order.part.gpus) | TUNING | ({} if order.part.gpus else _CPU_TUNING)
    return env | (RPC_ENVIRONMENT if order.wiring else {}) | order.spec.env


def _state_format(order: EngineOrder, program: Program) -> str:
    """The context, the pool and the slots may differ from one run to the next."""
    launch, spec, loras = order.placement.launch, order.spec, (*order.files.loras, order.spec.loras)
    return repr((program.path, launch.kv_type, launch.flash_attn, spec.args, spec.env, loras))


def _missing(what: str) -> EngineFailed:
    message, advice = f"{what} is not installed.", "`roost doctor --fix` builds it."
    return EngineFailed(Failure(cause=Cause.MISSING_ENGINE, message=message, advice=advice))
