"""The conversations that an engine need not read again."""

from collections.abc import Hashable, Mapping


class PromptCache:
    """Finished conversations stay in the KV pool, until running requests need their room."""

    def __init__(self, pool_tokens: int, slots: int | None, host_tokens: int = 0) -> None:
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

    def take(self, topic: Hashable, used_tokens: float, prompt_tokens: int) -> int:
        """A request enters a pool of which others use `used_tokens`. Returns its cached tokens."""
        self._shrink(self.pool_tokens + self._host_tokens - int(used_tokens), self._slots)
        cached = self._tokens.pop(topic, 0)
        self._total_tokens -= cached
        room = self.pool_tokens + self._host_tokens - int(used_tokens) - prompt_tokens
        self._shrink(room, self._slots and self._slots - 1)
        return cached

    def keep(self, topic: Hashable, tokens: int) -> None:
        self._total_tokens += tokens - self._tokens.pop(topic, 0)
        self._tokens[topic] = tokens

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
