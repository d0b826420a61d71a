"""`roost.estimate`, and its result as an object that draws itself in Jupyter."""

import argparse
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from fit.units import format_size
from placement.errors import InputError
from roost.api import html
from roost.estimating import add_launch_options, estimate_json

if TYPE_CHECKING:
    import pandas as pd

PARTS = ("weights", "kv", "compute", "overhead")


@dataclass(frozen=True, repr=False)
class Estimate:
    json: dict[str, Any]
    """As `roost estimate --json` prints it."""

    @property
    def gpu_bytes(self) -> int:
        """On each GPU."""
        return int(self.json["gpu"]["total"])

    @property
    def host_bytes(self) -> int:
        return int(self.json["host"]["total"])

    def to_frame(self) -> "pd.DataFrame":
        """Bytes, with a row for the GPU and one for the host."""
        import pandas as pd

        return pd.DataFrame.from_dict({k: self.json[k] for k in ("gpu", "host")}, orient="index")

    def __repr__(self) -> str:
        gpu, host = format_size(self.gpu_bytes), format_size(self.host_bytes)
        return f"<Estimate: {gpu} on a GPU and {host} of RAM>"

    def _repr_html_(self) -> str:
        gpus = self.json["gpu_count"]
        titles = {"gpu": f"Each of {gpus} GPUs" if gpus > 1 else "GPU", "host": "RAM"}
        bars = [
            html.bar(
                f"{title}: {format_size(usage['total'])}",
                [(part, usage[part], hue) for part, hue in html.hues(PARTS).items()],
            )
            for place, title in titles.items()
            if (usage := self.json[place])["total"]
        ]
        headline = html.headline("Estimate", self.json["summary"])
        return html.card(headline, *bars, *map(html.note, self.json["notes"]))


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def estimate(source: str | os.PathLike[str], **options: str | int | bool | None) -> Estimate:
    """The memory of one launch. Options are those of `roost estimate`, as in `gpu_layers=20`."""
    parser = _Options(allow_abbrev=False, add_help=False)
    add_launch_options(parser)
    words = [_option(name, value) for name, value in options.items() if value is not None]
    return Estimate(estimate_json(parser.parse_args([*words, "--", os.fspath(source)])))


def _option(name: str, value: str | int | bool) -> str:
    word = ("on" if value else "off") if isinstance(value, bool) else value
    return f"--{name.replace('_', '-')}={word}"
