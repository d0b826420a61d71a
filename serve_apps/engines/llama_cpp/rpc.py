"""`ggml-rpc-server`, which offers this node's devices to a llama.cpp model split across nodes.

It needs no model files, as the first node sends it the weights. It has no authentication.
"""

from pathlib import Path
from typing import Any

from fit.plan import Part
from placement.protocol.failures import Cause
from serve_apps.engines.interface import PartOrder, Unsupported
from serve_apps.engines.process.diagnosis import DRIVER_ADVICE, LOG_PATTERNS, LogPattern
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guarded import GuardedProcess

RPC_PROGRAM = "ggml-rpc-server"
"""Expected in the same folder as llama-server."""
RPC_ENVIRONMENT = {"GGML_RPC_NO_RDMA": "1"}
"""RDMA traffic would bypass the trusted network."""
LOST_PART = LogPattern(
    Cause.CRASHED,
    r"ggml-rpc\.cpp:\d+|Failed to connect to \S+",
    "lost its connection to another node of its split",
    "Check that the nodes reach each other on policy.trusted_network, and run the same build.",
)
_NO_DEVICE = LogPattern(
    Cause.MISPLACED, r"unknown device: CUDA\d+", "sees fewer GPUs than were planned", DRIVER_ADVICE
)


def rpc_arguments(part: Part, host: str, port: int, threads: int) -> list[str]:
    devices = ",".join(f"CUDA{index}" for index in range(len(part.gpus))) or "CPU"
    return ["--host", host, "--port", str(port), "--device", devices, "--threads", str(threads)]


class RpcServer(GuardedProcess):
    log_patterns = (_NO_DEVICE, *LOG_PATTERNS)
    shared_pool = False

    def __init__(
        self, order: PartOrder, group: ProcessGroup, socket: Path, log: Path, host: str, port: int
    ) -> None:
        super().__init__(order, group, socket, log)
        self.address = f"{host}:{port}"
        self.concurrency = 1
        self.run_while_alive(self._wait_until_ready(port))

    def adapt(self, route: str, request: dict[str, Any]) -> None:
        raise Unsupported("Only the first part of a split model takes requests.")

    async def _wait_until_ready(self, port: int) -> None:
        await self.wait_until_listening(port)  # The server logs nothing when it is ready.
        self.mark_loaded()
