"""The controller's part in named keys: it sends them to the gateways, and adds up their use.

Each gateway keeps a call to `next_list` open. Raising the list's number ends all of those calls.
A gateway then sends its usage counts and calls again, which shows that it is up to date.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from placement.controller.messages import POLL_S
from placement.errors import InputError, RoostError
from placement.storage.named_keys import KeyStore, KeyUse, add_up

GATEWAYS_WAIT_S = 5.0


class KeyList(NamedTuple):
    number: int
    names: dict[str, str] | None
    """Each key's name, by its digest in hex. None if no key was ever added."""


class KeyService:
    def __init__(
        self, store: KeyStore, nodes: Callable[[], Collection[str]], warn: Callable[[str], None]
    ) -> None:
        self._store, self._nodes, self._warn = store, nodes, warn
        # Until the file has been read, a key is required and no named key is valid.
        self._list = KeyList(time.time_ns(), {})
        self._has_list: dict[str, int] = {}
        """The number of the list that each node's gateway has."""
        self._changed = asyncio.Condition()
        self._unsaved: dict[str, KeyUse] = {}
        self._saving = asyncio.Lock()
        self._warned: dict[str, str] = {}
        self._read()

    def count(self, use: Mapping[str, KeyUse]) -> None:
        add_up(self._unsaved, use)

    async def next_list(self, node: str, number: int) -> KeyList:
        """Returns once there is a newer list than `number`, or after `POLL_S`."""
        self._has_list[node] = number
        await self._notify()
        await self._until(lambda: self._list.number != number, POLL_S)
        return self._list

    async def ask(self, action: str, *args: str) -> dict[str, Any] | RoostError:
        """Carry out `add`, `revoke` or `list`, and return once every gateway is up to date."""
        store = self._store
        try:
            if action == "list":
                unreached = await self.gather()
                return {"keys": await asyncio.to_thread(store.listing), "unreached": unreached}
            await asyncio.to_thread(getattr(store, action), *args)
        except InputError as error:
            return error
        except OSError as error:
            return RoostError(f"The keys in {store.path.parent} cannot be changed: {error}")
        self._read()
        return {"unreached": await self._reach_gateways()}

    async def gather(self) -> list[str]:
        """Collects and stores the gateways' usage counts. Returns the nodes that did not answer."""
        unreached = await self._reach_gateways()
        await self._save_use()
        return unreached

    async def sync_files(self) -> None:
        """Picks up direct edits of the keys file, and stores the usage counted so far."""
        if self._read():
            await self._notify()
        await self._save_use()

    def _read(self) -> bool:
        """True if the list changed. A file that cannot be read leaves it as it was."""
        try:
            keys = self._store.keys()
        except InputError as error:
            self._warn_once("keys", f"The named keys stay as they are: {error}")
            return False
        names = None if keys is None else {key.sha256: name for name, key in keys.items()}
        if changed := names != self._list.names:
            self._list = KeyList(self._list.number + 1, names)
        return changed

    async def _reach_gateways(self) -> list[str]:
        number = self._list.number + 1
        self._list = self._list._replace(number=number)
        await self._notify()

        def behind() -> list[str]:
            return sorted(node for node in self._nodes() if self._has_list.get(node, 0) < number)

        await self._until(lambda: not behind(), GATEWAYS_WAIT_S)
        return behind()

    async def _save_use(self) -> None:
        async with self._saving:
            use, self._unsaved = self._unsaved, {}
            try:
                if use:
                    await asyncio.to_thread(self._store.add_use, use)
            except (InputError, OSError) as error:
                add_up(self._unsaved, use)
                cause = error.strerror if isinstance(error, OSError) else error
                self._warn_once("use", f"{self._store.use_path} was not updated: {cause}")

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._changed:
                await self._changed.wait_for(condition)

    def _warn_once(self, subject: str, message: str) -> None:
        if self._warned.get(subject) != message:
            self._warned[subject] = message
            self._warn(message)
