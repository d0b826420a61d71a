"""`roost.plan`, and its results as objects that draw themselves in Jupyter."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import fit
from fit import speed
from fit.units import format_duration, format_size, place
from roost import planning
from roost.api import html
from roost.api.snapshots import Config, HardwareLike, as_hardware

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class _Answer:
    json: dict[str, Any]
    """As `roost plan --json` prints it."""

    @property
    def message(self) -> str:
        return str(self.json["message"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.message}>"

    def _bars(self) -> Iterator[html.Html]:
        pools = [p for p in self.json["memory"] if p["before"] != p["after"] and p["usable"]]
        residents = (share["model"] for pool in pools for share in pool["before"])
        hues = html.hues([self.json["model"], *residents])
        for pool in pools:
            title = f"{place([pool])} {pool['name']}".rstrip()
            moments = {"before": pool["before"], "after": pool["after"]}
            if pool["after"] is None:
                moments = {"now": pool["before"]}
            elif not pool["before"]:
                del moments["before"]
            for moment, held in moments.items():
                shares = [
                    html.model_share(s["model"], s["bytes"], hues[s["model"]], s["parked"])
                    for s in held
                ]
                free = pool["usable"] - sum(share["bytes"] for share in held)
                shares.append(("free", free, html.GREYS["free"]))
                yield html.bar(f"{title}, {moment} ({format_size(pool['usable'])} usable)", shares)


@dataclass(frozen=True, repr=False)
class Plan(_Answer):
    """Where a model would go, and what would move for it. It is true in a condition."""

    decode_tokens_per_s: float
    """Predicted for a short request that has the engine to itself."""
    prefill_tokens_per_s: float

    @property
    def context(self) -> int:
        return int(self.json["context"])

    @property
    def offloaded(self) -> bool:
        return bool(self.json["offloaded"])

    @property
    def victims(self) -> list[str]:
        return list(self.json["victims"])

    def to_frame(self) -> "pd.DataFrame":
        """The plan, then its runners-up."""
        import pandas as pd

        return pd.DataFrame(
            {
                "devices": place(option["devices"]),
                **{key: option[key] for key in ("engine", "shape", "context", "victims")},
                "gpu_bytes": sum(d["bytes"] for d in option["devices"] if d["gpu"] is not None),
                "ram_bytes": sum(d["bytes"] for d in option["devices"] if d["gpu"] is None),
                "ready_in_s": option["ready_in"],
                "cost_s": option["cost"]["total"],
                "lost_by": option.get("lost_by", ""),
            }
            for option in (self.json, *self.json["runners_up"])
        )

    def _repr_html_(self) -> str:
        rows = [
            (place(p["devices"]), p["shape"], p["context"], ", ".join(p["victims"]), p["lost_by"])
            for p in self.json["runners_up"]
        ]
        others = html.table(("devices", "shape", "context", "moves", "lost by"), rows)
        cost = format_duration(self.json["cost"]["total"])
        return html.card(
            html.headline("Plan", self.message, html.HUES[2]),
            *self._bars(),
            html.note(
                f"It costs {cost} of expected waiting. "
                f"Predicted speed: {self.decode_tokens_per_s:.3g} tokens a second."
            ),
            html.folded("Runners-up", others) if others else "",
        )


@dataclass(frozen=True, repr=False)
class Refusal(_Answer):
    """Why a model does not fit. It is false in a condition."""

    @property
    def kind(self) -> str:
        """never, blocked or unknown."""
        return str(self.json["kind"])

    @property
    def blockers(self) -> list[str]:
        return list(self.json["blockers"])

    def __bool__(self) -> bool:
        return False

    def to_frame(self) -> "pd.DataFrame":
        """The closest misses."""
        import pandas as pd

        columns = ["devices", "shape", "context", "need_bytes", "room_bytes"]
        return pd.DataFrame(self._misses(), columns=columns)

    def _misses(self) -> list[tuple[str, str, int, int, int]]:
        return [
            (place(miss["devices"]), miss["shape"], miss["context"], miss["need"], miss["room"])
            for miss in self.json["candidates"]
        ]

    def _repr_html_(self) -> str:
        rows = [(*cells, *map(format_size, (need, room))) for *cells, need, room in self._misses()]
        return html.card(
            html.headline(f"Refused ({self.kind})", self.message, html.HUES[4]),
            html.table(("devices", "shape", "context", "need", "room"), rows),
            *(self._bars() if self.blockers else ()),
        )


def plan(model: str, config: Config, hardware: HardwareLike) -> Plan | Refusal:
    """Where a model would go and what would move, or why not. Changes nothing."""
    planned = planning.plan(model, config, as_hardware(hardware))
    if isinstance(planned.outcome, fit.Refusal):
        return Refusal(planned.json)
    placement, nodes = planned.outcome.placement, {n.name: n for n in planned.snapshot.nodes}
    launch, parts = placement.launch, placement.parts
    gpus = [gpu for part in parts for gpu in nodes[part.node].gpus if gpu.key in part.gpus]
    machine = speed.machine_of(nodes[parts[0].node], gpus, len(parts))
    pace = speed.pace(planned.request.shapes[launch.engine], launch, machine)
    return Plan(planned.json, 1 / pace.decode_token_s, 1 / pace.prefill_token_s)
