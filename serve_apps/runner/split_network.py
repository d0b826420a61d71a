"""Addresses and trust for instances that are split across nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from ipaddress import ip_address, ip_network

from fit.engines import DESCRIPTIONS
from fit.launch import Engine
from fit.plan import Placement
from fit.snapshot import Capabilities
from placement.controller.messages import Address
from placement.errors import RoostError
from serve_apps.engines.interface import Wiring


@dataclass(frozen=True, slots=True)
class SplitNetwork:
    host: str
    addresses: Mapping[str, Address]
    """The other nodes' addresses, as the controller last sent them."""

    def within(self, trusted_network: str) -> bool:
        try:
            return ip_address(self.host) in ip_network(trusted_network)
        except ValueError:  # Ray knows this node by a name, which could resolve to anything.
            return False

    def wiring(self, node: str, placement: Placement, peers: tuple[str, ...]) -> Wiring:
        nodes = [part.node for part in placement.parts]
        first = (self.host, 0) if nodes[0] == node else self.addresses.get(nodes[0])
        if first is None:
            raise RoostError(f"{nodes[0]}, which was to run its first part, is lost")
        return Wiring(rank=nodes.index(node), host=self.host, first_host=first[0], peers=peers)


def permitted(
    engines: Mapping[Engine, Capabilities],
    network: SplitNetwork | None,
    trusted_network: str | None,
) -> dict[Engine, Capabilities]:
    """Turn `multi_node` off outside `trusted_network`: a split's traffic is not authenticated."""
    trusted = bool(network and trusted_network and network.within(trusted_network))
    return {
        engine: replace(capabilities, multi_node=capabilities.multi_node and trusted)
        for engine, capabilities in engines.items()
    }


def needs_files(node: str, placement: Placement) -> bool:
    """Whether `node` needs the model's files. An RPC worker is sent its weights instead."""
    return placement.parts[0].node == node or DESCRIPTIONS[placement.launch.engine].ranks
