"""What a request may say. A parameter that can't be honoured is allowed only with the value that asks for nothing."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vkinfer.server.errors import ApiError

MOST_LOGPROBS = 20

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
_Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class _Echoed(_Object):
    """Clients send back the messages that they got, with whatever their own library has added."""

    model_config = ConfigDict(extra="ignore")


class _Text(_Echoed):
    type: Literal["text"]
    text: str


class _CalledFunction(_Echoed):
    name: str
    arguments: str


class _Call(_Echoed):
    id: str = ""
    function: _CalledFunction


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Text] | str = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[_Call] = []
    tool_call_id: str = ""


class _Function(_Object):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


class _JsonSchema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # it is enforced either way
    definition: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _TemplateOptions(_Object):
    enable_thinking: bool | None = None


class Request(_Object):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=16)] | _Stop = []
    response_format: _ResponseFormat = _ResponseFormat()
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    # Labels, which ask nothing of the reply. There is one model, and it answers to any name.
    model: str = ""
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, str] = {}

    n: Literal[1] = 1
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise _explained(error) from None


class CompletionRequest(Request):
    prompt: str | list[int] | Annotated[list[str | list[int]], Field(min_length=1, max_length=1)]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: _Alternatives | None = None

    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: list[_Tool] = []
    tool_choice: _Tool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()

    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []


def _explained(error: ValidationError) -> ApiError:
    """A union reports on each of its types. The one that got deepest into the value is the one that was meant."""
    first, *_ = faults = error.errors(include_input=False, include_url=False)
    fault = max((fault for fault in faults if fault["loc"][:1] == first["loc"][:1]), key=lambda f: len(f["loc"]))
    unknown = fault["type"] == "extra_forbidden"
    steps = [str(step) for step in fault["loc"][:-1] if isinstance(step, int) or _is_field(step)]
    steps += [str(step)[:80] for step in fault["loc"][-1:] if unknown or isinstance(step, int) or _is_field(step)]
    if not (param := ".".join(steps)):
        return ApiError(400, f"The body must be a JSON object in UTF-8. {fault['msg']}.")
    if unknown or param == "logit_bias":
        return ApiError(400, f"vkinfer doesn't support {param!r}. Leave it out.", param, "unsupported_parameter")
    return ApiError(400, f"vkinfer can't take this {param!r}. {fault['msg']}.", param, "invalid_value")


def _is_field(step: str) -> bool:
    """Rather than pydantic's name for one type of a union."""
    return step.isidentifier() and step.islower() and step not in ("str", "int")
