"""Which models a folder holds, and what each is called."""

import pytest

from placement.config.catalogue.loading import catalogue_from
from placement.errors import InputError
from placement.models.store import folders


def found(root, *names):
    """The catalogue of a folder with these empty files, and what was said of it."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    notes = []
    return catalogue_from(folders.entries_under([str(root)], notes.append)), notes


def test_every_model_is_found_once_and_named_after_its_file(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    catalogue, notes = found(
        tmp_path,
        *("one-Q4_K_M.gguf", "one-Q8_0.GGUF", "imatrix.gguf", "._one.gguf", ".trash/old.gguf"),
        *("org/big/big-00001-of-00002.gguf", "org/big/big-00002-of-00002.gguf", "half.gguf.part"),
        *("bert/config.json", "bert/model.safetensors", "plans/config.json"),
        *("bert/2_Dense/config.json", "bert/2_Dense/model.safetensors"),
        *("a/model.gguf", "b/model.gguf"),
        *(f"models--org--repo/snapshots/ab12/{n}" for n in ("config.json", "model.safetensors")),
    )
    assert set(catalogue.models) == {
        *("one-Q4_K_M", "one-Q8_0", "big", "bert", "a/model", "b/model", "repo")
    }
    assert catalogue.models["big"].source.endswith("big-00001-of-00002.gguf")
    assert catalogue.resolve(tmp_path.name) == "one-Q4_K_M"
    assert not notes


def test_a_folder_that_is_one_model_keeps_its_name(tmp_path):
    catalogue, _ = found(tmp_path / "smol", "config.json", "model.safetensors")
    assert list(catalogue.models) == ["smol"]


def test_projectors_go_to_their_own_models_and_no_others(tmp_path):
    catalogue, notes = found(
        tmp_path,
        *("gemma-3-4b-it-Q4_K_M.gguf", "gemma-3-1b-it-Q8_0.gguf", "llama-3-8b.Q4_0.gguf"),
        *("mmproj-gemma-3-4b-it-f16.gguf", "mmproj-gemma-3-4b-it-Q8_0.gguf", "mmproj-F16.gguf"),
        *("vl/vl-Q4_K_M.gguf", "vl/vl-UD-IQ2_XXS.gguf", "vl/mmproj-F32.gguf", "vl/mmproj-F16.gguf"),
        *("vl/Q8_0/vl-Q8_0-00001-of-00001.gguf", "vl/other/text.gguf"),
        *("llava/ggml-model-q5_k.gguf", "llava/mmproj-model-f16.gguf"),
    )
    paired = {name: spec.projector for name, spec in catalogue.models.items() if spec.projector}
    assert paired == {
        "gemma-3-4b-it-Q4_K_M": f"{tmp_path}/mmproj-gemma-3-4b-it-f16.gguf",
        "ggml-model-q5_k": f"{tmp_path}/llava/mmproj-model-f16.gguf",
        **dict.fromkeys(
            ("vl-Q4_K_M", "vl-UD-IQ2_XXS", "vl-Q8_0"), f"{tmp_path}/vl/mmproj-F16.gguf"
        ),
    }
    assert [note.split()[0] for note in notes] == [f"{tmp_path}/mmproj-F16.gguf"]


def test_a_folder_with_no_model_or_too_many_files_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="roost import"):
        found(tmp_path, "manifests/x", "blobs/sha256-0")
    monkeypatch.setattr(folders, "MAX_ENTRIES", 4)
    with pytest.raises(InputError, match="limit of 4 files"):
        found(tmp_path, "a.gguf")
