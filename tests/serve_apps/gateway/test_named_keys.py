"""Named keys without Ray: their file, the command, and their way from controller to gateways."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from ray.exceptions import RayError

from placement.controller.key_service import KeyService
from placement.errors import InputError
from placement.storage.named_keys import KeyStore, digest
from roost import client
from roost.cli import main
from roost.serving.listener import Listener
from serve_apps.gateway.access import Keys
from serve_apps.observability.recorder import Recorder, RequestRecord
from serve_apps.ray.key_copy import KeyCopy
from tests.support.running import free_port

SHA = digest("a key").hex()
RECORD = RequestRecord(0.0, "m", 10, 20, 0.1, 0.2, "ok", False, False, False, key="ann")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Of a user whose Roost is not running."""
    monkeypatch.setenv("ROOST_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(client, "DEFAULT_URL", f"http://127.0.0.1:{free_port()}")
    for variable in ("ROOST_URL", "ROOST_API_KEY", "ROOST_ADMIN_KEY"):
        monkeypatch.delenv(variable, raising=False)
    return KeyStore(tmp_path / "state")


def test_keys_can_be_made_before_roost_starts(store, capsys, monkeypatch):
    monkeypatch.setenv("ROOST_ADMIN_KEY", "admin")
    with pytest.raises(InputError, match="roost keys add"):
        Listener("0.0.0.0", 1).require_keys()
    assert main(["keys", "add", "ann"]) == 0
    key = capsys.readouterr().out.strip()
    assert store.keys()["ann"].sha256 == digest(key).hex()
    Listener("0.0.0.0", 1).require_keys()
    assert main(["keys", "list", "--json"]) == 0
    assert [row["name"] for row in json.loads(capsys.readouterr().out)["keys"]] == ["ann"]


def test_a_named_roost_that_is_away_revokes_nothing(store):
    store.add("ann", SHA)
    assert main(["keys", "revoke", "ann", "--url", client.DEFAULT_URL]) == 1
    assert list(store.keys()) == ["ann"]


@pytest.mark.parametrize("name", ["", "ANN", "a b", "a\n", "\x1b[2J", "x" * 65, "ROOST_API_KEY"])
def test_a_bad_or_taken_name_is_refused(store, name):
    store.add("ann", SHA)
    assert main(["keys", "add", name]) == main(["keys", "revoke", name]) == 2
    assert list(store.keys()) == ["ann"]


def test_version_1_opens_and_a_damaged_file_is_never_overwritten(store):
    store.path.parent.mkdir()
    store.path.write_text('{"version": 1, "keys": {"ann": {"sha256": "ab", "created_at": 5.0}}}')
    store.use_path.write_text('{"version": 1, "use": {"ann": {"requests": 3, "failed": 1}}}')
    assert [(row["created_at"], row["requests"]) for row in store.listing()] == [(5.0, 3)]
    store.path.write_text("{")
    assert main(["keys", "add", "bob"]) == 2
    assert store.path.read_text() == "{"
    with pytest.raises(InputError, match=r"keys\.json is damaged"):
        Listener("127.0.0.1", 1).require_keys()


class Head:
    """The controller's key service, with two gateways."""

    def __init__(self, store):
        self.store, self.warnings, self.on = store, [], True
        self.start()
        self.next_keys = SimpleNamespace(remote=self._next_keys)
        self.count_key_use = SimpleNamespace(remote=self._count)
        self.keys = {node: Keys(api=None, admin=b"", admin_operates=False) for node in "ab"}
        self.recorder = Recorder()
        self.copies = [KeyCopy(n, k, self, self.recorder) for n, k in self.keys.items()]

    def start(self):
        self.service = KeyService(self.store, lambda: "ab", self.warnings.append)

    def named(self):
        return [keys.named for keys in self.keys.values()]

    async def _next_keys(self, node, number):
        listed = await self.service.next_list(node, number)
        if not self.on:
            raise RayError
        return listed

    async def _count(self, use):
        self.service.count(use)


@pytest.fixture
async def head(store):
    head = Head(store)
    await asyncio.gather(*(copy.update() for copy in head.copies))
    following = [asyncio.create_task(copy.follow()) for copy in head.copies]
    yield head
    for task in following:
        task.cancel()


async def test_a_change_is_on_every_gateway_when_it_returns(head):
    assert head.named() == [None, None]
    assert await head.service.ask("add", "ann", SHA) == {"unreached": []}
    assert head.named() == [{SHA: "ann"}] * 2
    await head.service.ask("revoke", "ann")
    assert all(keys.required and not keys.named for keys in head.keys.values())


async def test_use_is_added_up_over_gateways_and_kept(head):
    refused = RECORD._replace(outcome="queue_full", first_byte_s=None)
    for sink in head.recorder.sinks:
        sink([RECORD, refused])
    await head.service.ask("list")
    use = head.store.use()["ann"]
    assert (use.requests, use.failed, use.input_tokens, use.output_tokens) == (4, 2, 20, 40)


async def test_a_gateway_that_is_cut_off_keeps_its_keys_and_is_named(head, monkeypatch):
    await head.service.ask("add", "ann", SHA)
    head.on = False
    with monkeypatch.context() as patch:
        patch.setattr("placement.controller.key_service.GATEWAYS_WAIT_S", 0.05)
        assert await head.service.ask("revoke", "ann") == {"unreached": ["a", "b"]}
    assert head.named() == [{SHA: "ann"}] * 2
    head.on = True
    assert await head.service.gather() == []
    assert head.named() == [{}, {}]


async def test_a_file_that_is_damaged_or_deleted_opens_no_gateway(head):
    await head.service.ask("add", "ann", SHA)
    head.store.path.write_text("{")
    for _ in range(2):
        await head.service.sync_files()
    await head.service.gather()
    assert (head.named(), len(head.warnings)) == ([{SHA: "ann"}] * 2, 1)
    head.store.path.unlink()
    await head.service.sync_files()
    await head.service.gather()
    assert head.named() == [{}, {}]
