"""Finds the installed vLLM, and queries it through scripts that run in its own Python."""

import importlib.util
import json
import subprocess
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from placement.config.catalogue import EngineSettings
from placement.errors import RoostError
from placement.storage.home import roost_home
from serve_apps.engines.caches import cached_output
from serve_apps.engines.process.environment import engine_environment

READY_FILE = "roost-ready"
"""Marks an environment whose installation has finished."""
_SURVEY = """
import importlib.metadata as metadata, importlib.util, json, pathlib, runpy, sysconfig
vllm, torch = metadata.distribution("vllm"), importlib.util.find_spec("torch")
about = runpy.run_path(str(pathlib.Path(torch.origin).with_name("version.py"))) if torch else {}
def version(name):
    found = next(iter(metadata.distributions(name=name)), None)
    return found and found.version.partition("+")[0]
kernels = {version("flashinfer-cubin"), version("flashinfer-jit-cache")}
wanted = version("flashinfer-python")
print(json.dumps({
    "version": vllm.version,
    "requires": vllm.requires or [],
    "torch_version": about.get("__version__"),
    "torch_cuda": about.get("cuda"),
    "has_headers": pathlib.Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists(),
    "lacks_kernels": bool(wanted) and kernels != {wanted},
}))
"""
_MARK = "ROOST-CONFIG "
_LONGEST_CONFIG = 100_000
"""The config is passed as one command-line argument, whose length Linux limits."""
_BULKY_KEYS = ("quantization_config", "id2label", "label2id")
_READ_CONFIG = f"""
import json, pathlib, sys, tempfile
import vllm.config  # The modules below import each other, and load only after this one.
from vllm.transformers_utils import model_arch_config_convertor as convertors
from vllm.transformers_utils.config import get_config, get_hf_text_config

def read(folder):
    whole = get_config(folder, trust_remote_code=False)
    text = get_hf_text_config(whole)
    default = convertors.ModelArchConfigConvertorBase
    found = convertors.MODEL_ARCH_CONFIG_CONVERTORS.get(whole.model_type, default)(whole, text)
    found = found.convert()
    context = found.derived_max_model_len_and_key[0]
    sizes = dict(
        num_hidden_layers=found.total_num_hidden_layers,
        hidden_size=found.hidden_size,
        num_attention_heads=found.total_num_attention_heads,
        num_key_value_heads=found.total_num_kv_heads,
        head_dim=found.head_size,
        vocab_size=found.vocab_size,
        num_local_experts=found.num_experts,
        num_experts_per_tok=found.num_experts_per_token,
        max_position_embeddings=int(context) if context < 2**32 else 0,
        layer_types=getattr(text, "layer_types", None),
    )
    keys = text.to_dict()
    keys.pop("tie_word_embeddings", None)  # A section's default may contradict the whole config.
    return keys | {{key: value for key, value in sizes.items() if value}}

with tempfile.TemporaryDirectory() as folder:
    pathlib.Path(folder, "config.json").write_text(sys.argv[1])
    try:
        answer = read(folder)
    except Exception:
        answer = None
print("\\n{_MARK}" + json.dumps(answer, default=str))
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Installation:
    python: Path
    version: str
    requires: list[str]
    torch_version: str | None
    torch_cuda: str | None
    """The CUDA that torch was built for; None for a CPU-only torch."""
    has_headers: bool
    """Python.h, which Triton compiles against."""
    lacks_kernels: bool
    """FlashInfer's prebuilt kernels are missing, or are those of another version."""

    @property
    def for_cpu(self) -> bool:
        return self.version.endswith("cpu")


def own_environment() -> Path:
    """The virtual environment into which Roost installs vLLM."""
    return roost_home() / "vllm"


def vllm_binary(settings: EngineSettings) -> Path | None:
    """The configured `binary`, else the vLLM that Roost installed, else one next to Roost."""
    if settings.binary:
        return settings.binary.absolute()
    if (own_environment() / READY_FILE).exists():
        return own_environment() / "bin/vllm"
    return Path(sysconfig.get_path("scripts"), "vllm") if importlib.util.find_spec("vllm") else None


def survey(binary: Path) -> Installation | None:
    """Read vLLM's and torch's versions without importing them, which would take seconds.

    Blocks. Returns None if vLLM's Python cannot be found, as behind a wrapper script.
    """
    try:
        with binary.open("rb") as script:
            words = script.readline(4096).removeprefix(b"#!").decode(errors="replace").split()
        python = Path(words[0] if words else "")
        if not python.name.startswith("python"):
            # Installers go through /bin/sh when the path is long or holds a space.
            python = binary.resolve().with_name("python")
        output = subprocess.run(
            [python, "-c", _SURVEY],
            env=engine_environment(),
            cwd="/",
            capture_output=True,
            timeout=30,
            check=True,
        ).stdout
        return Installation(python=python, **json.loads(output))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@dataclass(frozen=True, slots=True)
class VllmConfigReader:
    """Asks vLLM how it reads the config.json of a model family that Roost does not know.

    vLLM's config classes fill in defaults and rename keys, and run none of the model's code. The
    answer is cached for each config and installation.
    """

    settings: EngineSettings
    verify: Callable[[EngineSettings], None]
    """Raises `RoostError` for a binary that must not be run."""

    def __call__(self, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """None if vLLM is missing or cannot read the config. An uncached call takes seconds."""
        binary = vllm_binary(self.settings)
        config_json = json.dumps({k: v for k, v in config.items() if k not in _BULKY_KEYS})
        if binary is None or len(config_json) > _LONGEST_CONFIG:
            return None
        try:
            self.verify(self.settings)
        except RoostError:
            return None
        if (installation := survey(binary)) is None:
            return None
        command = [str(installation.python), "-c", _READ_CONFIG, config_json]
        output = cached_output(binary, command, engine_environment()) or ""
        answers = [line for line in output.splitlines() if line.startswith(_MARK)]
        return json.loads(answers[-1].removeprefix(_MARK)) if answers else None
