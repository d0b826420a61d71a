"""Keeps a test's Python processes to loopback, and notes every host that they tried."""

LOCAL = ("unix", "::1", "localhost", "None")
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
