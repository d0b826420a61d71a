"""vLLM's multi-node launch: every node runs the same command, and the later ones run headless."""

import zlib

import psutil

from serve_apps.engines.interface import PartOrder, Wiring

MEETING_PORTS = range(26000, 30000)
"""Above the ports of Ray's workers, and below those that Linux gives to connections."""


def rank_options(order: PartOrder, wiring: Wiring) -> dict[str, object]:
    """All parts derive the port from the instance's id, so they need not agree on it.

    If it is taken the load fails, and the next try has another id.
    """
    return {
        "nnodes": len(order.placement.parts),
        "node-rank": wiring.rank,
        "master-addr": wiring.first_host,
        "master-port": MEETING_PORTS[zlib.crc32(order.instance.encode()) % len(MEETING_PORTS)],
    }


def network_variables(wiring: Wiring | None) -> dict[str, str]:
    """Keep the traffic between its processes on loopback, or else on the trusted network."""
    host = wiring.host if wiring else "127.0.0.1"
    interfaces = psutil.net_if_addrs().items() if wiring else ()
    owners = (name for name, addresses in interfaces if any(a.address == host for a in addresses))
    interface = next(owners, "lo")
    # Without the "=", NCCL takes the name as a prefix.
    exact = f"={interface}" if wiring else interface
    return {"VLLM_HOST_IP": host, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": exact}
