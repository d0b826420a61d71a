"""A model's files are replaced while Roost serves it."""

import os
import shutil

import gguf
import openai
import pytest

from tests.support.hub import sha256
from tests.support.models import safetensors_folder, smol_gguf
from tests.support.running import eventually
from tests.support.traffic import error_ending, open_stream, ready

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A valid file of the same size that answers differently."""
    path = shutil.copy(smol_gguf(), tmp_path_factory.mktemp("other") / "other.gguf")
    reader = gguf.GGUFReader(path, "r+")
    next(t for t in reader.tensors if t.name == "output_norm.weight").data[::2] *= -1
    reader.data.flush()
    return path


@pytest.fixture
def copied(endless, tmp_path):
    return endless | {"source": str(shutil.copy(smol_gguf(), tmp_path / "copied.gguf"))}


def copy_over(new, old):
    shutil.copyfile(new, old)


def write_into(new, old):
    """As `rsync --inplace` does, with no truncation for the engine to die of."""
    with open(old, "r+b") as file:  # noqa: PTH123
        file.write(new.read_bytes())


def rename_over(new, old):
    os.replace(shutil.copy(new, f"{old}.new"), old)  # noqa: PTH105


def answer(roost, model):
    return roost.chat(model, max_tokens=4).choices[0].message.content


@pytest.mark.parametrize("replace", [copy_over, write_into, rename_over])
def test_the_next_answer_is_that_of_the_new_file(serve, copied, other, replace):
    roost = serve(m=copied, other=copied | {"source": str(other)})
    expected, before = answer(roost, "other"), answer(roost, "m")
    pid = ready(roost, "m")["pid"]
    replace(other, copied["source"])
    assert answer(roost, "m") == expected != before
    assert ready(roost, "m")["pid"] != pid


@pytest.mark.parametrize("replace", [write_into, rename_over])
def test_a_new_file_is_refused_by_the_pin(serve, copied, other, replace):
    roost = serve(m=copied | {"sha256": sha256(smol_gguf().read_bytes())})
    answer(roost, "m")
    replace(other, copied["source"])
    with pytest.raises(openai.APIStatusError, match="not the pinned"):
        answer(roost, "m")


def test_a_stream_ends_with_an_error_when_its_weights_are_overwritten(serve, copied, other):
    roost = serve(m=copied)
    stream = open_stream(roost, "chat", "m")
    next(stream)
    write_into(other, copied["source"])
    assert "overwritten" in error_ending(stream)["message"]


def test_a_stream_outlives_a_rename_and_the_idle_engine_then_goes_unasked(serve, copied, other):
    roost = serve(m=copied)
    stream = open_stream(roost, "chat", "m", max_tokens=60)
    next(stream)
    rename_over(other, copied["source"])
    assert list(stream)[-1].choices[0].finish_reason == "length"
    eventually(lambda: not roost.instances())


def test_a_deleted_file_is_served_on(serve, copied):
    roost = serve(m=copied)
    before = answer(roost, "m")
    os.unlink(copied["source"])  # noqa: PTH108
    assert answer(roost, "m") == before


def test_a_changed_template_file_is_taken_up(serve, endless, tmp_path):
    template = tmp_path / "template.jinja"
    roost = serve(m=endless | {"args": {"chat-template-file": str(template)}})
    counts = []
    for preamble in ("", "one two three "):
        template.write_text(preamble + "{% for m in messages %}{{ m.content }}{% endfor %}")
        counts.append(roost.chat("m", max_tokens=1).usage.prompt_tokens)
    assert counts[0] < counts[1]


def test_a_change_to_what_a_model_was_converted_from_is_taken_up(serve, endless, tmp_path):
    folder = shutil.copytree(safetensors_folder(), tmp_path / "source")
    roost = serve(m=endless | {"source": str(folder)})
    before = roost.chat("m", max_tokens=1).usage.prompt_tokens
    config = folder / "tokenizer_config.json"
    config.write_text(config.read_text().replace("a helpful AI", "a very very helpful AI"))
    assert roost.chat("m", max_tokens=1).usage.prompt_tokens == before + 2
