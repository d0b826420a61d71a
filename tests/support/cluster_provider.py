"""Ray's provider of nodes on this machine, able to start a type of node that states its memory."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        resources = {key: amount for key, amount in resources.items() if key != "memory"}
        super().create_node_with_resources_and_labels(node_config, tags, count, resources, labels)
