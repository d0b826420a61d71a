"""The soak's catalogue, and the model whose file keeps being overwritten."""

import math
import shutil
import time

import gguf
import numpy as np

from tests.support.models import smol_gguf
from tests.support.standins import write_standin

STALL_S = 5
WEIGHTS = {"smol-a": 2, "smol-b": 1, "tiny-a": 6, "tiny-b": 4, "tiny-c": 2, "tiny-d": 1}
"""Each steady model's share of the requests."""
CHANGING, PROBE = "changing", "probe"
"""The one that is overwritten, and the one whose loads show whether Roost can load."""


class FileVersions:
    """Two valid files of one size and different weights, which alternate at one path."""

    def __init__(self, folder):
        self.path = folder / "changing.gguf"
        self.files = [write_standin("tiny", folder / f"{n}.gguf", fill=True) for n in (0, 1)]
        for tensor in gguf.GGUFReader(self.files[1], "r+").tensors:
            tensor.data[:] = np.roll(tensor.data, 1, axis=0)
            tensor.data.flush()
        shutil.copyfile(self.files[0], self.path)
        self.present = 0
        self.changing_until = -math.inf

    def change(self, in_place):
        self.present = 1 - self.present
        target = self.path if in_place else self.path.with_suffix(".new")
        shutil.copyfile(self.files[self.present], target)
        target.replace(self.path)
        self.changing_until = time.monotonic()

    def since(self, moment):
        """The versions that have been at the path at any time since then."""
        return (0, 1) if self.changing_until >= moment else (self.present,)


def catalogue(versions):
    args = {"threads": 1, "ignore-eos": True}
    # The bias keeps the stand-in's random weights from writing broken UTF-8.
    tiny = {"source": str(versions.files[0]), "args": args | {"logit-bias": "300+100"}}
    kinds = {"smol": {"source": str(smol_gguf()), "args": args}, "tiny": tiny}
    models = {name: kinds[name[:4]] for name in WEIGHTS}
    models[CHANGING] = {"source": str(versions.path), "args": args, "slots": 1}
    models[PROBE] = tiny | {"priority": 1}
    models = {name: keys | {"device": "cpu", "context": 1024} for name, keys in models.items()}
    return {"models": models, "policy": {"stall_timeout": STALL_S, "ram_headroom": "256MiB"}}
