"""A fake vLLM installation, whose `vllm` command serves made-up text.

    vllm = FakeVllm(tmp_path / "vllm", nvml)     # `nvml`, a FakeNvml, is optional
    vllm.binary                                  # for `engines.vllm.binary`
    vllm.behave("chat", sleep_leaves=16 * GiB)   # by model name, or "*"; also while it runs
    vllm.events()                                # [{"model", "event", "at", ...}], in order

Each GPU is booked `weights` (by default the folder's safetensors, or 1 GiB, divided among the
GPUs) plus the KV bytes and a context. A reply is "Paris " up to `max_tokens`, and a prompt has
one token for each word. `fake_vllm_server.DEFAULTS` lists the behaviours.
"""

import json
import sys
import sysconfig
import venv
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_SCRIPT = """#!{python}
import sys
sys.path += {paths!r}
from tests.support.fake_vllm_server import main
main({folder!r}, {nvml!r})
"""


class FakeVllm:
    def __init__(self, folder, nvml=None, *, version="0.36.0", torch="2.14.0+cu130", cuda="13.0"):
        self.folder = Path(folder)
        venv.create(self.folder, symlinks=True)
        self.python, self.binary = self.folder / "bin/python", self.folder / "bin/vllm"
        self.site = site = self.folder / f"lib/python3.{sys.version_info.minor}/site-packages"
        files = {
            f"vllm-{version}.dist-info/METADATA": (
                f"Name: vllm\nVersion: {version}\nRequires-Dist: torch==2.14.0\n"
            ),
            "torch/__init__.py": "class cuda:\n    init = staticmethod(lambda: None)\n",
            "vllm/__init__.py": "",
            "torch/version.py": f"__version__ = {torch!r}\ncuda = {cuda!r}\n",
        }
        for name, text in files.items():
            if torch or not name.startswith("torch"):
                (site / name).parent.mkdir(exist_ok=True)
                (site / name).write_text(text)
        script = _SCRIPT.format(
            python=self.python,
            paths=[str(_ROOT), sysconfig.get_path("purelib")],
            folder=str(self.folder),
            nvml=nvml and str(nvml.folder),
        )
        self.binary.write_text(script)
        self.binary.chmod(0o755)
        self._behaviours = {}
        self.behave("*")

    def behave(self, model, **behaviours):
        self._behaviours.setdefault(model, {}).update(behaviours)
        draft = self.folder / "behaviours.draft"
        draft.write_text(json.dumps(self._behaviours))
        draft.replace(self.folder / "behaviours.json")

    def events(self, event=None):
        """`starting` (with `args` and `env`), `started`, `sleeping`, `slept`, `waking`, `woke`,
        `reloaded` and `worker` (with its `pid`)."""
        path = self.folder / "events.jsonl"
        found = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [each for each in found if event in (None, each["event"])]
