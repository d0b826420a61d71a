"""What lets a cluster outlive its head and an upgrade, tested without Ray."""

import asyncio
import pickle
import subprocess
import sys

import pytest

from placement.config.catalogue import Catalogue
from placement.controller.catalogues import AppliedCatalogue
from placement.protocol.messages import VersionedCatalogue
from placement.scheduler.commands import PublishRoutes, Route
from placement.scheduler.model import revision_of
from serve_apps.gateway import routing
from tests.support.clusters import resident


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
    stored, edition = start(file)
    assert edition.catalogue == file and not notes
    stored.save(VersionedCatalogue(1, applied, file), from_file=False)

    _, edition = start(file)
    assert (edition.catalogue, edition.previous) == (applied, file)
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


NEXT_RELEASE = """
import importlib.util, pickle, sys

def changed(name, old, new):
    spec = importlib.util.find_spec(name)
    source = spec.loader.get_source(name)
    assert old in source
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    exec(source.replace(old, new + old, 1), module.__dict__)

changed("placement.scheduler.commands", "    instance: str\\n", "    novelty: int = 7\\n")
import placement.config.catalogue as package
changed("placement.config.catalogue.schema", "    source: Source\\n", "    novelty: int = 7\\n")
package.Catalogue = sys.modules["placement.config.catalogue.schema"].Catalogue
import placement.controller.actor
from placement.scheduler.model import revision_of

route, edition = pickle.load(sys.stdin.buffer)
spec = edition.catalogue.models["a"]
assert route.novelty == spec.novelty == 7
pickle.dump((route, edition, revision_of(spec)), sys.stdout.buffer)
"""


def test_a_release_with_more_fields_and_this_one_understand_each_other():
    import placement.controller.actor  # noqa: F401

    route = Route(instance="1", placement=resident("a", {0: 1}).placement)
    sent = route, VersionedCatalogue(3, catalogue("a"))
    there = subprocess.run(
        [sys.executable, "-c", NEXT_RELEASE], input=pickle.dumps(sent), capture_output=True
    )
    assert there.returncode == 0, there.stderr.decode()
    assert pickle.loads(there.stdout) == (*sent, revision_of(catalogue("a").models["a"]))


async def test_with_no_controller_a_route_that_once_missed_is_tried_again(monkeypatch):
    async def report():
        pass

    monkeypatch.setattr(routing, "ALONE_S", 0.03)
    silent_s = 0.0
    router = routing.Router("a", 0, [].append, report, catalogue, silent_s=lambda: silent_s)
    route = Route(instance="1", placement=resident("m", {0: 1}).placement)
    router.deliver(PublishRoutes(model="m", routes=(route,)))
    router.drop("m", route)
    asking = asyncio.create_task(router.ask("m", missed="1"))
    assert not (await asyncio.wait([asking], timeout=0.1))[0]
    silent_s = 1.0
    assert await asking == (route,)
