"""A chat's messages, and the part of them that fits in a model's context."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from vkinfer.errors import PromptTooLong
from vkinfer.pictures.picture import Picture

Messages = list[dict[str, Any]]
Encode = Callable[[Messages], list[int]]
"""From messages to a prompt. It may raise `PromptTooLong` rather than count one that is far too long."""

_FIRST_TRY = 64  # turns that are rendered at first, since some templates take quadratic time
_ATTACHMENT = re.compile(r"(?:[^\s/]+|[^\n/]+\.\w+):\n(`{3,}+)\n.*?\n\1\n\n", re.DOTALL)


def attachment(name: str, text: str) -> str:
    """A file as a message holds it."""
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"  # longer than any in the text
    return f"{name}:\n{fence}\n{text}\n{fence}\n\n"


@dataclass(frozen=True)
class Question:
    """A message from the user. Its pictures come first, then the attached files, and then its text."""

    text: str
    files: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = ()

    @classmethod
    def parse(cls, content: str, pictures: tuple[Picture, ...] = ()) -> "Question":
        """The inverse of `content`, for a saved chat."""
        files, position = [], 0
        while match := _ATTACHMENT.match(content, position):
            files.append(match[0])
            position = match.end()
        return cls(content[position:], tuple(files), pictures)

    @property
    def content(self) -> str:
        return "".join(self.files) + self.text

    def message(self, opening: str = "") -> dict[str, Any]:
        text = opening + self.content
        return {"role": "user", "content": [*self.pictures, {"type": "text", "text": text}] if self.pictures else text}


@dataclass(frozen=True)
class Turn:
    question: Question
    answer: str
    reasoning: str = ""  # kept for the record: models are trained to go on without their earlier reasoning


@dataclass
class Conversation:
    """It holds no tokens: the model itself notices what a prompt shares with the one before, and skips that."""

    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    dropped: int = 0  # how many of the oldest turns the model no longer sees, but for their files

    @property
    def has_pictures(self) -> bool:
        return any(turn.question.pictures for turn in self.turns)

    def prompt(self, question: Question, encode: Encode, ctx: int, make_room: bool = False) -> list[int]:
        """The chat that ends in a new question. Old turns are dropped if it fills the context, or to `make_room`.

        A drop shifts every later token, so the whole prompt is read again. Freeing half the context makes that rare.
        """

        @cache
        def with_latest(count: int) -> list[int]:
            return encode(self._messages(len(self.turns) - count, question))

        def latest_within(limit: int) -> int:
            def too_long(count: int) -> bool:
                try:
                    return len(with_latest(count)) > limit
                except PromptTooLong:
                    return True

            count = min(_FIRST_TRY, available)
            while not too_long(count):
                if count == available:
                    return count
                count = min(2 * count, available)
            return bisect_left(range(count), True, key=too_long) - 1

        kept = available = max(len(self.turns) - self.dropped, 0)
        if make_room or latest_within(ctx - 1) < available:
            if (least := len(with_latest(0))) >= ctx:
                raise self._cannot_fit(question, least, ctx)
            kept = max(latest_within(min((least + ctx) // 2, ctx - ctx // 4)), 0)
        self.dropped = len(self.turns) - kept
        return with_latest(kept)

    def messages(self, question: Question) -> Messages:
        """Those that `prompt` last made its tokens of."""
        return self._messages(self.dropped, question)

    def _messages(self, first: int, question: Question) -> Messages:
        """From turn `first` on. The files of the turns before it open the first message."""
        messages: Messages = [{"role": "system", "content": self.system}] if self.system else []
        files = "".join(file for turn in self.turns[:first] for file in turn.question.files)
        for turn in self.turns[first:]:
            messages.append(turn.question.message(files))
            messages.append({"role": "assistant", "content": turn.answer})
            files = ""
        return [*messages, question.message(files)]

    def _cannot_fit(self, question: Question, count: int, ctx: int) -> PromptTooLong:
        if question.files or question.pictures or any(turn.question.files for turn in self.turns):
            return PromptTooLong(
                f"With the chat's files, the prompt has {count} tokens, but the context holds {ctx}. "
                "Shorten the message, let go of files with /undo or /clear, or raise --ctx."
            )
        return PromptTooLong(
            f"The prompt alone has {count} tokens, but the context holds {ctx}. Shorten it, or raise --ctx."
        )
