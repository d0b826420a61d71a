"""Whatever the input, a reader gives a shape that can be estimated, or its own error."""

import json
import struct
from contextlib import suppress
from io import BytesIO

from hypothesis import given, settings
from hypothesis import strategies as st

from fit.engines.llama_cpp import host_caches
from fit.estimate import estimate, launch_problem
from fit.launch import Engine, Launch
from placement.headers import (
    HeaderError,
    read_gguf,
    read_safetensors,
    shape_as_gguf,
    with_companions,
)
from tests.support import configs
from tests.support.header_files import SMALL, gguf_bytes, gguf_file

fuzz = settings(derandomize=True, deadline=None, max_examples=400)

NUMBERS = st.sampled_from([0, 1, 2, 3, 64, 1000, 2**31, 2**32 - 1])
JSON = st.recursive(
    NUMBERS | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=4,
)
GGUF_KEYS = [
    *SMALL,
    *("feed_forward_length", "expert_count", "expert_used_count", "expert_feed_forward_length"),
    *("attention.key_length", "attention.value_length", "attention.key_length_mla"),
    *("attention.sliding_window", "attention.sliding_window_pattern", "attention.shared_kv_layers"),
    *("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "wkv.head_size", "pooling_type"),
]
MODEL = gguf_bytes("gemma3", {"attention.sliding_window": 8, "feed_forward_length": [8, 8]})
PROJECTOR = gguf_bytes("clip", {"vision.embedding_length": 8, "vision.patch_size": 2})
_HEADER = json.dumps(
    {f"model.layers.{n}.w": {"dtype": "F32", "data_offsets": [8 * n, 8 * n + 8]} for n in range(2)}
).encode()
SAFETENSORS = struct.pack("<Q", len(_HEADER)) + _HEADER + bytes(16)


@st.composite
def damaged(draw, data, header_bytes):
    data = bytearray(data)
    patches = st.binary(min_size=1, max_size=2) | st.sampled_from([b"\xff" * 8, bytes(4), b"\x09"])
    for at, patch in draw(st.lists(st.tuples(st.integers(0, header_bytes), patches), max_size=3)):
        data[at : at + len(patch)] = patch
    return BytesIO(data[: draw(st.none() | st.integers(0, len(data)))])


def check(shape, engine):
    assert len(shape.before) == shape.layers + 1
    assert 0 <= shape.expert_bytes <= shape.weight_bytes > 0
    for gpu_layers in ((), (shape.layers,)):
        launch = Launch(engine=engine, context=4096, gpu_layers=gpu_layers)
        if launch_problem(shape, launch) is None:
            footprint = estimate(shape, launch)
            assert (
                sum(pool.total for pool in (*footprint.gpus, footprint.host)) > shape.weight_bytes
            )
            assert host_caches(shape, launch) == (0, 0)


@fuzz
@given(damaged(MODEL, len(MODEL) - 3072))
def test_damaged_gguf(file):
    with suppress(HeaderError):
        check(read_gguf([file]), Engine.LLAMA_CPP)


@fuzz
@given(damaged(PROJECTOR, len(PROJECTOR) - 3072))
def test_damaged_projector(file):
    with suppress(HeaderError):
        check(with_companions(read_gguf([BytesIO(MODEL)]), file, None), Engine.LLAMA_CPP)


@fuzz
@given(
    st.sampled_from(["llama", "gemma4", "deepseek2", "qwen35", "bert", "novel"]),
    st.dictionaries(
        st.sampled_from(GGUF_KEYS),
        NUMBERS | st.none() | st.just("x") | st.lists(st.integers(-1, 9), min_size=1, max_size=3),
        max_size=5,
    ),
)
def test_well_formed_gguf_with_any_values(architecture, keys):
    tensors = ["token_embd.weight", "blk.0.ssm_a", "blk.1.ffn_up_exps.weight"]
    file = gguf_file(architecture, keys | {"vocab_size": 3}, tensors)
    with suppress(HeaderError):
        check(read_gguf([file]), Engine.LLAMA_CPP)


@fuzz
@given(damaged(SAFETENSORS, len(SAFETENSORS)))
def test_damaged_safetensors(file):
    with suppress(HeaderError):
        check(read_safetensors(configs.LLAMA_8B, [file]), Engine.VLLM)


@st.composite
def changed(draw, config):
    """The config with a few values, at any depth, replaced or added."""
    config = dict(config)
    keys = [*config, "head_dim", "kv_lora_rank", "quantization_config", "hybrid_override_pattern"]
    for key in draw(st.lists(st.sampled_from(keys), max_size=3)):
        nested = isinstance(config.get(key), dict)
        config[key] = draw(changed(config[key]) if nested else NUMBERS | JSON)
    return config


QUANTIZATION_KEYS = st.sampled_from(
    [
        "quant_method",
        "quant_algo",
        "quantization",
        "config_groups",
        "quantized_layers",
        "ignore",
        "targets",
        "weights",
        "num_bits",
        "group_size",
    ]
)


@fuzz
@given(
    st.recursive(
        JSON | st.sampled_from(["modelopt", "awq", "NVFP4", ["Linear"], ["layers.1.mlp*"]]),
        lambda inner: st.dictionaries(QUANTIZATION_KEYS, inner, max_size=4),
        max_leaves=6,
    )
)
def test_any_quantization(settings):
    config = configs.LLAMA_8B | {"num_hidden_layers": 2, "quantization_config": settings}
    with suppress(HeaderError):
        check(read_safetensors(config, []), Engine.VLLM)


@fuzz
@given(st.sampled_from(configs.ALL).flatmap(changed) | JSON)
def test_any_config(config):
    with suppress(HeaderError):
        check(read_safetensors(config, []), Engine.VLLM)
    with suppress(HeaderError):
        check(shape_as_gguf(config, "Q4_K_M"), Engine.LLAMA_CPP)
