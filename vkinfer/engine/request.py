"""What a user asks of a model, in terms that belong to no command line or HTTP API.

A request is plain data, so it can be sent to another process.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vkinfer.pictures.picture import Picture

Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Content = str | Sequence[str | Picture]
"""What a message says: a text, or texts and pictures in their order."""


def content_of(parts: Sequence[str | Picture], separator: str = "") -> Content:
    """A message's parts as its content. Texts that are neighbours become one, with the separator between them."""
    joined: list[str | Picture] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += separator + part
        else:
            joined.append(part)
    texts = [part for part in joined if isinstance(part, str)]
    return "".join(texts) if len(texts) == len(joined) else tuple(part for part in joined if part != "")


@dataclass(frozen=True)
class Call:
    """A call of a tool."""

    id: str
    name: str
    arguments: str
    """JSON text, as the model wrote it."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""
    """For a tool's result, the call that it answers."""
    name: str = ""


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    """Whether the arguments are forced to fit `parameters`, even in a call that the model makes by its own choice."""


@dataclass(frozen=True)
class Chat:
    """A prompt that goes through the model's chat template."""

    messages: Sequence[Message | Mapping[str, Any]]
    """The conversation so far. A mapping reaches the template as it is, but for `Picture`s among its parts."""
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    callable: Sequence[str] | None = None
    """The names of the only tools that may be called. With "required" and one name, that call is forced."""
    parallel_calls: bool = True
    think: bool | None = None
    """Switches reasoning on or off. Left out, it is on if there is an `effort`, or else the template decides."""
    effort: Effort | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Further variables for the template."""
    continue_last: bool | None = None
    """Whether a last message from the assistant is continued, rather than followed by a new turn.

    Left out, it is, unless the reply must be a call or fit a schema or a grammar.
    """


@dataclass(frozen=True)
class Infill:
    """A prompt that asks for the text between two others, which is called fill-in-the-middle."""

    prefix: str
    suffix: str


@dataclass(frozen=True)
class SamplingOptions:
    """Changes to the model's own `Sampling`. None leaves a setting as it is."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Request:
    """One prompt, with everything that says how to continue it."""

    prompt: Chat | Infill | str | Sequence[int]
    """What to continue.

    In a text, control tokens are parsed and BOS is added if the model wants it. Ids are used as they are.
    """
    max_tokens: int | None = None
    """The most tokens to generate. None goes on until the context is full."""
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    """Whether the end tokens are never sampled."""
    sampling: SamplingOptions = SamplingOptions()
    logit_bias: Mapping[int | str, float] = field(default_factory=dict)
    """What is added to a token's logit, or to that of each token of a text. Minus infinity bans it."""
    schema: Mapping[str, Any] | None = None
    """A JSON schema that the answer must fit."""
    grammar: str | None = None
    """A grammar in GBNF or Lark that the answer must fit."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each one, with log-probabilities. None reports nothing."""
    echo: bool = False
    """Whether the reply begins with the prompt, and with the prompt's log-probabilities if there are `logprobs`."""
