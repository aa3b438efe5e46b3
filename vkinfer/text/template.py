"""A conversation as the prompt that its model was trained on."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.metadata import Metadata
from vkinfer.text.reasoning import closing_tag
from vkinfer.text.shield import Shield, Tags
from vkinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from vkinfer.text.sandbox import SandboxedTemplate

Message = Mapping[str, Any]
"""A `role`, a `content`, and whatever else the template reads, such as `tool_calls`."""

_PROBE = "Does this reach the prompt"

# How templates are told whether to reason. gpt-oss always does, so it is asked to be brief.
_THINKING: dict[bool | None, dict[str, Any]] = {
    None: {},
    True: {"enable_thinking": True},
    False: {"enable_thinking": False, "reasoning_effort": "low"},
}


class ChatTemplate:
    """A Jinja chat template, rendered as `transformers` renders it. A broken one fails only when it is used."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    @classmethod
    def from_metadata(cls, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> Self | None:
        """The template in `source`, or else the file's own, if it has one."""
        source = source or metadata.string("tokenizer.chat_template", "")
        return cls(source, tokenizer) if source else None

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True, **variables: Any) -> str:
        """The prompt as text. `variables`, such as `tools` or `enable_thinking`, go to the template."""
        _check_messages(messages)
        variables["add_generation_prompt"] = add_generation_prompt
        if all(message["role"] != "system" for message in messages) or self._keeps_system(variables):
            return self._run(messages, variables)
        text = self._run(_fold_system(messages), variables)
        notice = "This model's chat template has no system role, so the system prompt opens the user's message."
        warnings.warn(notice, VkinferWarning, stacklevel=1)
        return text

    def encode(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        think: bool | None = None,
        **variables: Any,
    ) -> list[int]:
        """The prompt as ids. Only the template makes control tokens: a message that spells one stays text.

        `think` switches the model's reasoning on or off. Left out, the template decides.
        """
        _check_messages(messages)
        if think not in (None, True, False):
            raise VkinferError(f"`think` must be True, False or None, not {think!r}.")
        variables = _THINKING[think] | variables
        tags, shield = self._tags, Shield(f"{self.source}{messages}{variables}")
        hidden = [
            shield.hide(message, tags.foreign_to_replies if message["role"] == "assistant" else tags.all)
            for message in messages
        ]
        text = self.render(hidden, add_generation_prompt, **shield.hide(variables, tags.all))
        prompt = self._tokenizer.encode_prompt(text, shield.originals())
        if think is False and (tag := closing_tag(self._tokenizer, prompt)):  # the template opens it regardless
            return self._tokenizer.encode_prompt(f"{text}\n{tag}\n\n", shield.originals())
        return prompt

    def _keeps_system(self, variables: Mapping[str, Any]) -> bool:
        """Some templates raise an error at a system message, and some skip it in silence."""
        probe = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "Hello"}]
        try:
            return _PROBE in self._run(probe, variables)
        except VkinferError:
            return False

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        named = {"bos_token": self._tokenizer.bos, "eos_token": self._tokenizer.eos}
        spellings = {name: self._tokenizer.decode([token]) for name, token in named.items() if token is not None}
        try:
            return self._compiled.render(
                {"tools": None, "documents": None, **spellings, **variables, "messages": list(messages)}
            )
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            reason = " ".join(str(error)[:300].split()).rstrip(".") or type(error).__name__
            raise VkinferError(
                f"The chat template failed: {reason}. Give another with --chat-template, or use none with --raw."
            ) from error

    @cached_property
    def _compiled(self) -> "SandboxedTemplate":
        from vkinfer.text.sandbox import SandboxedTemplate  # imports Jinja, which a raw prompt never needs

        return SandboxedTemplate(self.source)

    @cached_property
    def _tags(self) -> Tags:
        return Tags(self._tokenizer.vocabulary, self.source)


def _check_messages(messages: Sequence[Message]) -> None:
    if not messages or not all(
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | dict | None)
        for message in messages
    ):
        raise VkinferError('A chat must be a list of one or more messages like {"role": "user", "content": "Hi"}.')


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """The same chat with each system message at the start of the user's next one, or in its place if there is none."""
    folded: list[Message] = []
    for message in reversed(messages):
        if message["role"] != "system":
            folded.append(message)
        elif not message.get("content"):
            continue
        elif folded and folded[-1]["role"] == "user":
            folded[-1] = {**folded[-1], "content": _joined(message["content"], folded[-1].get("content") or "")}
        else:
            folded.append({**message, "role": "user"})
    return folded[::-1]


def _joined(first: Any, second: Any) -> Any:
    """Two contents with a blank line between them. A content is a string or a list of parts."""
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    parts: list[Any] = []
    for content in (first, "\n\n", second):
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
