"""The part of a request's work that needs no device: from its text to token ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from vkinfer.engine.checkpoints import chat_checkpoints
from vkinfer.engine.picture_prompts import NO_PROJECTOR, PictureChat, pictures_in, without_pictures
from vkinfer.engine.request import Chat, Infill, Message, Request
from vkinfer.errors import PromptTooLong, VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.pictures.views import Cutter, Span
from vkinfer.text.infill import infill_prompt
from vkinfer.text.template import ChatTemplate
from vkinfer.text.tokenizer import Tokenizer
from vkinfer.text.tool_calls import Tools
from vkinfer.text.tool_formats import FORCED, call_format

if TYPE_CHECKING:
    from vkinfer.text.constraint import Constraint

_MOST_CHARACTERS = 32  # for each token of the context; prose has about 4
_SLICE = 2048


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    checkpoints: frozenset[int] = frozenset()
    """Positions at which a later prompt may well part from this one."""
    tools: Tools | None = None
    begun: str = ""
    """The start of the assistant's message, if it ends with one that is to be continued."""
    constraint: "Constraint | None" = None
    biases: Mapping[int, float] = field(default_factory=dict)
    echo: str | None = None
    pictures: tuple[Span, ...] = ()


@dataclass
class Prompter:
    """Makes one model's prompts."""

    metadata: Metadata
    template_source: str | None
    """Jinja source to use in place of the file's."""
    ctx: int
    keeps_snapshots: bool
    """Whether the model has layers that can't go back, and so needs checkpoints."""
    cutter: Cutter | str = NO_PROJECTOR
    """How the model takes a picture, or why it takes none."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return ChatTemplate.from_metadata(self.metadata, self.tokenizer, self.template_source)

    def __reduce__(self) -> tuple[Any, ...]:
        """Says how the prompter is pickled.

        Another process gets the metadata, decoded, and builds the rest for itself.
        """
        metadata = Metadata(dict(self.metadata.items()))
        return Prompter, (metadata, self.template_source, self.ctx, self.keeps_snapshots, self.cutter)

    def warm_up(self) -> None:
        """Build now what the first request would have to."""
        self.tokenizer.encode("Hello")
        with suppress(VkinferError):
            self.chat_tokens(Chat([Message("user", "Hello")]))

    def prompt(self, request: Request) -> Prompt:
        prompt, echo = self._prompt(request), None
        if request.echo:
            known = (token for token in prompt.tokens[: self.ctx] if 0 <= token < self.tokenizer.size)
            echo = request.prompt if isinstance(request.prompt, str) else self.tokenizer.decode(known)
        biases: dict[int, float] = {}
        for key, bias in request.logit_bias.items():
            for token in dict.fromkeys(self.tokenizer.encode(key, special=True)) if isinstance(key, str) else [key]:
                biases[token] = biases.get(token, 0) + bias
        return replace(prompt, constraint=_constraint(request, prompt.tools), biases=biases, echo=echo)

    def _prompt(self, request: Request) -> Prompt:
        match request.prompt:
            case Chat() as chat:
                if chat.tool_choice == "required" or request.schema is not None or request.grammar is not None:
                    if chat.continue_last:
                        raise VkinferError(
                            "A reply that must be a call, or fit a schema or a grammar, can't continue a message. "
                            "Ask for a new turn."
                        )
                    chat = replace(chat, continue_last=False)
                return self._chat(chat, self.keeps_snapshots)
            case Infill(prefix, suffix):
                self.refuse_far_too_long(prefix + suffix, "The prompt")
                return Prompt(infill_prompt(self.metadata, self.tokenizer, prefix, suffix))
            case str(text):
                self.refuse_far_too_long(text, "The prompt")
                return Prompt(self.tokenizer.encode_prompt(text))
            case tokens:
                return Prompt(tokens)

    @staticmethod
    def has_work_beside_ids(request: Request) -> bool:
        """Whether `prompt` would have anything to do for a request whose prompt is token ids."""
        return bool(request.echo or request.logit_bias or request.grammar or request.schema is not None)

    def chat_tokens(self, chat: Chat) -> list[int]:
        """The token ids of a chat, without the work of finding checkpoints."""
        return list(self._chat(chat, with_checkpoints=False).tokens)

    def tokenize(self, text: str, special: bool, bos: bool) -> list[int]:
        return (self.tokenizer.encode_prompt("") if bos else []) + self.tokenizer.encode(text, special)

    def refuse_far_too_long(self, text: str, origin: str) -> None:
        """Refuses a text that is far too long for the context.

        It stops early, since tokenizing all could take a minute.
        """
        if not self._is_long(text):
            return
        most_characters, count = max(_MOST_CHARACTERS * self.ctx, 1 << 18), 0
        for slices, start in enumerate(range(0, len(text), _SLICE), 1):
            count += len(self.tokenizer.encode(text[start : start + _SLICE], special=True))
            if count > self.ctx + 16 * slices or len(text) > most_characters:  # a cut may break a token into several
                estimate = count * len(text) // min(slices * _SLICE, len(text))
                size = f"about {estimate} tokens" if estimate > self.ctx else f"over {most_characters} characters"
                raise PromptTooLong(
                    f"{origin} has {size}, but the context holds {self.ctx} tokens. Shorten it, or raise --ctx."
                )

    def require_cutter(self) -> Cutter:
        if isinstance(self.cutter, str):
            raise VkinferError(self.cutter)
        return self.cutter

    def _is_long(self, text: str) -> bool:
        return len(text) > max(6 * self.ctx, 1 << 14)

    def _chat(self, chat: Chat, with_checkpoints: bool) -> Prompt:
        if self.template is None:
            raise VkinferError("This model has no chat template. Give it one with --chat-template.")
        listed = chat.variables.get("tools") or []
        if not (isinstance(listed, list | tuple) and all(isinstance(tool, Mapping) for tool in listed)):
            raise VkinferError("The template's variable 'tools' must be a list of objects. Leave it out.")
        messages = [_for_template(each) if isinstance(each, Message) else each for each in chat.messages or ()]
        think = True if chat.think is None and chat.effort else chat.think
        options = {**chat.variables, "continue_last": chat.continue_last is not False}
        options |= {} if think is None else {"think": think}
        options |= {"reasoning_effort": chat.effort} if chat.effort else {}
        if tools := _tools(chat, self.template.for_tools.source):
            described = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in chat.tools)
            options["tools"] = [{"type": "function", "function": function} for function in described]
        has_pictures = any(pictures_in(messages))
        texts = without_pictures(messages) if has_pictures else messages
        if self._is_long(f"{texts}{options}"):  # the template may leave much out, such as earlier reasoning
            self.refuse_far_too_long(self.template.render(texts, **options), "The chat")
        pictured = None
        if has_pictures:
            pictured = PictureChat.of(messages, self.template, self.tokenizer, self.require_cutter(), self.ctx)
        encode = partial((pictured or self.template).encode, **options)
        tokens, spans = encode(messages), pictured.spans if pictured else ()
        wanted = with_checkpoints and len(tokens) < self.ctx
        checkpoints = frozenset(chat_checkpoints(tokens, messages, encode) if wanted else ())
        begun = self.template.begun(texts) if options["continue_last"] else ""
        return Prompt(tokens, checkpoints, tools, begun, pictures=spans)


def _for_template(message: Message) -> Mapping[str, Any]:
    """A message as a chat template takes it. Templates test for keys, so an empty one is left out."""
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in message.calls]
    optional = {
        "name": message.name,
        "tool_call_id": message.call_id,
        "tool_calls": calls,
        "reasoning_content": message.reasoning,
    }
    content: Any = message.content
    if not isinstance(content, str):
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def _tools(chat: Chat, template: str) -> Tools | None:
    if chat.tool_choice == "none" or (chat.tool_choice == "auto" and not chat.tools):
        return None
    offered = [tool for tool in chat.tools if chat.callable is None or tool.name in chat.callable]
    if not offered or not {tool.name for tool in offered}.issuperset(chat.callable or ()):
        raise VkinferError("'tool_choice' asks for a function that is not in 'tools'.")
    return Tools(
        FORCED if chat.tool_choice == "required" else call_format(template),
        {tool.name: tool.parameters for tool in offered},
        only_one=not chat.parallel_calls,
        strict={tool.name for tool in offered if tool.strict},
        no_others=len(offered) < len(chat.tools),
    )


def _constraint(request: Request, tools: Tools | None) -> "Constraint | None":
    if request.schema is None and request.grammar is None and not (tools and tools.need_grammar):
        return None
    from vkinfer.text.constraint import constrain  # imports llguidance, which most requests never need

    return constrain(request.schema, request.grammar, tools)
