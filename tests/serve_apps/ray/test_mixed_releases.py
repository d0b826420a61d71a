"""What lets a cluster outlive its head and an upgrade, tested without Ray."""

import asyncio
import pickle
import subprocess
import sys

from placement.controller.messages import VersionedCatalogue
from placement.scheduler.commands import PublishRoutes, Route
from placement.scheduler.model import revision_of
from serve_apps.gateway import routing
from tests.placement.controller.test_catalogues import catalogue
from tests.support.clusters import resident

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

route, versioned = pickle.load(sys.stdin.buffer)
spec = versioned.catalogue.models["a"]
assert route.novelty == spec.novelty == 7
pickle.dump((route, versioned, revision_of(spec)), sys.stdout.buffer)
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

    monkeypatch.setattr(routing, "CONTROLLER_SILENT_S", 0.03)
    silent_s = 0.0
    router = routing.Router("a", 0, [].append, report, catalogue, silent_s=lambda: silent_s)
    route = Route(instance="1", placement=resident("m", {0: 1}).placement)
    router.deliver(PublishRoutes(model="m", routes=(route,)))
    router.drop("m", route)
    asking = asyncio.create_task(router.ask("m", missed="1"))
    assert not (await asyncio.wait([asking], timeout=0.1))[0]
    silent_s = 1.0
    assert await asking == (route,)
