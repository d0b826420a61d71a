"""The simulated caches: an engine's prompts, a node's page cache, and saved conversations."""

from collections.abc import Callable, Hashable, Mapping

from fit.units import GiB
from placement.simulator.cluster.clock import Clock

SAVE_BYTES_S = 2.4 * GiB
RESTORE_BYTES_S = 4.5 * GiB
"""Both as measured with llama.cpp on a CPU, to and from RAM."""
LEAST_SAVED_TOKENS = 128


class PromptCache:
    """Finished conversations, which remain in the KV pool until running requests need the room."""

    def __init__(self, pool_tokens: int, slots: int | None, host_tokens: int) -> None:
        """With `slots`, as in llama.cpp, each conversation has a slot and is dropped whole.

        Without, as in vLLM, the oldest loses only as much of its end as is needed. `host_tokens`
        is the room in RAM for conversations that have left the pool.
        """
        self.pool_tokens = pool_tokens
        self._slots = slots
        self._host_tokens = host_tokens
        self._tokens: dict[Hashable, int] = {}
        """By conversation, the least recently used first."""
        self._total_tokens = 0

    def take(self, cache_key: Hashable, used_tokens: float, prompt_tokens: int) -> int:
        """Admit a request beside others that use `used_tokens`. Returns its cached tokens."""
        self._shrink(self.pool_tokens + self._host_tokens - int(used_tokens), self._slots)
        cached = self._tokens.pop(cache_key, 0)
        self._total_tokens -= cached
        room = self.pool_tokens + self._host_tokens - int(used_tokens) - prompt_tokens
        self._shrink(room, self._slots and self._slots - 1)
        return cached

    def keep(self, cache_key: Hashable, tokens: int) -> None:
        self._total_tokens += tokens - self._tokens.pop(cache_key, 0)
        self._tokens[cache_key] = tokens

    def in_slots(self) -> Mapping[Hashable, int]:
        """The latest conversations, as many as the slots and the pool hold: what a stop saves."""
        self._host_tokens = 0
        self._shrink(self.pool_tokens, self._slots)
        return self._tokens

    def clear(self) -> None:
        self._tokens, self._total_tokens = {}, 0

    def _shrink(self, room_tokens: int, slots: int | None) -> None:
        counted = slots is not None and not self._host_tokens
        while self._tokens:
            excess = self._total_tokens - room_tokens
            if excess <= 0 and not (counted and len(self._tokens) > (slots or 0)):
                return
            oldest = next(iter(self._tokens))
            if slots is None and excess < self._tokens[oldest]:
                self._tokens[oldest] -= excess
                self._total_tokens -= excess
            else:
                self._total_tokens -= self._tokens.pop(oldest)


class PageCache:
    """Files that are cached in free RAM. The least recently read is dropped first.

    The disk reads one file at a time.
    """

    def __init__(self, clock: Clock, disk_bytes_s: float, free_bytes: Callable[[], int]) -> None:
        self._clock = clock
        self._disk_bytes_s = disk_bytes_s
        self._free_bytes = free_bytes
        self._cached: dict[Hashable, int] = {}
        self._read_by: dict[Hashable, float] = {}
        """When the last read of each file ends."""
        self._disk_busy_until = clock.now

    def read(self, file: Hashable, size_bytes: int) -> float:
        """Reads the first `size_bytes` of a file. Returns the seconds until they are in RAM."""
        now, cached = self._clock.now, self._cached.get(file, 0)
        if size_bytes > cached:
            begins = max(now, self._disk_busy_until)
            self._disk_busy_until = begins + (size_bytes - cached) / self._disk_bytes_s
            self._read_by[file] = self._disk_busy_until
        self.put(file, max(size_bytes, cached))
        return max(0.0, self._read_by.get(file, now) - now)

    def put(self, file: Hashable, size_bytes: int) -> None:
        """Cache a file without a read: it was just written, or an engine has unmapped it."""
        self.remove(file)
        self._cached[file] = size_bytes
        self.shrink()

    def remove(self, file: Hashable) -> None:
        """Stop counting a file: it was deleted, or its RAM is now charged to a CPU engine."""
        self._cached.pop(file, None)

    def shrink(self) -> None:
        excess = sum(self._cached.values()) - self._free_bytes()
        while excess > 0 and self._cached:
            oldest = next(iter(self._cached))
            excess -= self._cached[oldest]
            if excess < 0:
                self._cached[oldest] = -excess
            else:
                del self._cached[oldest]


class SavedConversations:
    """Stopped engines' conversations. Each model has one file, subject to the page cache."""

    def __init__(self, pages: PageCache) -> None:
        self._pages = pages
        self._saved: dict[str, tuple[dict[Hashable, int], int]] = {}
        """By model, the oldest first: each conversation's tokens, and the bytes of all."""

    def save(
        self, model: str, tokens: Mapping[Hashable, int], token_bytes: int, budget_bytes: int
    ) -> float:
        """Returns the seconds that saving takes. Older files are deleted to keep the budget."""
        kept = {key: count for key, count in tokens.items() if count >= LEAST_SAVED_TOKENS}
        size_bytes = sum(kept.values()) * token_bytes
        if not 0 < size_bytes <= budget_bytes:
            return 0.0
        self._saved.pop(model, None)
        self._saved[model] = kept, size_bytes
        while sum([size for _, size in self._saved.values()]) > budget_bytes:
            self._forget(next(iter(self._saved)))
        self._pages.put((model, "saved"), size_bytes)
        return size_bytes / SAVE_BYTES_S

    def restore(self, model: str) -> tuple[Mapping[Hashable, int], float]:
        """The model's conversations, and the seconds that restoring them takes."""
        if model not in self._saved:
            return {}, 0.0
        tokens, size_bytes = self._saved[model]
        read_s = self._pages.read((model, "saved"), size_bytes)
        self._forget(model)
        return tokens, max(read_s, size_bytes / RESTORE_BYTES_S)

    def _forget(self, model: str) -> None:
        del self._saved[model]
        self._pages.remove((model, "saved"))
