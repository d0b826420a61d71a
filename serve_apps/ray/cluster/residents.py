"""Showing the resident models in `serve status`, which lists nothing but deployments.

So each gets a deployment with no replica, which costs no process, in an application of their own.
"""

from collections.abc import Collection

from ray import serve

APPLICATION = "roost-models"


class ResidentMarker:
    """Never started."""


def show(lines: Collection[str]) -> None:
    if not lines:
        serve.delete(APPLICATION, _blocking=False)
        return
    no_replica = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    names = sorted({line.replace("#", "_") for line in lines})  # Serve reserves that character.
    first, *others = (
        serve.deployment(name=name, autoscaling_config=no_replica)(ResidentMarker) for name in names
    )
    target = serve.RunTarget(first.bind(*(other.bind() for other in others)), APPLICATION, None)
    serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )
