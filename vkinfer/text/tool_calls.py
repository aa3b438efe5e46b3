"""Takes the calls of tools out of a streamed reply."""

import json
from dataclasses import dataclass

from vkinfer.text.reasoning import Parts, ReasoningSplitter
from vkinfer.text.stream import unfinished_start
from vkinfer.text.tokenizer import Tokenizer
from vkinfer.text.tool_formats import CallFormat, Functions


@dataclass(frozen=True)
class Tools:
    format: CallFormat
    functions: Functions
    only_one: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


class CallReader:
    """Stands before a `ReasoningSplitter`, which gets all that is not a call.

    A call is given out once it is whole. One that is malformed or cut short is text after all, and so is one that the
    model merely mentions while it reasons.
    """

    def __init__(self, tokenizer: Tokenizer, splitter: ReasoningSplitter, tools: Tools) -> None:
        self._vocabulary, self._splitter, self._tools = tokenizer.vocabulary, splitter, tools
        self._held = ""  # the call so far, or what might be the space before one and the start of its opener
        self._in_call = self._called = False
        self._searched = 0  # no closer before this index ends the call

    @property
    def done(self) -> bool:
        return self._called and self._tools.only_one

    def push(self, token: int, text: str, last: bool) -> tuple[Parts, tuple[ToolCall, ...]]:
        if self._splitter.in_reasoning and not self._in_call:
            text, self._held = self._held + text, ""
            return self._splitter.push(token, text, last), ()
        format, vocabulary = self._tools.format, self._vocabulary
        is_control = token in vocabulary.controls
        spelled = (
            is_control
            and token not in vocabulary.stops
            and (self._in_call or vocabulary.tokens[token] == format.opener)
        )
        self._held += text + (vocabulary.tokens[token] if spelled else "")

        passed, calls = "", []
        while not self.done:
            if not self._in_call:
                passed += self._seek_opener(passed)
            if not self._in_call or not (call := self._close(last)):
                break
            calls.append(call)
        if last or (is_control and not self._in_call):
            passed, self._held = passed + ("" if self._called and not self._held.strip() else self._held), ""
        return self._splitter.push(None if spelled else token, passed, last or self.done), tuple(calls)

    def _seek_opener(self, passed: str) -> str:
        """Returns the text that can't belong to a call."""
        format, held = self._tools.format, self._held
        start = held.find(format.opener)
        before = held[: start if start >= 0 else unfinished_start(held, [format.opener])].rstrip()
        if format.whole_answer and (passed or before or self._splitter.has_answered):
            before, start = held, -1
        self._held, self._in_call = held[len(before) :], start >= 0
        self._searched = self._held.find(format.opener) + len(format.opener)
        return before

    def _close(self, last: bool) -> ToolCall | None:
        """A closer may be part of an argument, so the first one that leaves a well-formed call counts."""
        format, held = self._tools.format, self._held
        start = held.index(format.opener) + len(format.opener)
        call, end = None, len(held)
        while not call and format.closer and (found := held.find(format.closer, self._searched)) >= 0:
            self._searched = end = found + len(format.closer)
            call = self._parse(held[start:found])
        if not call and last:
            call, end = self._parse(held[start:]), len(held)
        if call:
            self._held, self._in_call, self._called = held[end:], False, True
        return call

    def _parse(self, text: str) -> ToolCall | None:
        try:
            name, arguments = self._tools.format.parse(text, self._tools.functions)
            encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        return ToolCall(name, encoded) if isinstance(name, str) and isinstance(arguments, dict) else None
