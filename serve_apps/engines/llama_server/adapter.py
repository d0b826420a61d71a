"""Finds llama.cpp and starts it."""

import importlib.metadata
import importlib.util
import os
import re
from functools import cached_property
from pathlib import Path

from fit.snapshot import Abilities
from fit.units import MiB
from placement.catalogue import EngineSettings, ModelSpec
from placement.failures import Cause, Failure
from serve_apps.engines.adapter import Adapter, Site
from serve_apps.engines.builds import remembered_output
from serve_apps.engines.commands import launcher_command
from serve_apps.engines.environment import engine_environment
from serve_apps.engines.inside.pages import TRIM_BYTES
from serve_apps.engines.interface import EngineFailed, EngineOrder, PartOrder
from serve_apps.engines.llama_server.command import server_arguments
from serve_apps.engines.llama_server.embedded import EmbeddedServer
from serve_apps.engines.llama_server.options import thread_limit, user_arguments
from serve_apps.engines.llama_server.rpc import (
    RPC_ENVIRONMENT,
    RPC_PROGRAM,
    RpcServer,
    free_port,
    rpc_arguments,
)
from serve_apps.engines.llama_server.server import LlamaServer
from serve_apps.engines.llama_server.spare import Spare

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")
_LAUNCHER = "serve_apps.engines.llama_server.launcher"
TUNING = {
    # How long a thread spins at a barrier before it sleeps. OpenMP's default of 300,000 makes
    # threads that share a core wait out each other's time slices; too few makes every barrier a
    # sleep. Only x86 pauses for tens of cycles in each spin.
    "GOMP_SPINCOUNT": "1000" if os.uname().machine == "x86_64" else "30000",
    # By default glibc raises these as large blocks are freed, and then keeps dropped prompts.
    "MALLOC_MMAP_THRESHOLD_": str(1 * MiB),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_BYTES),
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
        self.spare = Spare(lambda site: site.spawn(self._command(), self._environment()))

    @cached_property
    def _program(self) -> Path | None:
        """The named binary, or else the wheel's library."""
        if self.settings.binary:
            return self.settings.binary.absolute()
        package = importlib.util.find_spec("xllamacpp")
        if package is None or package.origin is None:
            return None
        return next(Path(package.origin).parent.glob("xllamacpp*.so"), None)

    @property
    def embedded(self) -> bool:
        return self.settings.binary is None and self._program is not None

    @property
    def _lender(self) -> Path | None:
        """The wheel has no RPC backend."""
        binary = self.settings.binary
        beside = (
            (path.with_name(RPC_PROGRAM) for path in (binary.absolute(), binary.resolve()))
            if binary
            else ()
        )
        return next((path for path in beside if path.is_file()), None)

    def abilities(self) -> Abilities | None:
        if self._program is None or not self._program.is_file():
            return None
        devices = self._output("--list-devices")
        # With no GPU in sight, a CUDA build says that it found none, and any other says nothing.
        # One that does not run at all is given the benefit of the doubt: its load names the fault.
        gpu = devices is None or re.search(r"ggml_cuda_init.* CUDA|CUDA0", devices) is not None
        if self.embedded:
            build = f"xllamacpp {importlib.metadata.version('xllamacpp')}"
        else:
            version = re.search(r"^version: (.+)", self._output("--version") or "", re.MULTILINE)
            build = f"llama-server {version[1] if version else '(version unknown)'}"
        return Abilities(
            build=build,
            gpu=gpu,
            layer_offload=gpu,
            expert_offload=gpu,
            multi_gpu=gpu,
            multi_node=self._lender is not None and "--rpc" in (self._output("--help") or ""),
            parks_on_cpu=self.embedded,
        )

    def check(self, spec: ModelSpec) -> None:
        user_arguments(spec.args)

    async def start(self, order: EngineOrder, site: Site) -> LlamaServer:
        self._check_machine()
        socket, log = site.new_socket(), site.log_path(order)
        threads = thread_limit(order.spec.args) or site.cores
        arguments = server_arguments(order, socket, threads)
        env = self._environment(order.placement.parts[0].gpus) | order.spec.env
        if not self.embedded:
            env |= RPC_ENVIRONMENT if order.wiring else {}
            group = await site.spawn([*self._command(), *arguments], env)
            return LlamaServer(order, group, socket, log, threads)
        # Libraries read their environment as they are loaded, which the spare has done.
        spare = self.spare.take() if env == self._environment() else None
        group = spare or await site.spawn(self._command(), env)
        server = EmbeddedServer(order, group, socket, log, threads)
        server.load(arguments, threads)
        return server

    async def lend(self, order: PartOrder, site: Site) -> RpcServer:
        """Start a later part of a split instance. Raises `EngineFailed`."""
        if self._lender is None or order.wiring is None:
            advice = "Build it with -DGGML_RPC=ON, and put it beside llama-server."
            message = f"{RPC_PROGRAM} is not installed."
            raise EngineFailed(Failure(cause=Cause.MISSING_ENGINE, message=message, advice=advice))
        host, threads = order.wiring.host, thread_limit(order.spec.args) or site.cores
        port = free_port(host)
        command = [str(self._lender), *rpc_arguments(order.part, host, port, threads)]
        env = self._environment(order.part.gpus) | RPC_ENVIRONMENT | order.spec.env
        group = await site.spawn(command, env)
        return RpcServer(order, group, site.new_socket(), site.log_path(order), f"{host}:{port}")

    def _check_machine(self) -> None:
        if self._program is None:
            raise EngineFailed(
                Failure(
                    cause=Cause.MISSING_ENGINE,
                    message="llama.cpp is not installed.",
                    advice="Run `pip install xllamacpp`, or name a binary under `engines`.",
                )
            )
        if SYSTEM_CONFIG.exists():
            raise EngineFailed(
                Failure(
                    cause=Cause.BAD_ARGUMENT,
                    message=f"llama.cpp would take options from {SYSTEM_CONFIG}, outside the plan.",
                    advice="Move that file to ~/.config/llama.cpp/, which engines do not read.",
                )
            )

    def _command(self) -> list[str]:
        if self.embedded:
            return [*launcher_command(_LAUNCHER), str(self._program)]
        return [str(self._program)]

    def _environment(self, gpus: tuple[str, ...] = ()) -> dict[str, str]:
        return engine_environment(gpus) | TUNING | ({} if gpus else _CPU_TUNING)

    def _output(self, option: str) -> str | None:
        assert self._program
        return remembered_output(self._program, [*self._command(), option], self._environment())
