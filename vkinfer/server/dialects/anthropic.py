"""Anthropic's Messages API, with `count_tokens` and its form of the model list."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from vkinfer.engine import request as neutral
from vkinfer.engine.events import CallArguments, CallEnd, CallStart, Event, Finish, Reasoning, Text, Usage
from vkinfer.pictures.picture import Picture
from vkinfer.server.bodies import Body, Echoed, SamplingBody, Stops, ToolName, Whole, template_settings
from vkinfer.server.cards import Card
from vkinfer.server.dialect import Dialect, Events, Exchange, Json, Route, Stream, gathered, json_response, server_sent
from vkinfer.server.dialects.openai import timings
from vkinfer.server.errors import ApiError
from vkinfer.server.transcript import Transcript, lines, pack_reasoning, picture_from, refuse_media, unpack_reasoning

# Claude Code opens its system prompt with "x-anthropic-billing-header: cc_version=...; cch=...;". That is not meant
# for the model, and since it changes with each request, nothing after it would be found in the prefix cache.
_HEADER_LINE = re.compile(r"^x-[\w-]+-header:(?: *[\w-]+=[^;\s]*;?)+ *\r?\n?", re.MULTILINE | re.IGNORECASE)


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_OR_TEXT = BeforeValidator(_as_blocks)
_BY_TYPE = Field(discriminator="type")
_Parts = list[str | Picture]


class _Text(Echoed):
    type: Literal["text"]
    text: str

    def parts(self) -> _Parts:
        return [self.text]


class _ImageSource(Echoed):
    type: str
    data: str = ""


class _Image(Echoed):
    type: Literal["image"]
    source: _ImageSource

    def parts(self) -> _Parts:
        if self.source.type != "base64":
            raise ApiError(400, "An image's source must be of the type 'base64'. vkinfer fetches nothing.", "messages")
        return [picture_from(self.source.data, "messages")]


class _Citations(Body):
    enabled: Literal[False] = False


class _Source(Echoed):
    type: str
    data: str = ""
    content: Annotated[list[Annotated[_Text | _Image, _BY_TYPE]], _OR_TEXT] = Field([])


class _Document(Echoed):
    type: Literal["document"]
    source: _Source
    title: str = ""
    context: str = ""
    citations: _Citations | None = None

    def parts(self) -> _Parts:
        if self.source.type not in ("text", "content"):
            refuse_media("a document that isn't plain text", "messages")
        inner = (part for block in self.source.content for part in block.parts())
        return [part for part in (self.title, self.context, self.source.data, *inner) if part] or [""]


class _SearchResult(Echoed):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[_Text]
    citations: _Citations | None = None

    def parts(self) -> _Parts:
        return [self.title, self.source, *(block.text for block in self.content)]


class _ToolReference(Echoed):
    """What a client's own search for tools has found. The model is shown all tools, even the deferred ones."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> _Parts:
        return [f"The tool {self.tool_name} is available."]


_Readable = _Text | _Image | _Document | _SearchResult | _ToolReference


class _ToolResult(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[_Readable, _BY_TYPE]], _OR_TEXT] = Field([])
    is_error: bool = False

    def said(self) -> neutral.Content:
        """Templates have no place for `is_error` but the text."""
        content = lines([part for block in self.content for part in block.parts()])
        return neutral.content_of(["Error: " * self.is_error, *([content] if isinstance(content, str) else content)])


class _ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _Thought(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class _Tool(Body):
    HINTS = ("cache_control", "defer_loading", "eager_input_streaming", "allowed_callers")
    type: str = "custom"
    """Any other is one of Anthropic's own tools, which come with no schema."""
    name: ToolName = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = Field([])
    strict: bool = False

    def neutral(self) -> neutral.Tool:
        if not self.name or self.input_schema is None:
            raise ApiError(400, "Each tool needs a 'name' and an 'input_schema'.", "tools")
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return neutral.Tool(self.name, "\n".join([self.description, *examples]), self.input_schema, self.strict)


class _NamedTool(Echoed):
    type: Literal["tool_reference"]
    name: str


class _DefinedTool(Echoed):
    type: Literal["tool_definition"]
    definition: _Tool


class _ToolChange(Echoed):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_NamedTool | _DefinedTool, _BY_TYPE]


class _Format(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Body):
    effort: neutral.Effort | None = None
    format: _Format | None = None


_Block = Annotated[_Readable | _ToolResult | _ToolUse | _Thought | _ToolChange, _BY_TYPE]


class _Message(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], _OR_TEXT] = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _OutputConfig = _OutputConfig()


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    HINTS = ("block_binding",)
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str = "summarized"

    def effort(self) -> neutral.Effort | None:
        """A budget is a target, and templates take targets as levels."""
        if self.budget_tokens is None or self.type == "disabled":
            return None
        return "low" if self.budget_tokens < 4096 else "medium" if self.budget_tokens < 16384 else "high"


class _KeptTurns(Body):
    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: Annotated[int, Field(ge=1)] = 1


class _ContextEdit(Body):
    type: Literal["clear_thinking_20251015"]
    keep: _KeptTurns | Literal["all"] = _KeptTurns()


class _ContextManagement(Body):
    edits: list[_ContextEdit] = Field(default=[])

    def past_turns(self) -> int | None:
        kept = [edit.keep.value for edit in self.edits if edit.keep != "all" and edit.keep.type != "all"]
        return min(kept, default=None)


class _CountBody(SamplingBody):
    model: str = ""
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Annotated[list[_Text], _OR_TEXT] = Field([])
    tools: list[_Tool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # where the format was at first
    context_management: _ContextManagement = _ContextManagement()
    chat_template_kwargs: dict[str, Any] = Field({})
    max_tokens: Annotated[Whole, Field(ge=0)] = 0
    stop_sequences: Stops = Field([])
    stream: bool = False

    HINTS = (
        *SamplingBody.HINTS,
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy"),
        *("fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    )
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.UNSUPPORTED,
        **dict.fromkeys(("container", "compaction", "thread"), ()),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }

    def request(self, ignored: list[str]) -> neutral.Request:
        """What can't reach the model is added to `ignored`."""
        choice, format = self.tool_choice, self.output_config.format or self.output_format
        if (choice.type == "tool") != bool(choice.name):
            raise ApiError(400, "In 'tool_choice', the type 'tool' and a 'name' go together.", "tool_choice")
        efforts = [
            self.thinking.effort(),
            self.output_config.effort,
            *(each.output_config.effort for each in self.messages),
        ]
        think, variables = template_settings(self.chat_template_kwargs)
        chat = neutral.Chat(
            self._transcript(ignored).messages(self.context_management.past_turns()),
            self._tools(ignored),
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            [choice.name] if choice.name else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            think=self.thinking.type != "disabled" if think is None else think,
            effort=next(filter(None, reversed(efforts)), None),
            variables=variables,
        )
        schema = format.definition if format else None
        return neutral.Request(chat, self.max_tokens, self.stop_sequences, sampling=self.sampling(), schema=schema)

    def _transcript(self, ignored: list[str]) -> Transcript:
        transcript = Transcript()
        if system := "\n".join(filter(None, (_HEADER_LINE.sub("", block.text) for block in self.system))):
            transcript.say("system", system)
        last_user = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "next_user_message" and index < last_user:
                continue
            parts: _Parts = []  # they follow the results, since templates want those straight after their calls
            for block in message.content:
                match message.role, block:
                    case "assistant", _Thought():
                        transcript.reason(reasoning := block.thinking or unpack_reasoning(block.signature))
                        ignored += [] if reasoning else [f"messages.{block.type}"]
                    case "assistant", _ToolUse():
                        transcript.call(neutral.Call(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
                    case "user", _ToolResult():
                        transcript.result(block.tool_use_id, block.said())
                    case "system", _ToolChange():
                        pass
                    case _, _Text() | _Image() | _Document() | _SearchResult() | _ToolReference():
                        parts += block.parts()
                    case role, _:
                        raise ApiError(400, f"A {block.type!r} block can't have the role {role!r}.", "messages")
            if parts:
                transcript.say(message.role, lines(parts))
            elif not message.content and message.role == "user":
                raise ApiError(400, f"The user's message at index {index} has no content.", "messages")
        return transcript

    def _tools(self, ignored: list[str]) -> list[neutral.Tool]:
        """As they are after the changes that system messages have made."""
        tools, removed = list(self.tools), {}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, _ToolChange):
                tools += [block.tool.definition] if isinstance(block.tool, _DefinedTool) else []
                name = block.tool.definition.name if isinstance(block.tool, _DefinedTool) else block.tool.name
                removed[name] = block.type == "tool_removal"
        ignored += [f"tools.{tool.type}" for tool in tools if tool.type != "custom"]
        usable = {tool.name: tool.neutral() for tool in tools if tool.type == "custom" and not removed.get(tool.name)}
        return list(usable.values())


class _MessagesBody(_CountBody):
    max_tokens: Annotated[Whole, Field(ge=0)]


class _Writer:
    """Turns a reply's events into those of Anthropic's stream, and puts the message together meanwhile.

    What it yields must be written before it goes on, since it changes those objects later.
    """

    def __init__(self, model: str, prompt_tokens: int, shows_thinking: bool) -> None:
        self.message: Json = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self.message |= {"model": model, "content": [], "stop_reason": None, "stop_sequence": None}
        self.message["usage"] = _usage(Usage(prompt_tokens, 0, 0, 0))
        self._shows_thinking, self._index = shows_thinking, -1
        self._block: Json = {}
        self._texts: list[str] = []

    def push(self, event: Event) -> Iterator[Json]:
        match event:
            case Text():
                if self._block.get("type") != "text":
                    yield from self._open({"type": "text", "text": ""})
                self._texts.append(event.text)
                yield self._delta("text_delta", text=event.text)
            case Reasoning():
                if self._block.get("type") != "thinking":
                    yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
                self._texts.append(event.text)
                if self._shows_thinking:
                    yield self._delta("thinking_delta", thinking=event.text)
            case CallStart():
                yield from self._open({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            case CallArguments():
                self._texts.append(event.text)
                yield self._delta("input_json_delta", partial_json=event.text)
            case CallEnd():
                yield from self._close(event.broken)
            case Finish():
                yield from self._close()
                ending = {"stop_reason": _stop_reason(event), "stop_sequence": event.stop}
                figures = {"usage": _usage(event.usage), "timings": timings(event)}
                self.message |= ending | figures
                yield {"type": "message_delta", "delta": ending, **figures}
                yield {"type": "message_stop"}

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._block, self._texts, self._index = block, [], self._index + 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **content: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **content}}

    def _close(self, broken: bool = False) -> Iterator[Json]:
        block, text, self._block = self._block, "".join(self._texts), {}
        if not block:
            return
        if block["type"] == "thinking":  # clients send back only a block that has a signature
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            block |= {"thinking": shown, "signature": pack_reasoning(hidden)}
            yield self._delta("signature_delta", signature=block["signature"])
        elif block["type"] == "text":
            block["text"] = text
        elif not broken:
            block["input"] = json.loads(text)
        self.message["content"] += [] if broken else [block]
        yield {"type": "content_block_stop", "index": self._index}


def _stop_reason(finish: Finish) -> str:
    if finish.reason == "length":
        return "model_context_window_exceeded" if finish.context_full else "max_tokens"
    return "tool_use" if finish.reason == "tool_calls" else "stop_sequence" if finish.stop else "end_turn"


def _usage(usage: Usage) -> Json:
    """Here the input's tokens don't include the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


async def _messages(exchange: Exchange) -> Response:
    body = await exchange.body(_MessagesBody)
    request, model = await asyncio.to_thread(body.request, exchange.ignored), await exchange.model(body.model)
    events = await exchange.generate(model, request)
    writer = _Writer(model.name, len(exchange.generations[0].prompt), body.thinking.display != "omitted")
    if body.stream:
        return Stream(_stream(writer, events))
    for event in await gathered(events):
        list(writer.push(event))
    return json_response(writer.message)


async def _stream(writer: _Writer, events: Events) -> AsyncGenerator[str]:
    yield server_sent({"type": "message_start", "message": writer.message}, "message_start")
    try:
        async for batch in events:
            if text := "".join(server_sent(each, each["type"]) for event in batch for each in writer.push(event)):
                yield text
    except ApiError as failure:
        yield server_sent(_error(failure), "error")


async def _count_tokens(exchange: Exchange) -> Response:
    body = await exchange.body(_CountBody)
    request, model = await asyncio.to_thread(body.request, exchange.ignored), await exchange.model(body.model)
    return json_response({"input_tokens": len(await model.prompt_tokens(request))})


async def _models(exchange: Exchange) -> Response:
    cards = [_card(card) for card in exchange.catalog.cards()]
    return json_response({"data": cards, "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]})


async def _one_model(exchange: Exchange) -> Response:
    cards = {card.name: card for card in exchange.catalog.cards()}
    if (card := cards.get(exchange.http.path_params["name"])) is None:
        raise ApiError(404, f"This server has only {', '.join(map(repr, cards))}.")
    return json_response(_card(card))


def _card(card: Card) -> Json:
    return {
        "type": "model",
        "id": card.name,
        "display_name": card.name,
        "created_at": datetime.fromtimestamp(card.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card.ctx,
        "max_tokens": card.ctx,
    }


_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _error(failure: ApiError) -> Json:
    kind = _ERRORS.get(failure.status, "invalid_request_error" if failure.status < 500 else "api_error")
    cue = "prompt is too long: " * (failure.code == "context_length_exceeded")  # clients shorten their history on this
    return {"type": "error", "error": {"type": kind, "message": f"{cue}{failure}"}}


DIALECT = Dialect(
    [
        Route("POST", "/messages", _messages),
        Route("POST", "/messages/count_tokens", _count_tokens),
        Route("GET", "/models", _models, header="anthropic-version"),
        Route("GET", "/models/{name:path}", _one_model, header="anthropic-version"),
    ],
    _error,
    lambda failure, *_: server_sent(_error(failure), "error"),
)
