"""A later part of a llama.cpp split: `ggml-rpc-server`, which lends this node's devices.

It needs no model files, as the first part sends it the weights. It obeys whoever connects.
"""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import psutil

from fit.plan import Part
from placement.protocol.failures import Cause
from serve_apps.engines.interface import PartOrder, Unsupported
from serve_apps.engines.process.diagnosis import DRIVER_ADVICE, SIGNS, LogPattern
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guarded import GuardedProcess

RPC_PROGRAM = "ggml-rpc-server"
"""Looked for beside the named llama-server."""
RPC_ENVIRONMENT = {"GGML_RPC_NO_RDMA": "1"}
"""RDMA would leave the trusted network."""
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
    signs = (_NO_DEVICE, *SIGNS)
    shared_pool = False
    concurrency = 1

    def __init__(
        self, order: PartOrder, group: ProcessGroup, socket: Path, log: Path, address: str
    ) -> None:
        super().__init__(order, group, socket, log)
        self.address = address
        self._starting = asyncio.create_task(self._await_listening())
        group.ended.add_done_callback(lambda _: self._starting.cancel())

    async def park(self) -> None:
        raise self.fail(Cause.CRASHED, "cannot park")

    wake = park

    async def progress(self) -> None:
        return None

    async def count_tokens(self, route: str, body: bytes) -> None:
        return None

    def adapt(self, route: str, request: dict[str, Any]) -> None:
        raise Unsupported("Only the first part of a split model takes requests.")

    async def _await_listening(self) -> None:
        """It prints nothing once it listens, and a trial connection might reach another program."""
        while not await asyncio.to_thread(self._listens):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self.mark_loaded()

    def _listens(self) -> bool:
        with contextlib.suppress(psutil.Error):
            leader = psutil.Process(self.pid)
            return any(
                connection.status == psutil.CONN_LISTEN
                for process in (leader, *leader.children(recursive=True))
                for connection in process.net_connections("tcp")
            )
        return False
