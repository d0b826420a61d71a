"""Keeps a test's processes to loopback, and notes every host that its Python ones tried."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

_NEW_NETWORK, _SET_FLAGS, _UP = 0x40000000, 0x8914, 1
LOCAL = ("unix", "::1", "0.0.0.0", "localhost", "None")
_WATCHER = f"""
import os, sys

def watch(event, args):
    if event == "socket.getaddrinfo" or event in ("socket.connect", "socket.sendto"):
        host = args[0] if event == "socket.getaddrinfo" else args[1]
        if event != "socket.getaddrinfo":
            host = host[0] if isinstance(host, tuple) else "unix"
        with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as hosts:
            print(host, file=hosts)
        if str(host) not in {LOCAL} and not host.startswith("127."):
            raise OSError("only loopback is allowed in this test")

sys.addaudithook(watch)
"""


def watch_hosts(folder):
    """Returns the environment that a process needs in order to be watched."""
    (folder / "sitecustomize.py").write_text(_WATCHER)
    return {"PYTHONPATH": str(folder)}


def hosts_tried(folder):
    return set((folder / "hosts").read_text().split()) - set(LOCAL)


@contextlib.contextmanager
def own_network():
    """Moves this thread, and all that it starts, to a network of loopback alone. Needs root."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as original:
        if libc.unshare(_NEW_NETWORK):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            yield
        finally:
            libc.setns(original.fileno(), _NEW_NETWORK)
