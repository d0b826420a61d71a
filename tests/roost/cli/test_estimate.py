"""`roost estimate`: its options, its figures and its errors."""

import json
import subprocess
import sys

import pytest

from fit.units import GiB, MiB
from placement.hardware.named_models import NAMED_MODELS
from roost.cli import main
from tests.support import configs
from tests.support.standins import write_standin


@pytest.fixture
def tiny(tmp_path):
    return write_standin("tiny", tmp_path / "tiny.gguf")


@pytest.fixture
def run(capsys):
    def run(*words):
        assert main(["estimate", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def folder_of(config, path):
    (path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return path


def test_the_parts_add_up_and_zero_gpu_layers_means_cpu_only(run, tiny):
    whole, on_cpu = run(tiny, "--context", 4096), run(tiny, "--context", 4096, "--gpu-layers", 0)
    assert whole["gpu"]["kv"] == on_cpu["host"]["kv"] == 8 * MiB
    assert set(on_cpu["gpu"].values()) == {0}
    assert run(tiny, "--context", 4096, "--gpu-layers", 999) == whole
    for usage in (whole["gpu"], on_cpu["host"]):
        assert usage.pop("total") == sum(usage.values())
        assert list(usage) == ["weights", "kv", "compute", "overhead"]


def test_a_repacked_copy_and_the_prompt_cache_are_overhead(run, tiny):
    lean = run(tiny, "--gpu-layers", 0, "--repack", "off")["host"]
    full = run(tiny, "--gpu-layers", 0, "--repack", "on", "--prompt-cache", "1GiB")["host"]
    assert full["weights"] == lean["weights"]
    assert GiB < full["overhead"] - lean["overhead"] < GiB + lean["weights"]


def test_a_config_alone_is_enough_and_gpu_is_for_each_device(run, tmp_path):
    folder = folder_of(configs.LLAMA_8B, tmp_path)
    result = run(folder, "--tensor-parallel", 2)
    assert (result["launch"]["engine"], result["gpu_count"]) == ("vllm", 2)
    assert result["gpu"]["weights"] / GiB == pytest.approx(7.51, rel=0.01)
    assert run(folder, "--gpu-layers", 0)["launch"]["engine"] == "llama.cpp"


@pytest.mark.parametrize(
    "words", [("--prompt-cache", "1GiB"), ("--flash-attn", "off"), ("--kv-type", "q8_0")]
)
def test_an_option_that_only_llama_cpp_has_chooses_it(words, run):
    assert run("named:llama-3.1-8b", *words)["launch"]["engine"] == "llama.cpp"


@pytest.mark.parametrize("key", ["--draft", "--task"])
def test_a_named_shape_takes_the_options_that_its_config_would(key, run, tmp_path):
    folder = folder_of(NAMED_MODELS["llama-3.2-1b"], tmp_path)
    words = ("--engine", "llama.cpp", key, folder if key == "--draft" else "embed")
    assert run("named:llama-3.2-1b", *words) == run(folder, *words) != run(folder, *words[:2])


def test_a_named_shape_reads_its_projector(tmp_path, capsys):
    assert main(["estimate", "named:qwen3-8b:Q8_0", "--projector", str(tmp_path / "p.gguf")]) == 2
    assert "p.gguf: no such file" in capsys.readouterr().err


def test_an_unknown_architecture_is_marked(tmp_path, capsys):
    assert main(["estimate", str(folder_of(configs.LLAMA_8B | {"model_type": "x"}, tmp_path))]) == 0
    assert "the estimate is cautious" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--engine", "vllm"], "does not read GGUF"),
        (["--kv-type", "q8_0", "--flash-attn", "off"], "needs flash attention"),
        (["--kv-type", "fp8"], "no KV type 'fp8'"),
        (["--prompt-cache", "lots"], "--prompt-cache: 'lots' is not a size"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(words, cause, tiny, capsys):
    assert main(["estimate", str(tiny), *words]) == 2
    assert cause in capsys.readouterr().err


def test_a_truncated_file_is_named(tiny, capsys):
    tiny.write_bytes(tiny.read_bytes()[:-100])
    assert main(["estimate", str(tiny)]) == 2
    assert f"{tiny}: the GGUF file is truncated" in capsys.readouterr().err


def test_nothing_heavy_is_imported(tiny):
    script = (
        "import sys; from roost.cli import main; main(sys.argv[1:]); "
        "print({'numpy', 'gguf', 'ray'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "estimate", str(tiny), "--gpu-layers", "0"]
    assert subprocess.check_output(command, text=True).endswith("set()\n")
