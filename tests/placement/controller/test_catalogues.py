"""The catalogue that a cluster's head stores: when it wins over the file, and a damaged one."""

import pytest

from placement.config.catalogue import Catalogue
from placement.controller.catalogues import AppliedCatalogue
from placement.controller.messages import VersionedCatalogue


def catalogue(*names):
    keys = {"context": 4096, "idle_timeout": "5m", "nodes": {"rack": 7}, "prompt_cache": "1GiB"}
    return Catalogue.model_validate(
        {"models": {name: {"source": f"/{name}.gguf", **keys} for name in names}}
    )


def test_the_stored_catalogue_wins_until_the_file_changes(tmp_path):
    def start(file):
        stored = AppliedCatalogue(tmp_path / "catalogue.json", notes.append)
        return stored, stored.resume(file)

    notes, file, applied = [], catalogue("a"), catalogue("a", "b")
    stored, versioned = start(file)
    assert versioned.catalogue == file and not notes
    stored.save(VersionedCatalogue(1, applied, file), from_file=False)

    _, versioned = start(file)
    assert (versioned.catalogue, versioned.previous) == (applied, file)
    assert "last applied" in notes[0]
    assert start(catalogue("c"))[1].catalogue == catalogue("c")
    assert start(file)[1].catalogue == file


@pytest.mark.parametrize("content", ['{"version": 1, "catal', '{"version": 2}'])
def test_a_stored_catalogue_that_cannot_be_read_is_kept_and_named(tmp_path, content):
    notes, path = [], tmp_path / "catalogue.json"
    path.write_text(content)
    assert AppliedCatalogue(path, notes.append).resume(catalogue("a")).catalogue == catalogue("a")
    assert (tmp_path / "catalogue.unreadable").read_text() == content
    assert "catalogue.unreadable" in notes[0]
