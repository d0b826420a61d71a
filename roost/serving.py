"""The foreground of `roost serve`: bring Roost up, tell the user what it does, take it down."""

import signal
import sys
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fit.launch import Engine
from placement import store
from placement.catalogue import Catalogue
from placement.errors import InputError, RoostError
from placement.probes import Prober
from roost import keys
from roost.client import Client, NotRunning
from serve_apps.doctor.gpu_build import gpu_build_warning
from serve_apps.embedded import embedded_ray
from serve_apps.engines import discover
from serve_apps.gateway.access import Keys, digest, is_loopback

if TYPE_CHECKING:
    from serve_apps.fleet import Fleet

START_TIMEOUT_S = 180.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True, slots=True)
class Listener:
    host: str
    port: int

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def require_keys(self) -> None:
        api, admin = keys.api_key(), keys.chosen_admin_key()
        if not is_loopback(self.host) and not (api and admin and api != admin):
            raise InputError(
                f"--host {self.host} is beyond loopback. Set ROOST_API_KEY for clients, and a "
                "different ROOST_ADMIN_KEY for operations."
            )

    def keys(self) -> Keys:
        api, admin = keys.api_key(), keys.chosen_admin_key()
        return Keys(
            api=digest(api) if api else None,
            admin=digest(admin or keys.make_admin_key(self.port)),
            admin_operates=admin is not None,
        )


def serve(catalogue: Catalogue, listener: Listener, ram_limit_bytes: int | None) -> None:
    if warning := gpu_build_warning(Prober(None).sample({}), discover(catalogue.engines)):
        _say(warning)
    stop = threading.Event()
    with embedded_ray():
        # After Ray's start, which installs handlers of its own. `nohup` keeps its meaning.
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: stop.set())
        from serve_apps.deployment import NodeSettings
        from serve_apps.fleet import Fleet

        settings = NodeSettings(
            host=listener.host,
            port=listener.port,
            keys=listener.keys(),
            ram_limit_bytes=ram_limit_bytes,
        )
        fleet = Fleet(catalogue, settings)
        try:
            _run(fleet, catalogue, Client(listener.url), stop)
        finally:
            fleet.close()


def _run(fleet: "Fleet", catalogue: Catalogue, client: Client, stop: threading.Event) -> None:
    fleet.reconcile()
    deadline = time.monotonic() + START_TIMEOUT_S
    while not client.healthy():
        if stop.wait(0.03):
            return
        if (failure := fleet.failure()) or time.monotonic() > deadline:
            raise RoostError(f"the runner did not start: {failure or 'it timed out'}")
    print(f"Roost is serving at {client.url}/v1", flush=True)
    threading.Thread(target=_prepare, args=(catalogue, client), daemon=True).start()
    while not stop.is_set():
        lines, told_to_stop = fleet.news(timeout_s=0.5)
        for line in lines:
            _say(line)
        if told_to_stop:
            return


def _prepare(catalogue: Catalogue, client: Client) -> None:
    """Report the models that cannot be served, then fetch the rest here, where the bars show."""
    engines = {}
    for name in catalogue.models:
        try:
            plan = client.plan(name)
        except NotRunning:
            return
        except RoostError as error:
            _say(str(error))
            continue
        if plan["outcome"] == "plan":
            engines[name] = Engine(plan["engine"])
        elif plan["kind"] != "blocked":
            _say(plan["message"])
    for name, engine in engines.items():
        try:
            store.fetch(catalogue.models[name], engine)
        except RoostError as error:
            _say(f"{name}: {error}")


def _say(line: str) -> None:
    print(time.strftime("%H:%M:%S"), line, file=sys.stderr, flush=True)
