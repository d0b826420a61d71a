"""Starts Roost on this machine or on a cluster, prints its decisions, and stops it again."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NoReturn

from fit.launch import Engine
from placement.config.catalogue import Catalogue
from placement.errors import RoostError
from placement.models.store.fetching import fetch
from placement.storage.home import roost_home
from roost.cli.catalogue_file import describe_changes, profile_notices
from roost.client import Client, NotRunning
from roost.doctor.engines import start_notices
from roost.serving.cluster_options import ClusterOptions
from roost.serving.listener import Listener
from roost.serving.supervision import Supervisor, say
from serve_apps.engines.registry import config_reader
from serve_apps.ray.embedded import QUIET_ENVIRONMENT, embedded_ray
from serve_apps.settings import NodeSettings, RunSettings, StartedFrom

START_TIMEOUT_S = 180.0
OTHER_NODES_S = 60.0
"""How long the start waits for the other nodes' runners, once this node's serves."""
CONSOLE_POLL_S = 0.5

Servable = Iterator[tuple[str, Engine | None]]
"""Models that can be served, each with the engine that is planned for it, if one is."""


def serve_here(
    catalogue: Catalogue,
    listener: Listener,
    ram_limit_bytes: int | None,
    serving: Callable[[], object] = lambda: None,
    *,
    file: Path | None,
) -> NoReturn:
    """Calls `serving` once Roost is up. `file` is None for models named on the command line."""
    _say_all(start_notices(catalogue.engines))
    settings = NodeSettings(
        host=listener.host,
        port=listener.port,
        keys=listener.keys(),
        ram_limit_bytes=ram_limit_bytes,
        started_from=StartedFrom.of(file),
        owner=os.getpid(),
    )

    def work() -> None:
        from serve_apps.ray.fleet import ConsoleReader, Fleet, runner_failure, start_serve

        run = RunSettings(catalogue=catalogue, settings=settings)
        fleet, client = Fleet(run), listener.client()
        try:
            start_serve()
            fleet.reconcile()
            if not _await_gateway(client, runner_failure, supervisor.stop):
                return
            servable = _announce(_review(catalogue, client), client.url, file)
            serving()
            supervisor.probe(client)
            threading.Thread(target=_prepare, args=(catalogue, servable), daemon=True).start()
            console = ConsoleReader(run)
            while not supervisor.stop.is_set():
                _say_all(console.read(CONSOLE_POLL_S))
        finally:
            fleet.close()

    with embedded_ray() as ray:
        supervisor = Supervisor(ray)
        supervisor.run(work)


def serve_on_cluster(
    catalogue: Catalogue,
    options: ClusterOptions,
    *,
    file: Path | None,
    address: str,
    detach: bool,
    replace: bool,
) -> NoReturn:
    os.environ.update(QUIET_ENVIRONMENT)  # Ray reads its settings on import.
    from serve_apps.ray import fleet
    from serve_apps.ray.cluster import joining, proxy
    from serve_apps.ray.cluster.autoscaling import launcher_bounds

    def work() -> None:
        stop, autoscale = supervisor.stop, options.autoscale
        if application := joining.running_roost():
            if not replace:
                raise RoostError(
                    f"Roost already runs on this cluster, as the Serve application {application!r}."
                    " Change it with `roost apply` or --replace, or stop it with `roost down`."
                )
            if (changes := joining.redeploy(application, catalogue, options.digest())) is not None:
                print(
                    describe_changes(changes) if changes else "Roost already runs with this file."
                )
                return
            say("The options, keys, engines or protocol have changed, so Roost is started again.")
            joining.delete(application)
        listener = Listener(options.host, proxy.gateway_port(options.port)).on_free_port()
        run = options.run(catalogue, listener, file)
        ports = {node.labels.get("roost/port") for node in fleet.live_nodes()}
        proxy.ensure_serve(listener.host, {str(listener.port), *ports})
        here = fleet.this_node().settings(run.settings)
        client = Listener(here.host, here.port).client()
        joining.deploy(run)
        keep_running = False
        try:
            if not _await_gateway(client, joining.start_failure, stop):
                return
            deadline = time.monotonic() + OTHER_NODES_S
            while joining.is_starting() and time.monotonic() < deadline:
                if stop.wait(0.2):
                    return
            may_grow = launcher_bounds().elastic if autoscale is None else autoscale
            servable = _announce(_review(catalogue, client, may_grow), client.url, file)
            say(proxy.describe())
            console = fleet.ConsoleReader(run)
            if detach:
                _say_all(console.read(0.0))
                _finish_review(servable)
                keep_running = not stop.is_set()
                return
            threading.Thread(target=_finish_review, args=(servable,), daemon=True).start()
            while not stop.is_set() and joining.is_deployed():
                _say_all(console.read(CONSOLE_POLL_S))
        finally:
            if not keep_running:
                joining.undeploy()

    with joining.joined_ray(address):
        supervisor = Supervisor()
        supervisor.run(work)


def detach(listener: Listener, serve: Callable[[Callable[[], object]], None]) -> None:
    """Runs `serve` in a background process. Returns once it calls back to say that it is up."""
    path = roost_home() / "logs" / f"serve-{listener.port}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    read_end, write_end = os.pipe()
    with path.open("wb") as log:
        if (pid := os.fork()) == 0:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    if pid == 0:
        serve(lambda: os.write(write_end, b"."))
        return
    os.close(write_end)
    if not os.read(read_end, 1):
        raise RoostError(f"it did not start:\n{path.read_text(errors='replace')[-2000:]}")
    print(_banner(listener.url, f" (pid {pid}). Its log is {path}"))


def _banner(url: str, more: str = "") -> str:
    """What is printed once Roost serves. Scripts read the first line."""
    return f"Roost is serving at {url}/v1{more}\nIts dashboard is at {url}/"


def _await_gateway(
    client: Client, failure: Callable[[], str | None], stop: threading.Event
) -> bool:
    """Waits until the gateway is healthy. Returns False if told to stop first."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while not client.healthy():
        if stop.wait(0.03):
            return False
        if (cause := failure()) or time.monotonic() > deadline:
            raise RoostError(f"the runner did not start: {cause or 'it timed out'}")
    return True


def _review(catalogue: Catalogue, client: Client, may_grow: bool = False) -> Servable:
    """Reports the models that cannot be served, and yields the others.

    If the cluster `may_grow`, a model that fits none of its nodes may fit one that is to come.
    """
    _say_all(profile_notices(catalogue))
    for name in catalogue.models:
        try:
            plan = client.plan(name)
        except NotRunning:
            yield name, None
            return
        except RoostError as error:
            say(str(error))
            continue
        if plan["outcome"] == "plan":
            yield name, Engine(plan["engine"])
            continue
        if plan["kind"] != "blocked":
            say(plan["message"])
        if plan["kind"] != "never" or plan["foreign"] or may_grow:
            yield name, None


def _announce(servable: Servable, url: str, file: Path | None) -> Servable:
    """Prints the banner. Without a file to fix and apply, one model must first prove servable."""
    if not file:
        if (first := next(servable, None)) is None:
            raise RoostError("none of the models can be served")
        servable = chain([first], servable)
    print(_banner(url), flush=True)
    return servable


def _finish_review(servable: Servable) -> dict[str, Engine | None]:
    if not (engines := dict(servable)):
        say("No model can be served yet. Fix the catalogue, and run `roost apply`.")
    return engines


def _prepare(catalogue: Catalogue, servable: Servable) -> None:
    """Downloads the models in this process, so that the user sees the progress bars."""
    for name, engine in _finish_review(servable).items():
        try:
            if engine:
                fetch(catalogue.models[name], engine, config_reader(catalogue.engines))
        except RoostError as error:
            say(f"{name}: {error}")


def _say_all(lines: Iterable[str]) -> None:
    for line in lines:
        say(line)
