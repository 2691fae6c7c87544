"""Turns the tokens of a lone solution into the text that is certain to be in the reply."""

import codecs
from collections.abc import Callable, Sequence

from branchwise.engine.models.tokenizer import CLOSE_THOUGHT, OPEN_THOUGHT

Send = Callable[[str, int, str], None]  # takes "reasoning" or "text", the characters of it so far, and more of them


class TextStream:
    """It holds back part of a character, of a tag or of a stop string, and white space that may turn out to be last."""

    def __init__(self, send: Send, stops: Sequence[str], raw: bool, thinking: bool) -> None:
        self._send, self._stops, self._raw = send, stops, raw
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._field = "text" if raw else "reasoning" if thinking else None  # None while a thought may yet open
        self._held, self._sent, self._thought = "", 0, False

    def __call__(self, spelling: bytes) -> None:
        self._held += self._decode(spelling)
        if self._field is None:
            if (start := self._held.lstrip()).startswith(OPEN_THOUGHT):
                self._field, self._held = "reasoning", start.removeprefix(OPEN_THOUGHT)
            elif OPEN_THOUGHT.startswith(start):
                return
            else:
                self._field = "text"
        if self._field == "reasoning":
            self._thought = True
            self._release([CLOSE_THOUGHT])
            if CLOSE_THOUGHT not in self._held:
                return
            self._field, self._held, self._sent = "text", self._held.partition(CLOSE_THOUGHT)[2], 0
        self._release(self._stops)

    def _release(self, marks: Sequence[str]) -> None:
        """Sends what comes before the first place where one of the marks is, or may be starting."""
        assert self._field is not None
        held = self._held.lstrip() if self._thought and not self._sent else self._held
        starts = (at for at in range(len(held)) for mark in marks if mark.startswith(held[at : at + len(mark)]))
        certain = held[: next(starts, len(held))]
        certain = certain if self._raw else certain.rstrip()
        if text := certain if self._raw or self._sent else certain.lstrip():
            self._send(self._field, self._sent, text)
        self._held, self._sent = held[len(certain) :], self._sent + len(text)
