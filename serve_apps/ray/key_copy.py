"""A gateway's copy of the named keys, kept in step with the controller's list.

The copy is in memory, so keys are still checked while the controller or the head is down.
"""

import asyncio
import time
from typing import Any

from ray.exceptions import RayError

from placement.storage.named_keys import KeyUse, add_up
from serve_apps.gateway.access import Keys
from serve_apps.observability.recorder import Recorder, RequestRecord
from serve_apps.ray.controller_client import RETRY_S, SILENCE_S


class KeyCopy:
    def __init__(self, node: str, keys: Keys, controller: Any, recorder: Recorder) -> None:
        self._node, self._keys, self._controller = node, keys, controller
        self._recorder = recorder
        self._number = 0
        self._unsent: dict[str, KeyUse] = {}
        recorder.sinks.append(self._count)

    async def update(self) -> None:
        """Send the keys' usage, then wait for the next list. The first call returns at once."""
        while True:
            try:
                async with asyncio.timeout(SILENCE_S):
                    await self._send_use()
                    listed = await self._controller.next_keys.remote(self._node, self._number)
            except (RayError, TimeoutError):
                await asyncio.sleep(RETRY_S)
            else:
                self._number, names = listed
                # Once named keys are required they stay required, even if their file is deleted.
                if names is not None or self._keys.named is not None:
                    self._keys.named = names or {}
                return

    async def follow(self) -> None:
        while True:
            await self.update()

    async def _send_use(self) -> None:
        self._recorder.flush()
        use, self._unsent = self._unsent, {}
        try:
            if use:
                await self._controller.count_key_use.remote(use)
        except BaseException:
            add_up(self._unsent, use)
            raise

    def _count(self, batch: list[RequestRecord]) -> None:
        now = time.time()
        for record in batch:
            if record.key:
                use = KeyUse(requests=1, failed=int(record.failed), last_used_at=now)
                if record.first_byte_s is not None:
                    use.input_tokens, use.output_tokens = record.input_tokens, record.output_tokens
                add_up(self._unsent, {record.key: use})
