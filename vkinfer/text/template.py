"""A conversation as the prompt that its model was trained on."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from vkinfer.errors import VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.text.built_in_templates import BUILT_IN
from vkinfer.text.fitting import EFFORTS, Fitter, TemplateRefusal, Variables
from vkinfer.text.reasoning import closing_tag
from vkinfer.text.shield import Shield, Tags
from vkinfer.text.tokenizer import Tokenizer
from vkinfer.text.turns import Chat, Message, text_of

if TYPE_CHECKING:
    from vkinfer.text.sandbox import SandboxedTemplate

Tokenize = Callable[[str, dict[int, str]], list[int]]

_SWITCHES = ("enable_thinking", "thinking", "think")  # the second is DeepSeek's and Granite's
_CONTINUED = "This is where the reply goes on"


class ChatTemplate:
    """A Jinja chat template, rendered as `transformers` renders it. A broken one fails only when it is used.

    Some models have a second one, `tool_source`, for chats with tools.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, tool_source: str = "") -> None:
        self.source = BUILT_IN.get(source.strip(), source)
        self._tokenizer, self._fitter = tokenizer, Fitter(self.source, self.run)
        self.for_tools: ChatTemplate = ChatTemplate(tool_source, tokenizer) if tool_source else self

    @classmethod
    def from_metadata(cls, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> Self | None:
        """The template in `source`, or else the file's own, if it has one."""
        tool_source = "" if source else metadata.string("tokenizer.chat_template.tool_use", "")
        source = source or metadata.string("tokenizer.chat_template", "") or tool_source
        return cls(source, tokenizer, tool_source) if source else None

    def render(self, messages: Chat, /, add_generation_prompt: bool = True, **options: Any) -> str:
        """The prompt as text. It takes the options of `encode`."""
        template = self.for_tools if options.get("tools") else self
        return template._prompt(messages, False, add_generation_prompt, **options)[0]

    def encode(self, messages: Chat, /, add_generation_prompt: bool = True, **options: Any) -> list[int]:
        """The prompt as ids. Only the template makes control tokens: a message that spells one stays text.

        `think` switches the model's reasoning on or off. Left out, the template decides. A last message from the
        assistant is left open for the model to go on with, unless `continue_last` is false. Other options, such as
        `tools`, go to the template.
        """
        return self.encode_with(self._tokenizer.encode_prompt, messages, add_generation_prompt, **options)

    def encode_with(
        self, tokenize: Tokenize, messages: Chat, /, add_generation_prompt: bool = True, **options: Any
    ) -> list[int]:
        """The same as `encode`, with another function in place of the tokenizer's `encode_prompt`."""
        template = self.for_tools if options.get("tools") else self
        text, stand_ins = template._prompt(messages, True, add_generation_prompt, **options)
        prompt = tokenize(text, stand_ins)
        continued = options.get("continue_last", True) and self.begun(messages)
        if options.get("think") is False and not continued and (tag := closing_tag(self._tokenizer, prompt)):
            return tokenize(f"{text}\n{tag}\n\n", stand_ins)  # the template opens it regardless
        return prompt

    def begun(self, messages: Chat) -> str:
        """What the assistant has written so far, if the chat ends with a message that it may have left unfinished."""
        if not _can_continue(messages):
            return ""
        text, reasoning = text_of(messages[-1].get("content")), messages[-1].get("reasoning_content")
        return text or (f"<think>\n{reasoning}" if reasoning and "<think>" in self.source else "")

    def run(self, messages: Chat, variables: Variables) -> str:
        """What the template itself makes of a chat, which may be less than all of it."""
        from jinja2.exceptions import SecurityError

        if re.fullmatch(r"\s*[\w.-]+\s*", self.source):
            raise VkinferError(
                f"The chat template is only a name, {self.source.strip()[:80]!r}. Give one with --chat-template."
            )
        named = {"bos_token": self._tokenizer.bos, "eos_token": self._tokenizer.eos}
        spellings = {name: self._tokenizer.decode([token]) for name, token in named.items() if token is not None}
        if self._takes_only_parts:
            messages = [_in_parts(message) for message in messages]
        try:
            return self._compiled.render(
                {"tools": None, "documents": None, **spellings, **variables, "messages": list(messages)}
            )
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            reason = " ".join(str(error)[:300].split()).rstrip(".") or type(error).__name__
            kind = VkinferError if isinstance(error, SecurityError) else TemplateRefusal
            raise kind(f"The chat template failed: {reason}. Give another with --chat-template.") from error

    def _prompt(
        self,
        messages: Chat,
        shielded: bool,
        add_generation_prompt: bool,
        /,
        think: bool | None = None,
        continue_last: bool = True,
        **variables: Any,
    ) -> tuple[str, dict[int, str]]:
        """The text, and what its stand-ins stand for."""
        _check_messages(messages)
        variables = self._thinking(think, variables) | {"add_generation_prompt": add_generation_prompt}
        begun = ""
        if add_generation_prompt and continue_last and _can_continue(messages):
            (*earlier, last), begun = messages, self.begun(messages)
            if earlier and (not begun or begun.lstrip().startswith("<think>")):
                messages = earlier
            else:
                messages, variables["add_generation_prompt"] = [*earlier, {**last, "content": _CONTINUED}], False
        chat, settings = self._fitter.fit(messages, variables)
        shield = Shield(f"{self.source}{chat}{settings}{begun}", self._tags) if shielded else None
        text = self._run_shielded(chat, settings, shield) if shield else self.run(chat, settings)
        text = _mend_gemmas_turns(text) if "<|turn>" in self.source else text
        if add_generation_prompt and not variables["add_generation_prompt"]:
            text, found, _ = text.rpartition(_CONTINUED)
            if not found:
                raise VkinferError("This model's chat template can't continue a message. End the chat with the user's.")
            text = re.sub(r"<think>\s*\Z", "<think></think>", text)  # an answer goes on, whatever the template opens
        elif begun:
            text = re.sub(r"<think>\s*(</think>\s*)?\Z", "", text)
        if shield:
            return text + shield.hide(begun, self._tags.foreign_to_replies), shield.originals()
        return text + begun, {}

    def _thinking(self, think: bool | None, variables: dict[str, Any]) -> dict[str, Any]:
        """Templates are told whether to reason, and how much, as near to the wish as they have a level for."""
        if think not in (None, True, False):
            raise VkinferError(f"`think` must be True, False or None, not {think!r}.")
        switch = {} if think is None else dict.fromkeys(_SWITCHES, think)
        variables = switch | ({"reasoning_effort": "none"} if think is False else {}) | variables
        if (effort := variables.get("reasoning_effort")) in EFFORTS:
            variables["reasoning_effort"] = self._fitter.nearest_effort(effort)
        return variables

    def _run_shielded(self, messages: Chat, variables: Variables, shield: Shield) -> str:
        """The template sees as much of the text as is safe: if it made a tag of it, the thorough hiding counts."""
        tags = self._tags

        def hide(message: Message, thorough: bool) -> Message:
            own = tags.foreign_to_replies if message["role"] == "assistant" else tags.all
            return {k: shield.hide(v, tags.all if k == "tool_responses" else own, thorough) for k, v in message.items()}

        def hidden(chat: Chat, thorough: bool) -> tuple[list[Message], Variables]:
            return [hide(message, thorough) for message in chat], shield.hide(variables, tags.all, thorough)

        chat, settings = hidden(messages, thorough=False)
        text = self.run(chat, settings)
        if (guarded := hidden(chat, thorough=True)) == (chat, settings):
            return text
        safe = self.run(*guarded)
        return safe if any(text.count(tag) > safe.count(tag) for tag in tags.all if tag in text) else text

    @cached_property
    def _compiled(self) -> "SandboxedTemplate":
        from vkinfer.text.sandbox import SandboxedTemplate  # imports Jinja, which a raw prompt never needs

        return SandboxedTemplate(self.source)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether it loses a content that is a string, as those of some models that read pictures do."""

        def keeps(message: Message) -> bool:
            with suppress(Exception):
                return _CONTINUED in self._compiled.render({"messages": [message], "bos_token": "", "eos_token": ""})
            return False

        probe = {"role": "user", "content": _CONTINUED}
        return "image" in self.source and not keeps(probe) and keeps(_in_parts(probe))

    @cached_property
    def _tags(self) -> Tags:
        return Tags(self._tokenizer.vocabulary, self.source)


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _can_continue(messages: Chat) -> bool:
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def _mend_gemmas_turns(text: str) -> str:
    """Gemma 4's template closes the model's turn after its text, and then goes on as if that were still open."""
    text = re.sub(r"<turn\|>\n(?=<\|tool_call>|<\|channel>)", "", text)
    return re.sub(r"<turn\|>\n(?!<\|turn>|\Z)", r"\g<0><|turn>model\n", text)


def _check_messages(messages: Chat) -> None:
    if not messages or not all(
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | dict | None)
        for message in messages
    ):
        raise VkinferError('A chat must be a list of one or more messages like {"role": "user", "content": "Hi"}.')
