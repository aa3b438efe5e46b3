"""A request to the Responses API: its items and settings, and the neutral request that they make."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter

from vkinfer.engine import request as neutral
from vkinfer.pictures.picture import Picture
from vkinfer.server.bodies import Alternatives, Body, Echoed, SamplingBody, Whole, template_settings
from vkinfer.server.dialect import Json
from vkinfer.server.dialects.responses.tools import OfferedTool, Toolbox
from vkinfer.server.errors import ApiError
from vkinfer.server.transcript import Transcript, lines, picture_from, refuse_media, unpack_reasoning

_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}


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
    tools: list[OfferedTool]


class Reference(Echoed):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    _Message | _AgentMessage | _Thought | _Call | _Result | _BuiltInCall | _BuiltInResult | _MoreTools | Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


def _transcribe(item: Item, transcript: Transcript, toolbox: Toolbox, ignored: list[str]) -> None:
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
            found = Toolbox(item.tools, []).tools.values()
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


class ResponsesBody(SamplingBody):
    model: str = ""
    input: Annotated[list[Item], BeforeValidator(_as_items)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[OfferedTool] = Field([])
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

    def request(self, history: Sequence[Item | str], ignored: list[str]) -> tuple[neutral.Request, Toolbox]:
        """A text in the history is an item from the store. What can't reach the model is added to `ignored`."""
        if not (items := [_ITEM.validate_python(json.loads(it)) if isinstance(it, str) else it for it in history]):
            raise ApiError(400, "The request needs an 'input'.", "input")
        added = [tool for item in items if isinstance(item, _MoreTools) for tool in item.tools]
        toolbox, transcript = Toolbox([*self.tools, *added], ignored), Transcript()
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

    def _choice(self, toolbox: Toolbox) -> tuple[Literal["none", "auto", "required"], list[str] | None]:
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
