"""Splits a streamed reply into its reasoning and its answer.

Models mark their reasoning in one of four ways:

    <think>REASONING</think>ANSWER
    [THINK]REASONING[/THINK]ANSWER                                                                 (Mistral)
    <|channel>thought\\nREASONING<channel|>ANSWER                                                  (Gemma 4)
    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER   (gpt-oss)

Only a tag that begins the reply opens reasoning, so an answer is free to mention one. Gemma 4 is the exception:
it may think again in the middle of an answer, or close a thought that it never opened. Granite 3.3 is asked to put
its answer between <response> and </response>, which then go too.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from vkinfer.text.stream import unfinished_start
from vkinfer.text.tokenizer import Tokenizer


class Parts(NamedTuple):
    reasoning: str
    answer: str


class _State(Enum):
    START = auto()
    THINK = auto()
    BRACKETS = auto()
    THOUGHT_NAME = auto()
    THOUGHT = auto()
    HEADER = auto()
    ANALYSIS_HEADER = auto()
    ANALYSIS = auto()
    MESSAGE = auto()
    ANSWER = auto()
    BETWEEN_THOUGHTS = auto()


# The texts that end each state, and the state that each leads to.
_EXITS: dict[_State, dict[str, _State]] = {
    _State.START: {
        "<think>": _State.THINK,
        "[THINK]": _State.BRACKETS,
        "<|channel>": _State.THOUGHT_NAME,
        "<|channel|>": _State.HEADER,
    },
    _State.BRACKETS: {"[/THINK]": _State.ANSWER},
    _State.THINK: {"</think>": _State.ANSWER},
    _State.THOUGHT_NAME: {"\n": _State.THOUGHT, "<channel|>": _State.BETWEEN_THOUGHTS},
    _State.THOUGHT: {"<channel|>": _State.BETWEEN_THOUGHTS},
    _State.BETWEEN_THOUGHTS: {"<|channel>": _State.THOUGHT_NAME, "<channel|>": _State.BETWEEN_THOUGHTS},
    _State.HEADER: {"analysis": _State.ANALYSIS_HEADER, "<|message|>": _State.MESSAGE},
    _State.ANALYSIS_HEADER: {"<|message|>": _State.ANALYSIS},
    _State.ANALYSIS: {"<|end|>": _State.HEADER},
    _State.MESSAGE: {"<|end|>": _State.HEADER},
    _State.ANSWER: {},
}
_WRAPPER = {"<response>": _State.ANSWER, "</response>": _State.ANSWER}
_GRANITES_REQUEST = "<response></response> for each user query."
_DEFAULT_SYSTEM_TOKENS = 512  # more than its own system prompt has, which ends with that
_REASONING = (_State.THINK, _State.BRACKETS, _State.THOUGHT, _State.ANALYSIS)
_ANSWER = (_State.MESSAGE, _State.ANSWER, _State.BETWEEN_THOUGHTS)

_PROMPT_ENDINGS = {"<think>": _State.THINK, "[THINK]": _State.BRACKETS, "<|channel>thought": _State.THOUGHT}


def closing_tag(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """What would end the reasoning that a prompt's template has opened. It is empty if none is open."""
    state = _state_after(tokenizer, prompt)
    return next(iter(_EXITS[state])) if state in _REASONING else ""


def _state_after(tokenizer: Tokenizer, prompt: Sequence[int]) -> _State:
    tail = tokenizer.decode(prompt[-32:]).rstrip()
    return next((state for ending, state in _PROMPT_ENDINGS.items() if tail.endswith(ending)), _State.START)


class ReasoningSplitter:
    """For the reply to one prompt. The tags go, with the whitespace around them; a reply with none is unchanged.

    A `literal_answer` must fit a grammar, so nothing in it is a tag. `begun` is the start of the message, if the
    prompt ends with that.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], literal_answer: bool = False, begun: str = ""
    ) -> None:
        self._literal = literal_answer
        self._is_gemma = "<channel|>" in tokenizer.vocabulary.specials or "<|turn>" in tokenizer.decode(prompt[-64:])
        self._is_wrapped = _GRANITES_REQUEST in tokenizer.decode(prompt[:_DEFAULT_SYSTEM_TOKENS])
        self._vocabulary = tokenizer.vocabulary
        self._state = _State.START if begun else _state_after(tokenizer, prompt)
        self.held = ""
        self.after_tag = self._state is not _State.START
        self._begun = [False, False]  # by the index in `Parts`
        self._ready = ["", ""]
        self._read(begun)
        self._ready, self.held = ["", ""], ""

    @property
    def at_start(self) -> bool:
        """Whether it is still open if the reply begins with reasoning."""
        return self._state is _State.START

    @property
    def in_reasoning(self) -> bool:
        return self._state in _REASONING

    @property
    def in_answer(self) -> bool:
        return self._state in _ANSWER

    @property
    def in_header(self) -> bool:
        return self._state in (_State.HEADER, _State.ANALYSIS_HEADER)

    @property
    def closer(self) -> str:
        """The tag that ends the reasoning which is under way."""
        return next(iter(_EXITS[self._state]), "")

    @property
    def has_answered(self) -> bool:
        return self._begun[1]

    @property
    def openers(self) -> list[int]:
        """The tokens with which the reply could now begin its reasoning."""
        specials = self._vocabulary.specials
        return [specials[tag] for tag in _EXITS[_State.START] if tag in specials and self.at_start]

    def push(self, token: int | None, text: str, last: bool = False) -> Parts:
        """What a token releases, given the text that `TextStream` gave for it. The `last` one releases the rest."""
        self._read(text)
        tag = self._vocabulary.tokens[token] if token is not None and token in self._vocabulary.controls else ""
        if tag == "<channel|>" and self.at_start:
            self._state = _State.BETWEEN_THOUGHTS
        if tag in self._exits:
            self._read(tag)
        if last:
            self._state = _State.ANSWER if self._state is _State.START else self._state
            self._release(self.held.rstrip() if self._state in _REASONING else self.held)
            self.held = ""
        parts, self._ready = Parts(*self._ready), ["", ""]
        return parts

    @property
    def _exits(self) -> dict[str, _State]:
        if self._literal and self.in_answer:
            return {}
        return _WRAPPER if self._is_wrapped and self._state is _State.ANSWER else _EXITS[self._state]

    def _read(self, text: str) -> None:
        text = self.held + text
        if self._state is _State.START:
            start = text.lstrip()
            if not any(start.startswith(tag) or tag.startswith(start) for tag in _EXITS[_State.START]):
                self._state = _State.BETWEEN_THOUGHTS if self._is_gemma else _State.ANSWER
        while found := [(text.find(tag), tag) for tag in self._exits if tag in text]:
            position, tag = min(found)
            if self._exits[tag] is self._state:  # a stray one
                self._release(text[:position])
                text, self.after_tag = text[position + len(tag) :], self.after_tag or not self.has_answered
                continue
            self._release(text[:position].rstrip())
            self._state, self.after_tag, text = _EXITS[self._state][tag], True, text[position + len(tag) :]
        exits = self._exits
        safe = len(text[: unfinished_start(text, exits)].rstrip()) if exits else len(text)
        self._release(text[:safe])
        self.held = text[safe:]

    def _release(self, text: str) -> None:
        text = text.lstrip() if self.after_tag else text
        if not text or self._state not in _REASONING + _ANSWER:
            return
        part = int(self._state in _ANSWER)
        if self.after_tag and self._begun[part]:
            text = "\n\n" + text  # gpt-oss may write several messages of a kind
        self._ready[part] += text
        self._begun[part], self.after_tag = True, False
