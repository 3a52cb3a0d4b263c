"""Token bytes in, finished text out."""

import codecs
import copy
from collections.abc import Sequence


class TextStream:
    """Holds back half-written characters, and whatever may yet become a stop string.

    The text ends before the stop string that is completed first, so it does not depend on where
    the tokens split it. `strip_space` drops a space at the very start.
    """

    def __init__(self, stops: Sequence[str] = (), *, strip_space: bool = False) -> None:
        self.stopped = False
        self._stops = stops
        self._strip_space = strip_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """The text that this piece makes final. The last piece releases what was held back."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(piece, last)
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        final = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[final:]
        return text[:final]

    def copy(self) -> "TextStream":
        other = copy.copy(self)
        other._decoder = copy.copy(self._decoder)
        return other

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
