"""One request for tokens, and how they become text."""

import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from vkinfer.errors import IncompleteReply, UnenforceableSchema
from vkinfer.ops.sample import Sampling
from vkinfer.pictures.views import Span
from vkinfer.text.reply import CompletionReader, ReplyReader
from vkinfer.text.tokenizer import Tokenizer
from vkinfer.text.tool_calls import CallDelta, ToolCall, Tools

if TYPE_CHECKING:
    from vkinfer.text.grammar import Guide


@dataclass(frozen=True)
class Piece:
    """One generated token, and the text that can be shown now. That is empty while a character is incomplete."""

    token: int
    text: str
    reasoning: str = ""  # `chat` divides the text into these two, without the tags between them
    answer: str = ""
    calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[tuple[int, float], ...] = ()  # where asked for: this token's, then those of the likeliest
    call_deltas: tuple[CallDelta, ...] = ()  # `calls` has each call once it is whole; these have it as it is written


@dataclass(frozen=True)
class Task:
    """A request as the engine takes it: tokenized, and checked against the model."""

    prompt: list[int]
    limit: int
    """The most tokens to generate."""
    sampling: Sampling
    context_limits: bool = False
    """Whether the context set that limit, rather than the user."""
    ends: Container[int] = ()
    stop: Sequence[str] = ()
    is_reply: bool = False
    """Whether the reply is to a chat, and so is divided into reasoning, answer and calls."""
    begun: str = ""
    """The start of that reply, if the prompt ends with one for the model to go on with."""
    checkpoints: frozenset[int] = frozenset()
    """Positions at which a later prompt may well part from this one."""
    guide: "Guide | None" = None
    """The grammar that masks tokens.

    If it binds the answer, it decides where that ends, so stop strings don't apply.
    """
    tools: Tools | None = None
    alternatives: int | None = None
    """How many likeliest tokens each piece reports beside its own, with log-probabilities. None reports nothing."""
    allowed: NDArray[np.uint32] | None = None
    """A bit for each token that the model may ever say, if there are any that it may not."""
    biases: NDArray[np.uint32] | None = None
    """The logit biases, as `pack_biases` gives them."""
    echo: str | None = None
    """The prompt's text, if the reply is to begin with it."""
    pictures: tuple[Span, ...] = ()

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's own tokens get log-probabilities."""
        return self.echo is not None and self.alternatives is not None


class Generation:
    """A request under way: it takes the sampled tokens one by one, turns them into text, and decides the end."""

    def __init__(self, tokenizer: Tokenizer, task: Task) -> None:
        self.tokenizer, self.task, self.prompt = tokenizer, task, task.prompt
        self.made_at = self.first_at = self.last_at = time.perf_counter()
        """When it was made, and when its first and last tokens came."""
        self.cache_salt = ""
        """Says whose request it is. Generations with different salts share no cached tokens."""
        self.count = 0
        self.reused = 0
        """Tokens of the prompt that were cached."""
        self.finish: Literal["stop", "length"] | None = None if task.limit or task.scores_prompt else "length"
        self.prompt_logprobs: dict[int, tuple[tuple[int, float], ...]] = {}
        """The log-probabilities of the prompt's tokens, by position. They are all there before the first piece."""
        self._reader = (
            ReplyReader(tokenizer, task.stop, task.guide, task.prompt, task.tools, task.begun)
            if task.is_reply
            else CompletionReader(tokenizer, task.stop, task.guide)
        )
        self.mask = self._next_mask()
        """A bit for each token that may come next, or None if any may."""

    @property
    def logprobs(self) -> int:
        """How many log-probabilities each piece has."""
        return 0 if self.task.alternatives is None else 1 + self.task.alternatives

    @property
    def stopped_by(self) -> str | None:
        return self._reader.stopped_by

    def push(self, token: int, logprobs: tuple[tuple[int, float], ...] = ()) -> Piece:
        if not self.task.limit:  # it ran only for its prompt's log-probabilities
            self.finish = "length"
            return Piece(token, "")
        self.count, self.last_at = self.count + 1, time.perf_counter()
        if self.count == 1:
            self.first_at = self.last_at
        is_end, at_limit = token in self.task.ends, self.count == self.task.limit
        read = self._reader.push(token, is_end, at_limit)
        if is_end or at_limit or self._reader.done:
            self.finish = "stop" if is_end or self._reader.done else "length"
        else:
            self.mask = self._next_mask()
        scored = logprobs if read.in_answer else ()
        return Piece(token, read.text, read.reasoning, read.answer, read.calls, scored, read.deltas)

    def require_complete(self) -> None:
        """Raises `IncompleteReply` if it ended without a whole answer, unless the user's limit or stop ended it."""
        if self.finish == "length" and self.task.context_limits:
            raise IncompleteReply(
                f"The reply was cut off after {self.count} tokens, because the context of "
                f"{len(self.prompt) + self.count} is full. Raise --ctx, or shorten the prompt."
            )
        if self.finish == "stop" and self._reader.only_reasoned and self.stopped_by is None:
            raise IncompleteReply(
                "The model ended its reply after reasoning, and gave no answer. Ask again, or switch reasoning off."
            )

    def _next_mask(self) -> NDArray[np.uint32] | None:
        allowed, mask = self.task.allowed, self._reader.mask()
        if mask is None:
            return allowed
        if allowed is not None and not (mask := mask & allowed).any():
            raise UnenforceableSchema(
                "The answer's format needs a token that is banned, or that this model suppresses."
            )
        return mask
