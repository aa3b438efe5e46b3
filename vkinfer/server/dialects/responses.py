"""OpenAI's Responses API, in which a conversation is a list of items: messages, reasoning, calls and their results."""

import asyncio
import json
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, NamedTuple
from weakref import WeakKeyDictionary

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter
from starlette.responses import Response

from vkinfer.engine import request as neutral
from vkinfer.engine.events import CallArguments, CallEnd, CallStart, Candidate, Event, Finish, Logprobs, Reasoning, Text
from vkinfer.pictures.picture import Picture
from vkinfer.server.bodies import Alternatives, Body, Echoed, SamplingBody, ToolName, Whole, template_settings
from vkinfer.server.dialect import Dialect, Events, Exchange, Json, Route, Stream, gathered, json_response, server_sent
from vkinfer.server.dialects.openai import error, timings
from vkinfer.server.errors import ApiError
from vkinfer.server.models import Models
from vkinfer.server.response_store import ResponseStore, Stored
from vkinfer.server.transcript import Transcript, lines, pack_reasoning, picture_from, refuse_media, unpack_reasoning

_MOST_RECALLED_BYTES = 16 << 20  # a short request could refer to one long item a hundred thousand times
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}

_stores: WeakKeyDictionary[Models, dict[str, ResponseStore]] = WeakKeyDictionary()
"""For each server, a store for each API key."""


class _Callable(Body):
    """A tool that the model sees as a function."""

    HINTS = ("defer_loading", "allowed_callers", "output_schema")
    name: ToolName
    description: str = ""


class _Function(_Callable):
    type: Literal["function"]
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False

    def neutral(self) -> neutral.Tool:
        return neutral.Tool(self.name, self.description, self.parameters, self.strict)


class _Search(_Callable):
    """The client's own search for further tools."""

    type: Literal["tool_search"]
    name: ToolName = Field("tool_search", exclude=True)
    execution: Literal["client"]
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})

    def neutral(self) -> neutral.Tool:
        return neutral.Tool(self.name, self.description, self.parameters)


class _InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _Custom(_Callable):
    """It takes free text. Templates know only functions, so it becomes one whose only parameter is that text."""

    type: Literal["custom"]
    format: _InputFormat = _InputFormat()

    def neutral(self) -> neutral.Tool:
        text, grammar = {"type": "string", "description": "The tool's whole input, as plain text."}, self.format
        if grammar.definition and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar.definition:
            text["description"] += f" It must fit this Lark grammar:\n{grammar.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return neutral.Tool(self.name, self.description, schema, strict="pattern" in text)


class _Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[_Function | _Custom, Field(discriminator="type")]]


class _BuiltIn(Body):
    """One of OpenAI's own tools, such as `web_search`. A request doesn't describe it, so the model can't be told."""

    type: Literal["built_in"]
    kind: str


def _marking_built_in(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") in (None, "function", "custom", "namespace", "built_in"):
        return tool
    searches = (tool["type"], tool.get("execution")) == ("tool_search", "client")
    return tool if searches else {"type": "built_in", "kind": tool["type"]}


_Tool = Annotated[
    _Function | _Custom | _Search | _Namespace | _BuiltIn,
    Field(discriminator="type"),
    BeforeValidator(_marking_built_in),
]


class _Toolbox:
    """A request's tools as one flat list of functions, and the way back from a function's name to its tool."""

    def __init__(self, tools: Sequence[_Tool], ignored: list[str]) -> None:
        found: dict[tuple[str, str], _Function | _Custom | _Search] = {}
        about: dict[str, str] = {}
        for tool in tools:
            if isinstance(tool, _BuiltIn):
                ignored.append(f"tools.{tool.kind}")
            elif isinstance(tool, _Namespace):
                found |= {(tool.name, member.name): member for member in tool.tools}
                about[tool.name] = tool.description
            else:
                found["", tool.name] = tool
        self.functions: list[neutral.Tool] = []
        self.tools: dict[str, tuple[str, _Function | _Custom | _Search]] = {}
        """By the name that the model sees, each tool's namespace and the tool."""
        self._names: dict[tuple[str, str], str] = {}
        uses = Counter(name for _, name in found)
        for (namespace, name), member in found.items():
            function = member.neutral()
            if namespace:  # prompts speak of tools by their own names, so only those that clash get longer ones
                heading = f"[{namespace}] {about.pop(namespace, '')}".strip()
                flat = name if uses[name] == 1 else f"{namespace}__{name}"
                function = replace(function, name=flat, description=f"{heading}\n{function.description}")
            if function.name in self.tools:
                raise ApiError(400, f"Two tools would both be called {function.name!r}. Rename one.", "tools")
            if isinstance(member, _Custom) and member.format.definition and not function.strict:
                ignored.append(f"tools.{name}.format")  # it is shown to the model, but not enforced
            self.functions.append(function)
            self.tools[function.name], self._names[namespace, name] = (namespace, member), function.name

    def name(self, namespace: str, name: str) -> str:
        return self._names.get((namespace, name), name)


class _Text(Echoed):
    type: Literal["input_text", "output_text", "text", "refusal", "summary_text", "reasoning_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Image(Echoed):
    type: Literal["input_image"]
    image_url: str = ""


class _Media(Echoed):
    type: Literal["input_file", "input_audio", "input_video"]


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


_Content = Annotated[list[Annotated[_Text | _Image | _Media, Field(discriminator="type")]], BeforeValidator(_as_parts)]


def _spelled(content: _Content) -> str:
    return "\n".join(part.text if isinstance(part, _Text) else refuse_media(part.type, "input") for part in content)


def _said(content: _Content, *opening: str) -> neutral.Content:
    def read(part: _Text | _Image | _Media) -> str | Picture:
        if isinstance(part, _Image):
            return picture_from(part.image_url or refuse_media("an image without 'image_url'", "input"), "input")
        return _spelled([part])

    return lines([*opening, *map(read, content)])


class _Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    id: str = ""
    status: str = ""

    @property
    def is_open(self) -> bool:
        """Whether it is the start of a reply, rather than an earlier reply that was finished."""
        return self.role == "assistant" and (self.status != "completed" if self.status else not self.id)


class _AgentMessage(Echoed):
    """What one of Codex's agents says to another."""

    type: Literal["agent_message"]
    author: str
    content: _Content


class _Thought(Echoed):
    type: Literal["reasoning"]
    content: _Content = Field([])
    summary: _Content = Field([])
    encrypted_content: str = ""


class _Call(Echoed):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = Field(validation_alias=AliasChoices("arguments", "input"))


class _Result(Echoed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Content


class _BuiltInCall(Echoed):
    """Apart from the search for tools, these are from a conversation that began on another server."""

    type: Literal["tool_search_call", "local_shell_call", "shell_call", "apply_patch_call", "web_search_call"]
    call_id: str = Field("", validation_alias=AliasChoices("call_id", "id"))
    arguments: Any = Field({}, validation_alias=AliasChoices("arguments", "action", "operation"))
    status: str = ""


class _BuiltInResult(Echoed):
    type: Literal["local_shell_call_output", "shell_call_output", "apply_patch_call_output"]
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    output: Any = Field(validation_alias=AliasChoices("output", "status"))


class _MoreTools(Echoed):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: list[_Tool]


class _Reference(Echoed):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Item = Annotated[
    _Message | _AgentMessage | _Thought | _Call | _Result | _BuiltInCall | _BuiltInResult | _MoreTools | _Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
_ITEM: TypeAdapter[_Item] = TypeAdapter(_Item)


def _transcribe(item: _Item, transcript: Transcript, toolbox: _Toolbox, ignored: list[str]) -> None:
    match item:
        case _Message():
            transcript.say("system" if item.role == "developer" else item.role, _said(item.content))
        case _AgentMessage():
            transcript.say("user", _said(item.content, f"From {item.author}:"))
        case _Thought():
            text = _spelled(item.content) or unpack_reasoning(item.encrypted_content) or _spelled(item.summary)
            transcript.reason(text)
            ignored += [] if text else ["input.reasoning"]
        case _Call():
            arguments = item.arguments if item.type == "function_call" else _as_text({"input": item.arguments})
            transcript.call(neutral.Call(item.call_id, toolbox.name(item.namespace, item.name), arguments))
        case _Result():
            transcript.result(item.call_id, _said(item.output))
        case _BuiltInCall():
            transcript.call(neutral.Call(item.call_id, item.type.removesuffix("_call"), _as_text(item.arguments)))
            if item.type == "web_search_call":  # no item has its result
                transcript.result(item.call_id, item.status)
        case _BuiltInResult():
            transcript.result(item.call_id, _as_text(item.output))
        case _MoreTools(type="tool_search_output"):
            found = _Toolbox(item.tools, []).tools.values()
            names = [toolbox.name(namespace, tool.name) for namespace, tool in found]
            transcript.result(item.call_id, _as_text({"tools": names}))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _Named(Echoed):
    type: str
    name: str = ""
    namespace: str = ""


class _Choice(_Named):
    mode: Literal["auto", "required"] = "required"
    tools: list[_Named] = Field([])


class _Format(Body):
    HINTS = ("name", "description", "strict")  # it is enforced either way
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")


class _TextOptions(Body):
    format: _Format = _Format(type="text", schema=None)
    verbosity: Literal["low", "medium", "high"] = "medium"

    def json_schema(self) -> Json | None:
        if (self.format.type == "json_schema") != (self.format.definition is not None):
            raise ApiError(400, "The type 'json_schema' and the field 'schema' go together.", "text.format")
        return {"type": "object"} if self.format.type == "json_object" else self.format.definition


class _ReasoningOptions(Body):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {"mode": ("standard",), "experimental": ({},)}
    effort: neutral.Effort | Literal["none"] | None = None
    summary: str | None = Field(default=None, validation_alias=AliasChoices("summary", "generate_summary"))
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _Body(SamplingBody):
    model: str = ""
    input: Annotated[list[_Item], BeforeValidator(_as_items)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] = Field([])
    tool_choice: _Choice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    max_output_tokens: Annotated[Whole, Field(ge=1)] | None = Field(
        None, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    top_logprobs: Alternatives = 0
    include: list[str] = Field([])
    chat_template_kwargs: dict[str, Any] = Field({})
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long is refused either way
    metadata: dict[str, Any] = Field({})
    store: bool = True
    stream: bool = False

    HINTS = (
        *SamplingBody.HINTS,
        *("user", "safety_identifier", "service_tier", "stream_options", "client_metadata", "access_programs"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "storage_routing", "image"),
        *("background_options", "max_tool_calls"),  # the second counts only the calls of built-in tools
    )
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.UNSUPPORTED,
        **dict.fromkeys(("conversation", "prompt", "moderation", "personality"), ()),
        "context_management": ([],),
        "background": (False,),
    }

    def request(self, history: Sequence[_Item | str], ignored: list[str]) -> tuple[neutral.Request, _Toolbox]:
        """A text in the history is an item from the store. What can't reach the model is added to `ignored`."""
        if not (items := [_ITEM.validate_python(json.loads(it)) if isinstance(it, str) else it for it in history]):
            raise ApiError(400, "The request needs an 'input'.", "input")
        added = [tool for item in items if isinstance(item, _MoreTools) for tool in item.tools]
        toolbox, transcript = _Toolbox([*self.tools, *added], ignored), Transcript()
        if system := "\n".join(filter(None, [self.instructions, _VERBOSITY.get(self.text.verbosity)])):
            transcript.say("system", system)
        for item in items:
            _transcribe(item, transcript, toolbox, ignored)
        (think, variables), effort = template_settings(self.chat_template_kwargs), self.reasoning.effort
        chat = neutral.Chat(
            transcript.messages(0 if self.reasoning.context == "current_turn" else None),
            toolbox.functions,
            *self._choice(toolbox),
            parallel_calls=self.parallel_tool_calls,
            think=False if effort == "none" else think,
            effort=None if effort == "none" else effort,
            variables=variables,
            continue_last=isinstance(items[-1], _Message) and items[-1].is_open,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = neutral.Request(
            chat,
            self.max_output_tokens,
            sampling=self.sampling(),
            schema=self.text.json_schema(),
            logprobs=self.top_logprobs if scored else None,
        )
        return request, toolbox

    def _choice(self, toolbox: _Toolbox) -> tuple[Literal["none", "auto", "required"], list[str] | None]:
        if not isinstance(choice := self.tool_choice, _Choice):
            return choice, None
        wanted = choice.tools if choice.type == "allowed_tools" else [choice]
        keys = {(tool.namespace, tool.name or tool.type) for tool in wanted if tool.type != "namespace"}
        namespaces = {tool.name for tool in wanted if tool.type == "namespace"}
        names = [
            name
            for name, (namespace, tool) in toolbox.tools.items()
            if (namespace, tool.name) in keys or ("", name) in keys or namespace in namespaces
        ]
        if not names and choice.mode == "required":
            message = "'tool_choice' asks for a tool that is not in 'tools'. vkinfer has no built-in tools."
            raise ApiError(400, message, "tool_choice")
        return (choice.mode, names) if names else ("none", None)

    def settings(self) -> Json:
        """What a response repeats of its request."""
        names = {"instructions", "previous_response_id", "parallel_tool_calls", "max_output_tokens", "top_logprobs"}
        settings = self.model_dump(include=names | {"temperature", "top_p", "truncation", "metadata", "store"})
        settings |= self.model_dump(include={"text", "reasoning", "tools"}, by_alias=True, exclude_none=True)
        settings["tools"] = [tool for tool in settings["tools"] if tool["type"] != "built_in"]
        choice = self.tool_choice
        return settings | {"tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True)}


class _PartKind(NamedTuple):
    """A kind of text in an item: its type, the item's field for it, and the names of its events."""

    type: str
    field: str
    part_event: str
    text_event: str


_ANSWER = _PartKind("output_text", "content", "content_part", "output_text")
_REASONING = _PartKind("reasoning_text", "content", "content_part", "reasoning_text")
_SUMMARY = _PartKind("summary_text", "summary", "reasoning_summary_part", "reasoning_summary_text")


class _Writer:
    """Turns a reply's events into those of the Responses stream, and puts the response together meanwhile.

    An item is added, gets its deltas and is done before the next begins. What the writer yields must be written before
    it goes on, since it changes those objects later.
    """

    def __init__(self, body: _Body, model: str, toolbox: _Toolbox, keep: Callable[[Json], None]) -> None:
        self.response: Json = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self.response |= {"model": model, "status": "in_progress", "output": [], "background": False, **body.settings()}
        self.response |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        self._toolbox, self._keep, self._numbers = toolbox, keep, count()
        self._packs = "reasoning.encrypted_content" in body.include
        # A client that asks for a summary shows only that, so there the reasoning is its own summary.
        self._reasoning = _SUMMARY if body.reasoning.summary else _REASONING
        self._item: Json = {}
        self._part: Json = {}
        self._texts: list[str] = []
        self._logprobs: list[Json] = []  # those whose text hasn't come yet

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def push(self, event: Event) -> Iterator[Json]:
        match event:
            case Logprobs():
                self._logprobs.append(_scored(event.chosen) | {"top_logprobs": [*map(_scored, event.likeliest)]})
            case Text():
                logprobs, self._logprobs = self._logprobs, []
                if self._item.get("type") != "message":
                    yield from self._open({"type": "message", "id": _new_id("msg"), "role": "assistant", "content": []})
                    yield from self._open_part(_ANSWER, annotations=[], logprobs=[])
                self._part["logprobs"] += logprobs
                yield self._delta(event.text, logprobs=logprobs)
            case Reasoning():
                if self._item.get("type") != "reasoning":
                    yield from self._open({"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": []})
                    yield from self._open_part(self._reasoning)
                yield self._delta(event.text)
            case CallStart():
                yield from self._open_call(event)
            case CallArguments():
                self._texts.append(event.text)
                if self._item["type"] == "function_call":
                    yield self._about_item("function_call_arguments.delta", delta=event.text)
            case CallEnd():
                yield from self._close_call(event.broken)
            case Finish():
                yield from self._finish(event)

    def fail(self, failure: ApiError) -> Iterator[Json]:
        """Codex reads the first of these events, and the SDKs raise an exception on the second."""
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        self.response |= {"status": "failed", "error": {"code": code, "message": str(failure)}}
        yield self._event("failed", response=self.response)
        yield self._event("", code=code, message=str(failure), param=None, **error(failure)) | {"type": "error"}

    def _finish(self, finish: Finish) -> Iterator[Json]:
        status, usage = "incomplete" if finish.reason == "length" else "completed", finish.usage
        yield from self._close_part(status)
        if status == "completed":
            self.response |= {"status": status, "completed_at": int(time.time())}
        else:
            self.response |= {"status": status, "incomplete_details": {"reason": "max_output_tokens"}}
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self.response["timings"] = timings(finish)
        self._keep(self.response)
        yield self._event(status, response=self.response)

    def _open(self, item: Json, announced: bool = True) -> Iterator[Json]:
        yield from self._close_part("completed")
        self._item, self._texts = item | {"status": "in_progress"}, []
        if announced:
            yield self._about_item("output_item.added", item=self._item)

    def _close(self, status: str) -> Iterator[Json]:
        self._item["status"] = status
        yield self._about_item("output_item.done", item=self._item)
        self.response["output"].append(self._item)
        self._item = {}

    def _open_part(self, kind: _PartKind, **fields: Any) -> Iterator[Json]:
        self._kind, self._part = kind, {"type": kind.type, "text": "", **fields}
        yield self._about_part(f"{kind.part_event}.added", part=self._part)

    def _delta(self, text: str, **fields: Any) -> Json:
        self._texts.append(text)
        return self._about_part(f"{self._kind.text_event}.delta", delta=text, **fields)

    def _close_part(self, status: str) -> Iterator[Json]:
        if not self._part:
            return
        part, kind, self._part = self._part, self._kind, {}
        part["text"], self._item[kind.field], fields = "".join(self._texts), [part], {}
        if kind is _ANSWER:
            part["logprobs"], self._logprobs = part["logprobs"] + self._logprobs, []
            fields["logprobs"] = part["logprobs"]
        elif self._packs:
            self._item["encrypted_content"] = pack_reasoning(part["text"])
        yield self._about_part(f"{kind.text_event}.done", text=part["text"], **fields)
        yield self._about_part(f"{kind.part_event}.done", part=part)
        yield from self._close(status)

    def _open_call(self, start: CallStart) -> Iterator[Json]:
        """Only a function's arguments can be passed on as they come. The other calls are held until they are whole."""
        namespace, tool = self._toolbox.tools.get(start.name, ("", None))
        names = {"name": tool.name if tool else start.name} | ({"namespace": namespace} if namespace else {})
        if isinstance(tool, _Search):
            item = {"type": "tool_search_call", "id": _new_id("tsc"), "execution": "client"}
        elif isinstance(tool, _Custom):
            item = {"type": "custom_tool_call", "id": _new_id("ctc"), **names, "input": ""}
        else:
            item = {"type": "function_call", "id": _new_id("fc"), **names, "arguments": ""}
        yield from self._open(item | {"call_id": start.id}, announced=item["type"] == "function_call")

    def _close_call(self, broken: bool) -> Iterator[Json]:
        item, arguments = self._item, "".join(self._texts)
        if item["type"] == "function_call":
            item["arguments"] = arguments
            if not broken:
                yield self._about_item("function_call_arguments.done", name=item["name"], arguments=arguments)
        elif broken:
            self._item = {}
            return
        elif item["type"] == "tool_search_call":
            item["arguments"] = json.loads(arguments)
            yield self._about_item("output_item.added", item=item)
        else:
            yield self._about_item("output_item.added", item=item)
            values = list(json.loads(arguments).values())
            item["input"] = values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
            yield self._about_item("custom_tool_call_input.delta", delta=item["input"])
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        yield from self._close("incomplete" if broken else "completed")

    def _about_part(self, kind: str, **fields: Any) -> Json:
        return self._about_item(kind, **{f"{self._kind.field}_index": 0}, **fields)

    def _about_item(self, kind: str, **fields: Any) -> Json:
        named = {} if "item" in fields else {"item_id": self._item["id"]}
        return self._event(kind, output_index=len(self.response["output"]), **named, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(16)}"


def _scored(candidate: Candidate) -> Json:
    token = candidate.data.decode(errors="backslashreplace")
    return {"token": token, "logprob": candidate.logprob, "bytes": list(candidate.data)}


def _store(exchange: Exchange) -> ResponseStore:
    return _stores.setdefault(exchange.models, defaultdict(ResponseStore))[exchange.http.scope["cache_salt"]]


def _forgotten(id: str, param: str | None = None) -> ApiError:
    message = f"{id[:80]!r} was not found. It was never stored, or has been forgotten. Send the whole conversation."
    if param == "previous_response_id":
        return ApiError(400, message, param, "previous_response_not_found")
    return ApiError(404, message, param)


def _history(body: _Body, store: ResponseStore) -> list[_Item | str]:
    """The whole conversation. The items that come from the store are still JSON text."""
    history: list[_Item | str] = []
    if body.previous_response_id:
        if (previous := store.get(body.previous_response_id)) is None:
            raise _forgotten(body.previous_response_id, "previous_response_id")
        history += [*previous.history, *previous.output.values()]
    for item in body.input:
        if not isinstance(item, _Reference):
            history.append(item)
        elif recalled := store.item(item.id):
            history.append(recalled)
        else:
            raise _forgotten(item.id, "input")
    if sum(len(item) for item in history if isinstance(item, str)) > _MOST_RECALLED_BYTES:
        message = f"The request refers to over {_MOST_RECALLED_BYTES >> 20} MiB of stored items. Shorten it."
        raise ApiError(400, message, "input", "context_length_exceeded")
    return history


def _as_stored(history: list[_Item | str]) -> list[str]:
    return [item if isinstance(item, str) else json.dumps(item.model_dump(exclude_unset=True)) for item in history]


async def _create(exchange: Exchange) -> Response:
    body, store = await exchange.body(_Body), _store(exchange)
    history = _history(body, store)
    request, toolbox = await asyncio.to_thread(body.request, history, exchange.ignored)
    model = await exchange.model(body.model)
    events = await exchange.generate(model, request)
    earlier = await asyncio.to_thread(_as_stored, history) if body.store else []

    def keep(response: Json) -> None:
        if body.store:
            output = {item["id"]: json.dumps(item) for item in response["output"]}
            store.add(response["id"], Stored(json.dumps(response), earlier, output))

    writer = _Writer(body, model.name, toolbox, keep)
    if body.stream:
        return Stream(_stream(writer, events))
    for event in await gathered(events):
        list(writer.push(event))
    return json_response(writer.response)


async def _stream(writer: _Writer, events: Events) -> AsyncGenerator[str]:
    def written(some: Iterator[Json]) -> str:
        return "".join(server_sent(each, each["type"]) for each in some)

    yield written(writer.start())
    try:
        async for batch in events:
            if text := written(each for event in batch for each in writer.push(event)):
                yield text
    except ApiError as failure:
        yield written(writer.fail(failure))


async def _input_tokens(exchange: Exchange) -> Response:
    body = await exchange.body(_Body)
    request, _ = await asyncio.to_thread(body.request, _history(body, _store(exchange)), exchange.ignored)
    tokens = await (await exchange.model(body.model)).prompt_tokens(request)
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})


async def _retrieve(exchange: Exchange) -> Response:
    if (stored := _store(exchange).get(id := exchange.http.path_params["id"])) is None:
        raise _forgotten(id)
    if exchange.http.query_params.get("stream") == "true":
        raise ApiError(400, "A stored response can't be streamed. Leave 'stream' out.", "stream")
    return Response(stored.response, media_type="application/json")


async def _delete(exchange: Exchange) -> Response:
    if (store := _store(exchange)).get(id := exchange.http.path_params["id"]) is None:
        raise _forgotten(id)
    store.remove(id)
    return json_response({"id": id, "object": "response.deleted", "deleted": True})


DIALECT = Dialect(
    [
        Route("POST", "/responses", _create),
        Route("POST", "/responses/input_tokens", _input_tokens),
        Route("GET", "/responses/{id}", _retrieve),
        Route("DELETE", "/responses/{id}", _delete),
    ],
    error,
)
