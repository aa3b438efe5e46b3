"""A reply's text, token by token."""

import codecs
from collections.abc import Sequence

from vkinfer.errors import VkinferError
from vkinfer.text.tokenizer import Tokenizer


class TextStream:
    """Gives out text as soon as it is safe to show: whole characters that can't be the start of a stop string.

    `at_start` says that the tokens begin a text, and so that SentencePiece's leading space is no part of it.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), at_start: bool = False) -> None:
        if "" in stops:
            raise VkinferError("A stop string is empty, which would end every reply at once. Remove it.")
        self.stopped = False  # a stop string was met, and nothing from there on is given out
        self._tokenizer = tokenizer
        self._stops = stops
        self._drop_space = at_start and tokenizer.codec.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int) -> str:
        """The text that this token releases. A control token has none."""
        if self.stopped or token in self._tokenizer.vocabulary.controls:
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._held + self._decoder.decode(data)

        # The stop string that is complete first wins, so the cut doesn't depend on where tokens happen to end.
        met = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if met:
            self.stopped, self._held = True, ""
            return text[: min(met)[1]]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text still held back when the reply ends. A character that the end cut short is dropped."""
        held, self._held = self._held, ""
        self._decoder.reset()
        return held

    def _safe_length(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            for stop in self._stops:
                if stop.startswith(tail):
                    return start
        return len(text)
