"""Models read from `config.json`: other families' key names, quantisation, and other kinds."""

import json
import os
import struct
from io import BytesIO

import pytest

import roost
from fit.launch import Engine
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.errors import ModelError
from placement.headers import HeaderError, read_safetensors
from placement.models.store.inspection import inspect
from serve_apps.engines.registry import config_reader
from tests.support import configs, models

SMALL = configs.LLAMA_8B | {"num_hidden_layers": 2}


def folder_with(tmp_path, config, **files):
    for name, content in {"config.json": config, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    return ModelSpec(source=tmp_path)


def layer_bytes(config, layer=0):
    return read_safetensors(config, []).blocks(layer, layer + 1).weight_bytes


@pytest.mark.parametrize(
    ("config", "parameters", "layers"),
    [(configs.GLM4_9B, 9.4e9, (40, 0)), (configs.NEMOTRON_SUPER, 120e9, (8, 40))],
)
def test_other_key_names_give_the_published_size(config, parameters, layers):
    shape = read_safetensors(config, [])
    assert shape.weight_bytes / 2 == pytest.approx(parameters, rel=0.01)
    assert (shape.before[-1].full_layers, shape.before[-1].state_layers) == layers
    assert (shape.dims.kv_heads, shape.encoder, shape.weights_from) == (2, False, "config")


def test_a_language_model_is_found_however_deep_it_lies():
    omni = {"model_type": "omni", "thinker_config": {"text_config": configs.QWEN_7B}}
    assert read_safetensors(omni, []) == read_safetensors(configs.QWEN_7B, [])


def test_a_size_for_each_layer_counts_as_the_largest_and_shared_caches_once():
    config = SMALL | {"intermediate_size": [8192, 16384], "num_kv_shared_layers": 1}
    shape = read_safetensors(config, [])
    assert (shape.dims.ffn, shape.before[-1].full_layers) == (16384, 1)


def test_a_model_with_no_attention_keeps_a_state_and_no_cache():
    mamba = {"model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24, "expand": 2}
    mamba |= {"state_size": 16, "conv_kernel": 4, "vocab_size": 50280}
    blocks = read_safetensors(mamba, []).before[-1]
    assert (blocks.full_values, blocks.state_values) == (0, 24 * 1536 * (16 + 3))


def test_an_unknown_family_is_a_marked_guess_that_errs_high(tmp_path):
    spec = folder_with(tmp_path, configs.LLAMA_8B | {"model_type": "novel"})
    guess = inspect(spec).shapes[Engine.VLLM]
    assert guess.weight_bytes > 1.1 * read_safetensors(configs.LLAMA_8B, []).weight_bytes
    answer = roost.estimate(tmp_path).json
    assert answer["cautious"]
    assert any("a guess" in note for note in answer["notes"])


def test_with_weight_files_any_naming_of_layers_is_counted_whole():
    names = ["encoder.albert_layer_groups.0.ffn.weight", "net.block.7.w", "pooler.weight"]
    header = json.dumps({name: {"dtype": "F16", "data_offsets": [0, 64]} for name in names})
    file = BytesIO(struct.pack("<Q", len(header)) + header.encode() + bytes(64))
    shape = read_safetensors(SMALL | {"model_type": "novel"}, [file])
    assert (shape.weight_bytes, shape.weights_from) == (3 * 64, "files")


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"model_type": "whisper", "is_encoder_decoder": True, "num_mel_bins": 80}, "a speech"),
        (SMALL | {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}, "a speech"),
        (SMALL | {"model_type": "t5", "is_encoder_decoder": True}, "an encoder-decoder"),
        ({"model_type": "vit", "num_channels": 3, "hidden_size": 768}, "an image"),
    ],
)
def test_a_model_of_another_kind_is_refused_as_that(config, kind):
    with pytest.raises(HeaderError, match=f"{config['model_type']} is {kind} model"):
        read_safetensors(config, [])


NVFP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}, "targets": ["Linear"]}
ATTENTION, DENSE = 2 * 4096 * (4096 + 1024), 3 * 4096 * 14336


@pytest.mark.parametrize(
    ("settings", "attention_bits", "dense_bits"),
    [
        ({"quant_method": "modelopt", "config_groups": {"g": NVFP4}}, 4.5, 4.5),
        ({"quant_algo": "FP8", "ignore": ["lm_head", "model.layers.1*"]}, 8, 8),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0.self_attn*"]}, 16, 4.5),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0.*"]}, 16, 16),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "layers.0.mlp.gate"]}, 8, 8),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"g": NVFP4}}
            | {"ignore": [r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]},
            4.5,
            16,
        ),
        (
            {"quant_algo": "MIXED_PRECISION"}
            | {"quantized_layers": {"model.layers.0.mlp.up_proj": {"quant_algo": "W4A16_NVFP4"}}},
            16,
            4.5,
        ),
    ],
)
def test_each_part_of_a_layer_has_the_bits_that_the_config_gives_it(
    settings, attention_bits, dense_bits
):
    expected = (ATTENTION * attention_bits + DENSE * dense_bits) / 8
    found = layer_bytes(SMALL | {"quantization_config": settings})
    assert found == pytest.approx(expected, rel=0.001)


def test_modelopt_s_own_file_is_read_and_saying_too_little_makes_a_guess(tmp_path):
    side = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    shape = inspect(folder_with(tmp_path, configs.NEMOTRON_SUPER, **side)).shapes[Engine.VLLM]
    assert (shape.quantization, shape.weights_from) == ("modelopt", "guess")
    assert 80e9 < shape.weight_bytes < 100e9


def test_an_unknown_quantisation_is_a_guess_of_16_bits_or_more():
    shape = read_safetensors(SMALL | {"quantization_config": {"quant_method": "novel"}}, [])
    assert shape.weights_from == "guess"
    assert shape.weight_bytes >= read_safetensors(SMALL, []).weight_bytes


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "modernbert"},
        {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]},
        {"model_type": "new", "type_vocab_size": 1},
        {"model_type": "gemma3_text", "use_bidirectional_attention": True},
    ],
)
def test_an_encoder_is_known_by_its_config_whatever_its_family(change):
    shape = read_safetensors(SMALL | change, [])
    blocks = shape.before[-1]
    assert (shape.encoder, blocks.full_values, blocks.window_values) == (True, 0, 0)


def test_modules_json_makes_a_causal_model_an_embedder(tmp_path):
    files = {
        "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}],
        "1_Pooling/config.json": {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False},
    }
    for shape in inspect(folder_with(tmp_path, SMALL, **files)).shapes.values():
        assert (shape.encoder, shape.pooling, shape.before[-1].full_layers) == (True, "last", 2)


def test_vllm_is_held_to_the_length_that_sentence_transformers_gives():
    shapes = inspect(ModelSpec(source=models.safetensors_folder(models.MINILM))).shapes
    assert (shapes[Engine.VLLM].train_context, shapes[Engine.LLAMA_CPP].train_context) == (256, 512)


@pytest.mark.parametrize("modules", [{"a": 1}, [1], [{"type": 1}]])
def test_a_bad_modules_json_is_named(tmp_path, modules):
    with pytest.raises(ModelError, match=r"modules\.json must"):
        inspect(folder_with(tmp_path, SMALL, **{"modules.json": modules}))


def test_the_engine_is_asked_only_of_a_family_that_is_not_known(tmp_path):
    asked = []

    def ask(config):
        asked.append(config["model_type"])
        return SMALL | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}

    inspect(folder_with(tmp_path, SMALL), ask)
    blocks = inspect(folder_with(tmp_path, {"model_type": "novel"}), ask).shapes[Engine.VLLM].before
    assert asked == ["novel"]
    assert (blocks[-1].full_layers, blocks[-1].window_layers) == (1, 1)


@pytest.mark.optin
def test_real_vllm_fills_in_what_a_config_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))
    ask = config_reader({Engine.VLLM: EngineSettings(binary=os.environ["ROOST_TEST_VLLM"])})
    spec = folder_with(tmp_path, {"model_type": "gemma3n", "text_config": {"hidden_size": 2048}})
    with pytest.raises(ModelError, match="has no num_hidden_layers"):
        inspect(spec)
    shape = inspect(spec, ask).shapes[Engine.VLLM]
    # Gemma 3n E4B, whose last 15 layers read earlier layers' caches.
    assert (shape.layers, shape.before[-1].full_layers, shape.before[-1].window_layers) == (
        35,
        4,
        16,
    )
    assert len(list((tmp_path / "home" / "engines").iterdir())) == 1
    assert ask({"model_type": "novel"}) is None
