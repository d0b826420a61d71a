"""Turns tokens' bytes into text that never shows half a character or part of a stop sequence."""

import codecs


class TextCutter:
    def __init__(self, stops: list[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, piece: bytes) -> str:
        """The text that can no longer turn out to be the start of a stop sequence."""
        text = self._held + self._decoder.decode(piece)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = next(
            at
            for at in range(len(text) + 1)
            if at == len(text) or any(stop.startswith(text[at:]) for stop in self._stops)
        )
        self._held = text[safe:]
        return text[:safe]

    def rest(self) -> str:
        return self._held
