"""The foreground of `roost serve`: bring Roost up, tell the user what it does, take it down."""

import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fit.launch import Engine
from placement import store
from placement.catalogue import Catalogue
from placement.errors import RoostError
from placement.probes import Prober
from roost.client import Client, NotRunning
from roost.listener import Listener
from roost.profiles import profile_notices
from serve_apps.doctor.gpu_build import gpu_build_warning
from serve_apps.embedded import QUIET_ENVIRONMENT, embedded_ray
from serve_apps.engines import discover
from serve_apps.settings import NodeSettings, Run

START_TIMEOUT_S = 180.0
OTHER_NODES_S = 60.0
"""How long the start waits for the other nodes' runners, once this node's serves."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve_here(catalogue: Catalogue, listener: Listener, ram_limit_bytes: int | None) -> None:
    if warning := gpu_build_warning(Prober(None).sample({}), discover(catalogue.engines)):
        _say(warning)
    with embedded_ray():
        stop = _stop_on_signals()
        from serve_apps.fleet import Fleet, news, runner_failure, start_serve

        settings = NodeSettings(
            host=listener.host,
            port=listener.port,
            keys=listener.keys(),
            ram_limit_bytes=ram_limit_bytes,
        )
        fleet, client = Fleet(Run(catalogue=catalogue, settings=settings)), listener.client()
        try:
            start_serve()
            fleet.reconcile()
            if _await_gateway(client, runner_failure, stop):
                print(f"Roost is serving at {client.url}/v1", flush=True)
                threading.Thread(target=_prepare, args=(catalogue, client), daemon=True).start()
                _follow(partial(news, fleet.controller), stop)
        finally:
            fleet.close()


def cluster_run(
    catalogue: Catalogue, listener: Listener, ram_limit_bytes: int | None, autoscale: bool | None
) -> Run:
    """Call on a node of the cluster. It may write a key there, for that node's gateway."""
    from serve_apps.cluster.joining import this_member

    settings = NodeSettings(
        host=listener.host,
        port=listener.port,
        keys=replace(listener, port=this_member().port(listener.port)).keys(),
        ram_limit_bytes=ram_limit_bytes,
        secret=secrets.token_urlsafe(32),
    )
    return Run(catalogue=catalogue, settings=settings, autoscale=autoscale)


def serve_on_cluster(
    catalogue: Catalogue,
    listener: Listener,
    ram_limit_bytes: int | None,
    *,
    address: str,
    autoscale: bool | None,
    detach: bool,
) -> None:
    os.environ.update(QUIET_ENVIRONMENT)  # Ray reads its settings on import.
    from serve_apps.cluster import joining

    with joining.joined_ray(address):
        stop = _stop_on_signals()
        joining.require_vacancy()
        run = cluster_run(catalogue, listener, ram_limit_bytes, autoscale)
        here = joining.this_member().settings(run.settings)
        client = Listener(here.host, here.port).client()
        deployed, stays = joining.Deployed(run), False
        try:
            if not _await_gateway(client, deployed.failure, stop):
                return
            deadline = time.monotonic() + OTHER_NODES_S
            while deployed.starting() and time.monotonic() < deadline:
                if stop.wait(0.2):
                    return
            print(f"Roost is serving at {client.url}/v1", flush=True)
            if detach:
                for line in deployed.news(0.0)[0]:
                    _say(line)
                _review(run.catalogue, client)
                stays = True
            else:
                threading.Thread(target=_review, args=(run.catalogue, client), daemon=True).start()
                _follow(deployed.news, stop)
        finally:
            if not stays:
                deployed.close()


def _stop_on_signals() -> threading.Event:
    """Call after Ray's start, which installs handlers of its own. `nohup` keeps its meaning."""
    stop = threading.Event()
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: stop.set())
    return stop


def _await_gateway(
    client: Client, failure: Callable[[], str | None], stop: threading.Event
) -> bool:
    """False if told to stop meanwhile."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while not client.healthy():
        if stop.wait(0.03):
            return False
        if (cause := failure()) or time.monotonic() > deadline:
            raise RoostError(f"the runner did not start: {cause or 'it timed out'}")
    return True


def _follow(news: Callable[[float], tuple[list[str], bool]], stop: threading.Event) -> None:
    while not stop.is_set():
        lines, told_to_stop = news(0.5)
        for line in lines:
            _say(line)
        if told_to_stop:
            return


def _review(catalogue: Catalogue, client: Client) -> dict[str, Engine]:
    """Report the models that cannot be served. Returns the engine that each other would get."""
    for notice in profile_notices(catalogue):
        _say(notice)
    engines = {}
    for name in catalogue.models:
        try:
            plan = client.plan(name)
        except NotRunning:
            return {}
        except RoostError as error:
            _say(str(error))
            continue
        if plan["outcome"] == "plan":
            engines[name] = Engine(plan["engine"])
        elif plan["kind"] != "blocked":
            _say(plan["message"])
    return engines


def _prepare(catalogue: Catalogue, client: Client) -> None:
    """Fetch here, where the bars show."""
    for name, engine in _review(catalogue, client).items():
        try:
            store.fetch(catalogue.models[name], engine)
        except RoostError as error:
            _say(f"{name}: {error}")


def _say(line: str) -> None:
    print(time.strftime("%H:%M:%S"), line, file=sys.stderr, flush=True)
