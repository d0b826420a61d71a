"""A node's disk, its page cache, and the conversations that stopped engines have saved."""

from collections.abc import Callable, Hashable, Mapping

from fit.units import GiB
from placement.simulator.cluster.clock import Clock

DISK_BYTES_S = 2 * GiB
"""An ordinary NVMe drive, for hardware that states no other."""
SAVE_BYTES_S = 2.4 * GiB
RESTORE_BYTES_S = 4.5 * GiB
"""Both as measured with llama.cpp on a CPU, to and from RAM."""
LEAST_SAVED_TOKENS = 128


class PageCache:
    """Files stay in RAM that nothing else uses, and the least recently read leaves first.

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
        """Its bytes are in RAM without a read, as when it was written or is no longer in use."""
        self.remove(file)
        self._cached[file] = size_bytes
        self.shrink()

    def remove(self, file: Hashable) -> None:
        """It is deleted, or an engine that computes from it now holds its RAM."""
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
    """Each model's are one file in the page cache, so they move to the disk when RAM is wanted."""

    def __init__(self, pages: PageCache) -> None:
        self._pages = pages
        self._saved: dict[str, tuple[dict[Hashable, int], int]] = {}
        """By model, the oldest first: each conversation's tokens, and the bytes of all."""

    def save(
        self, model: str, tokens: Mapping[Hashable, int], token_bytes: int, budget_bytes: int
    ) -> float:
        """Returns the seconds that it takes."""
        kept = {topic: count for topic, count in tokens.items() if count >= LEAST_SAVED_TOKENS}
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
