"""Asks an installed vLLM how it reads a model's config, for a family that Roost does not know.

vLLM's own config classes fill in the defaults and rename the keys. They run in vLLM's environment,
once for each config and installation, and run none of the model's code.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from placement.config.catalogue import EngineSettings
from placement.errors import RoostError
from serve_apps.engines.builds import remembered_output
from serve_apps.engines.process.environment import engine_environment
from serve_apps.engines.vllm.installation import survey, vllm_binary

_MARK = "ROOST-CONFIG "
_LONGEST_CONFIG = 100_000
"""It goes in one argument, which Linux bounds."""
_BULKY_KEYS = ("quantization_config", "id2label", "label2id")
_QUESTION = f"""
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


@dataclass(frozen=True, slots=True)
class VllmConfigReader:
    settings: EngineSettings
    verify: Callable[[EngineSettings], None]
    """Raises `RoostError` for a binary that must not be run."""

    def __call__(self, config: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """None if vLLM is not installed, or cannot read it. Blocks, at first for seconds."""
        binary = vllm_binary(self.settings)
        question = json.dumps({k: v for k, v in config.items() if k not in _BULKY_KEYS})
        if binary is None or len(question) > _LONGEST_CONFIG:
            return None
        try:
            self.verify(self.settings)
        except RoostError:
            return None
        if (installation := survey(binary)) is None:
            return None
        command = [str(installation.python), "-c", _QUESTION, question]
        output = remembered_output(binary, command, engine_environment()) or ""
        answers = [line for line in output.splitlines() if line.startswith(_MARK)]
        answer: Mapping[str, Any] | None = (
            json.loads(answers[-1][len(_MARK) :]) if answers else None
        )
        return answer
