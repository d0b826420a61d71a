"""`roost.Cluster` and `roost.start`: watch a running Roost, send it a trace, or start one."""

import atexit
import io
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, Self

import yaml

from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record
from placement.errors import InputError, RoostError
from placement.hardware import snapshot_json
from placement.protocol.status import ClusterStatus
from placement.simulator import Arrival
from placement.simulator.traces.trace import TraceLike, load_trace
from roost.api import html
from roost.api.snapshots import Config, Snapshot
from roost.client import Client, Refused
from serve_apps.observability.overview import Segment, overview

if TYPE_CHECKING:
    import pandas as pd


DECISIONS_SHOWN = 5
INSTANCE_COLUMNS = ("model", "node", "state", "engine", "memory", "context", "requests", "doing")
MAX_OPEN_REQUESTS = 1024
WORDS = ("red", "old", "tree", "water", "house", "light", "road", "bird", "hand", "night", "book")
"""Filler for replayed prompts. Each word is one token in common vocabularies."""
STOP_TIMEOUT_S = 30.0
LOG_TAIL_CHARACTERS = 2000


@dataclass(frozen=True, repr=False)
class Status:
    json: ClusterStatus
    """As `roost status --json` prints it."""

    def to_frame(self) -> "pd.DataFrame":
        """A row for each instance."""
        import pandas as pd

        instances = self.json["instances"]
        return pd.DataFrame(instances, columns=None if instances else ["model", "node", "state"])

    def __repr__(self) -> str:
        loaded = ", ".join(f"{i['model']} {i['state']}" for i in self.json["instances"])
        return f"<Status: {loaded or 'no model is loaded'}>"

    def _repr_html_(self) -> str:
        view = overview(self.json)
        hues = html.hues(instance["model"] for instance in view["instances"])

        def share(segment: Segment) -> html.Share:
            name, size, kind = segment["name"], segment["bytes"], segment["kind"]
            if kind in ("model", "parked"):
                return html.model_share(name, size, hues[name], kind == "parked")
            return name, size, html.GREYS.get(name, html.GREYS["headroom"])

        def table(rows: Iterable[Mapping[str, Any]], *keys: str) -> html.Html:
            return html.table(keys, ([row[key] for key in keys] for row in rows))

        return html.card(
            *(
                html.bar(f"{b['node']} {b['device']}: {b['summary']}", [*map(share, b["segments"])])
                for b in view["bars"]
            ),
            table(view["instances"], *INSTANCE_COLUMNS),
            table(view["queue"], "model", "count", "reason"),
            table(view["problems"], "name", "problem"),
            table(view["decisions"][:DECISIONS_SHOWN], "age", "message"),
        )


class Cluster:
    """A running Roost. The URL and the key default to those of the command line."""

    def __init__(self, url: str | None = None, key: str | None = None) -> None:
        self._client = Client(url, key)
        self.url = self._client.url

    def __repr__(self) -> str:
        return f"<Cluster at {self.url}>"

    def healthy(self) -> bool:
        return self._client.healthy()

    def status(self) -> Status:
        return Status(self._client.status())

    def load(self, model: str) -> None:
        self._client.load(model)

    def unload(self, model: str) -> None:
        self._client.unload(model)

    def snapshot(self) -> Snapshot:
        """Its nodes, what they hold and its catalogue. Needs the admin key if one is set."""
        return Snapshot(*snapshot_json.decode(self._client.snapshot()))

    def trace(self, since: Snapshot | None = None) -> "pd.DataFrame":
        """The finished requests that this gateway has recorded, in order of arrival.

        Time starts at `since`, or else at the first request.
        """
        import pandas as pd

        kinds = dict.fromkeys(("time_s", "first_byte_s", "total_s"), "float")
        kinds |= dict.fromkeys(("queued_s", "loading_s", "reading_s", "writing_s"), "float")
        kinds |= dict.fromkeys(("input_tokens", "output_tokens"), "int")
        kinds |= dict.fromkeys(("cold", "streamed", "estimated"), "bool")
        frame = pd.read_csv(
            io.BytesIO(self._client.trace()),
            dtype={"model": "str", "key": "str", **kinds},
            keep_default_na=False,
            na_values={"first_byte_s": [""], "reading_s": [""]},
        )
        frame["time_s"] -= since.time_s if since else frame["time_s"].min()
        return frame[frame["time_s"] >= 0].sort_values("time_s", ignore_index=True)

    def replay(self, trace: TraceLike) -> "pd.DataFrame":
        """Really send a trace, with filler for prompts. Returns what Roost recorded meanwhile."""
        rows, before = load_trace(trace).rows, self.snapshot()
        replay(self._client, rows)
        return self.trace(since=before)


def replay(client: Client, trace: Sequence[Arrival]) -> None:
    """Send each request at its time, the first at once. A refusal is recorded, not raised."""
    for model in {row.model for row in trace}:
        if not model:
            raise InputError("the trace has requests that name no model; add a `model` column")
        client.model(model)

    def send(row: Arrival) -> None:
        # Fresh words each time, so that no prompt cache flatters the result.
        prompt = " ".join(Random().choices(WORDS, k=max(1, row.input_tokens)))
        options = {"max_tokens": max(1, row.output_tokens), "ignore_eos": True, "stream": True}
        body = {"model": row.model, "prompt": prompt, "stream_options": {"include_usage": True}}
        with suppress(Refused):
            client.complete(body | options)

    began, sent = time.monotonic() - trace[0].time_s, []
    with ThreadPoolExecutor(MAX_OPEN_REQUESTS) as pool:
        for row in trace:
            time.sleep(max(0.0, began + row.time_s - time.monotonic()))
            sent.append(pool.submit(send, row))
    for request in sent:
        request.result()


class _Quoting(yaml.SafeDumper):
    """Quotes every string. PyYAML would leave `09` bare, which Roost would read as a number."""


_Quoting.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)


class OwnCluster(Cluster):
    """A Roost that ends with `stop()`, with a `with` block, or with this Python process."""

    def __init__(self, config: Config, ram: str | int | None) -> None:
        catalogue = load_record(config, Catalogue)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}")
        self._folder = tempfile.TemporaryDirectory(prefix="roost-")
        file, log = Path(self._folder.name, "models.yaml"), Path(self._folder.name, "serve.log")
        # Keys are not sorted, because their order in a JSON schema affects a profile's digest.
        content = catalogue.model_dump(mode="json", exclude_defaults=True)
        file.write_text(yaml.dump(content, Dumper=_Quoting, sort_keys=False))
        command = [sys.executable, "-m", "roost.exit_with_parent", str(file), f"--port={port}"]
        with log.open("wb") as output:
            # In a session of its own, so that interrupting a cell does not stop it.
            self._process = subprocess.Popen(
                [*command, *([] if ram is None else [f"--ram={ram}"])],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        atexit.register(self.stop)
        try:
            while not self.healthy():
                if self._process.poll() is not None:
                    tail = log.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
                    raise RoostError(f"Roost did not start:\n{tail}")
                time.sleep(0.05)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._process.terminate()
        self._process.wait(STOP_TIMEOUT_S)
        if self._process.stdin:
            self._process.stdin.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start(config: Config, *, ram: str | int | None = None) -> OwnCluster:
    """Run `roost serve` on a free loopback port. Returns once it takes requests."""
    return OwnCluster(config, ram)
