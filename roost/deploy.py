"""Roost for `serve deploy`, whose file names it as `import_path: roost.deploy:application`."""

from dataclasses import replace
from pathlib import Path

import ray
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from placement.config.catalogue import load_catalogue
from placement.config.quantities import Size
from roost.serving.cluster_options import ClusterOptions
from roost.serving.listener import Listener
from serve_apps.ray.cluster.proxy import gateway_port
from serve_apps.ray.cluster.reconciler import cluster_application
from serve_apps.ray.node_registry import HEAD
from serve_apps.settings import RunSettings


class Arguments(BaseModel):
    """The application's `args`: those of `roost serve`."""

    model_config = ConfigDict(extra="forbid")

    config: Path
    """A models.yaml on the head."""
    host: str = "127.0.0.1"
    port: int | None = Field(None, gt=0, lt=65536)
    ram: Size | None = None
    autoscale: bool | None = None


def application(args: Arguments) -> serve.Application:
    """Serve may call this on any node, so a task on the head reads the file and the keys."""
    # With max_calls=1 the worker exits, so a later deployment cannot reuse its old code.
    on_head = ray.remote(num_cpus=0, max_calls=1, resources={HEAD: 0.001})(_run)
    return cluster_application(ray.get(on_head.remote(args)))


def _run(args: Arguments) -> RunSettings:
    listener = Listener(args.host, gateway_port(args.port))
    listener.require_keys()
    file = args.config.expanduser()
    options = ClusterOptions(args.host, args.port, args.ram, args.autoscale)
    return replace(options.run(load_catalogue(file), listener, file), follows_file=True)
