"""One request for tokens, and how they become text."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Literal

from vkinfer.ops.sample import Sampling
from vkinfer.text.reasoning import ReasoningSplitter
from vkinfer.text.stream import TextStream
from vkinfer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Piece:
    """One generated token, and the text that can be shown now. That is empty while a character is incomplete."""

    token: int
    text: str
    reasoning: str = ""  # `chat` divides the text into these two, without the tags between them
    answer: str = ""


class Generation:
    """Its arguments have been checked. `checkpoint` is a position of the prompt that a later one may depart from."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        limit: int,
        sampling: Sampling,
        ends: Container[int] = (),
        stop: Sequence[str] = (),
        is_reply: bool = False,
        checkpoint: int = 0,
    ) -> None:
        self.prompt, self.limit, self.sampling, self.checkpoint = prompt, limit, sampling, checkpoint
        self.count = 0
        self.reused = 0
        """Tokens of the prompt that were cached."""
        self.finish: Literal["stop", "length"] | None = None if limit else "length"
        self._ends, self._known = ends, tokenizer.size  # an output matrix may have spare rows
        self._text = TextStream(tokenizer, list(stop), at_start=is_reply)
        self._splitter = ReasoningSplitter(tokenizer, prompt) if is_reply else None

    def reusable(self, cached: Sequence[int]) -> int:
        """How much of the prompt need not be read after these tokens. Its last one always is, for the logits."""
        pairs = enumerate(zip(self.prompt[:-1], cached, strict=False))
        return next((index for index, (a, b) in pairs if a != b), min(len(self.prompt) - 1, len(cached)))

    def push(self, token: int) -> Piece:
        self.count += 1
        is_end = token in self._ends
        shown = self._text.push(token) if token < self._known and not is_end else ""
        if is_end or self._text.stopped or self.count == self.limit:
            self.finish = "stop" if is_end or self._text.stopped else "length"
            shown += self._text.flush()
        if self._splitter is None:
            return Piece(token, shown)
        return Piece(token, shown, *self._splitter.push(token, shown, self.finish is not None))
