"""A running Roost, for Python."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from placement.hardware import snapshot_json
from placement.protocol.status import ClusterStatus
from placement.simulator.traces.trace import TraceLike, load_trace
from roost.api import html
from roost.api.replay import replay
from roost.api.snapshots import Snapshot
from roost.client import Client
from serve_apps.observability.overview import Segment, overview

if TYPE_CHECKING:
    import pandas as pd

DECISIONS_SHOWN = 5
INSTANCE_COLUMNS = ("model", "node", "state", "engine", "memory", "context", "requests", "doing")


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
    """The URL and the key default to those of the command line."""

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
