"""OpenAI's chat completions, completions and models, with the parameters that llama-server adds to them."""

import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from starlette.responses import Response

from vkinfer.engine import request as neutral
from vkinfer.engine.events import (
    CallArguments,
    CallStart,
    Candidate,
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Reply,
    Text,
)
from vkinfer.pictures.picture import Picture
from vkinfer.server.bodies import Alternatives, Body, Echoed, SamplingBody, Stops, ToolName, Whole, template_settings
from vkinfer.server.cards import Card
from vkinfer.server.dialect import Dialect, Exchange, Json, Route, Stream, json_response, limit_choices, server_sent
from vkinfer.server.errors import ApiError
from vkinfer.server.transcript import lines, picture_from, refuse_media

_Limit = Annotated[Whole, Field(ge=-1)]  # -1 is no limit
_Bias = Annotated[float, Field(ge=-1e6, le=1e6)] | Literal[False]  # false is llama-server's ban
_BiasPair = Annotated[tuple[int | str, _Bias], Field(strict=False)]


def _as_pairs(biases: Any) -> Any:
    """OpenAI's object as llama-server's list, which unlike a mapping is refused at its first bad item."""
    if not isinstance(biases, dict):
        return biases
    return [(int(key) if key.isdecimal() and len(key) < 20 else key, bias) for key, bias in biases.items()]


def _readable(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") in ("input_audio", "input_video", "file"):
        refuse_media(f"a part of the type {part['type']!r}", "messages")
    return part


def _false_as_none(logprobs: Any) -> Any:
    """Clients that have one setting for chats and completions send a chat's boolean."""
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class _Text(Echoed):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Url(Echoed):
    url: str


class _Image(Echoed):
    """Its `detail` is not read: each model has its own way of scaling a picture."""

    type: Literal["image_url"]
    image_url: _Url | str

    def picture(self) -> Picture:
        return picture_from(self.image_url if isinstance(self.image_url, str) else self.image_url.url, "messages")


class _CalledFunction(Echoed):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Echoed):
    id: str = ""
    function: _CalledFunction

    def neutral(self) -> neutral.Call:
        given = self.function.arguments
        return neutral.Call(self.id, self.function.name, given if isinstance(given, str) else json.dumps(given))


class _Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[_Text | _Image, Field(discriminator="type"), BeforeValidator(_readable)]] | str = ""
    refusal: str = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str = ""
    function_call: None = None  # the older form of a call, which must not be dropped in silence
    audio: None = None  # nor must an earlier spoken reply

    def neutral(self) -> neutral.Message:
        parts = [_Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        content = lines([part.text if isinstance(part, _Text) else part.picture() for part in parts])
        return neutral.Message(
            "system" if self.role == "developer" else self.role,
            content or self.refusal,
            self.reasoning_content or self.reasoning,
            [call.neutral() for call in self.tool_calls],
            self.tool_call_id,
            self.name,
        )


class _Function(Body):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False


class _Tool(Body):
    type: Literal["function"]
    function: _Function


class _AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _JsonSchema(Body):
    HINTS = ("name", "description", "strict")  # it is enforced either way
    definition: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama-server also takes it


class _StreamOptions(Body):
    HINTS = ("include_obfuscation",)
    include_usage: bool = False


class GenerationBody(SamplingBody):
    """What chats and completions have in common, here and in llama-server's own dialect."""

    model: str = ""
    n: Annotated[Whole, Field(ge=1)] = Field(default=1, validation_alias=AliasChoices("n_cmpl", "n"))
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    n_predict: _Limit | None = None
    stop: Stops = Field([])
    ignore_eos: bool = False
    logit_bias: Annotated[list[_BiasPair], BeforeValidator(_as_pairs)] = Field([])
    response_format: _ResponseFormat = _ResponseFormat()
    json_schema: dict[str, Any] | None = None
    grammar: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    HINTS: ClassVar[Collection[str]] = {
        *SamplingBody.HINTS,
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }

    def request(self, prompt: Any, usual_limit: int = -1, **more: Any) -> neutral.Request:
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict, usual_limit)
        limit = next(limit for limit in limits if limit is not None)
        return neutral.Request(
            prompt,
            None if limit < 0 else limit,
            self.stop,
            self.ignore_eos,
            self.sampling(),
            {key: -math.inf if bias is False or bias == -100 else bias for key, bias in self.logit_bias},
            self._schema(),
            self.grammar or None,
            **more,
        )

    def _schema(self) -> Json | None:
        format = self.response_format
        schema = format.json_schema.definition if format.json_schema else format.definition
        if (format.type == "json_schema" and schema is None) or (format.type == "text" and schema is not None):
            raise ApiError(400, "The type 'json_schema' and the field 'json_schema' go together.", "response_format")
        if schema is not None and self.json_schema is not None:
            raise ApiError(400, "There are two schemas. Leave 'json_schema' out.", "json_schema")
        schema = self.json_schema if schema is None else schema
        return {"type": "object"} if format.type == "json_object" and schema is None else schema


class _CompletionBody(GenerationBody):
    prompt: str | list[int] | Annotated[list[str | list[int]], Field(min_length=1)]
    suffix: str = ""
    logprobs: Annotated[Alternatives | None, BeforeValidator(_false_as_none)] = None
    echo: bool = False
    best_of: int | None = None

    def requests(self) -> list[neutral.Request]:
        if self.best_of not in (None, 1, self.n):
            raise ApiError(400, "vkinfer doesn't support 'best_of'. Leave it out.", "best_of", "unsupported_parameter")
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Sequence[Any] = self.prompt if several else [self.prompt]
        limit_choices(len(prompts))
        if self.suffix:
            if self.echo or not all(isinstance(prompt, str) for prompt in prompts):
                raise ApiError(400, "A 'suffix' needs a prompt that is text, and no 'echo'.", "suffix")
            prompts = [neutral.Infill(prompt, self.suffix) for prompt in prompts]
        return [self.request(prompt, 16, logprobs=self.logprobs, echo=self.echo) for prompt in prompts]


class _ChatBody(GenerationBody):
    messages: Annotated[list[_Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[_Tool] = Field([])
    tool_choice: _Tool | _AllowedChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: neutral.Effort | Literal["none"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.UNSUPPORTED,
        **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
        "modalities": ([], ["text"]),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
    }

    def requests(self) -> list[neutral.Request]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        (think, variables), effort = template_settings(self.chat_template_kwargs), self.reasoning_effort
        mode, allowed = self._choice()
        chat = neutral.Chat(
            [message.neutral() for message in self.messages],
            [neutral.Tool(f.name, f.description, f.parameters, f.strict) for f in (t.function for t in self.tools)],
            mode,
            None if allowed is None else [tool.function.name for tool in allowed],
            self.parallel_tool_calls,
            False if effort == "none" else think,
            None if effort == "none" else effort,
            variables,
            self._continues(),
        )
        return [self.request(chat, logprobs=self.top_logprobs if self.logprobs else None)]

    def _choice(self) -> tuple[Literal["none", "auto", "required"], list[_Tool] | None]:
        choice = self.tool_choice
        if isinstance(choice, _AllowedChoice):
            return choice.allowed_tools.mode, choice.allowed_tools.tools
        return ("required", [choice]) if isinstance(choice, _Tool) else (choice, None)

    def _continues(self) -> bool | None:
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues is not None and continues == opens:
            message = "Exactly one of 'continue_final_message' and 'add_generation_prompt' must be true."
            raise ApiError(400, message, "add_generation_prompt")
        if (continues or opens is False) and self.messages[-1].role != "assistant":
            param = "continue_final_message" if continues else "add_generation_prompt"
            raise ApiError(400, f"Only a last message from the assistant can be continued. Leave {param!r} out.", param)
        return continues if opens is None else not opens


class _Choice(ABC):
    """Writes one of a request's replies."""

    ID: str
    WHOLE: str
    CHUNK: str

    def __init__(self, scored: bool) -> None:
        self._scored = scored

    @abstractmethod
    def whole(self, reply: Reply) -> Json: ...

    @abstractmethod
    def delta(self, event: Event) -> Json | None: ...


class _TextChoice(_Choice):
    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def whole(self, reply: Reply) -> Json:
        return {"text": reply.text, "logprobs": self._logprobs(reply.logprobs) if self._scored else None}

    def delta(self, event: Event) -> Json | None:
        logprobs = self._logprobs([event]) if isinstance(event, Logprobs) else None
        return {"text": event.text if isinstance(event, Text) else "", "logprobs": logprobs}

    def _logprobs(self, scored: Sequence[Logprobs]) -> Json:
        offsets, tops = [], []
        for entry in scored:
            offsets.append(self._offset)
            self._offset += sum(byte >> 6 != 2 for byte in entry.chosen.data)  # the characters that begin in it
            top = {_spelled(candidate): candidate.logprob for candidate in (*entry.likeliest, entry.chosen)}
            tops.append(None if entry.chosen.logprob is None else top)
        return {
            "tokens": [_spelled(entry.chosen) for entry in scored],
            "token_logprobs": [entry.chosen.logprob for entry in scored],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class _ChatChoice(_Choice):
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _begun = False

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [self._call(call.id, call.name, call.arguments) for call in reply.calls]
        return {"message": message, "logprobs": self._logprobs(reply.logprobs) if self._scored else None}

    def delta(self, event: Event) -> Json | None:
        delta: Json = {}
        logprobs = None
        match event:
            case Text():
                delta = {"content": event.text}
            case Reasoning():
                delta = {"reasoning_content": event.text}
            case Logprobs():
                logprobs = self._logprobs([event])
            case CallStart():
                delta = {"tool_calls": [{"index": event.index, **self._call(event.id, event.name, "")}]}
            case CallArguments():
                delta = {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}
            case _ if not isinstance(event, Finish):
                return None
        if not self._begun:
            self._begun, delta = True, {"role": "assistant", "content": None if "tool_calls" in delta else ""} | delta
        return {"delta": delta, "logprobs": logprobs}

    def _call(self, id: str, name: str, arguments: str) -> Json:
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _logprobs(self, scored: Sequence[Logprobs]) -> Json:
        def entry(candidate: Candidate) -> Json:
            return {"token": _spelled(candidate), "logprob": candidate.logprob, "bytes": list(candidate.data)}

        return {"content": [entry(each.chosen) | {"top_logprobs": [*map(entry, each.likeliest)]} for each in scored]}


def _spelled(candidate: Candidate) -> str:
    return candidate.data.decode(errors="backslashreplace")


async def _completions(exchange: Exchange) -> Response:
    return await _answer(exchange, await exchange.body(_CompletionBody), _TextChoice)


async def _chat_completions(exchange: Exchange) -> Response:
    return await _answer(exchange, await exchange.body(_ChatBody), _ChatChoice)


async def _answer(exchange: Exchange, body: _CompletionBody | _ChatBody, kind: type[_Choice]) -> Response:
    requests, model = body.requests(), await exchange.model(body.model)
    batches = await exchange.generate_all(model, requests, body.n)
    choices = [kind(request.logprobs is not None) for request in requests for _ in range(body.n)]
    head = {"id": f"{kind.ID}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}
    if body.stream:
        return Stream(_chunks(head | {"object": kind.CHUNK}, choices, batches, body))
    events = defaultdict(list)
    async for batch in batches:
        for index, event in batch:
            events[index].append(event)
    replies = [Reply.of(events[index]) for index in range(len(choices))]
    written = [
        {"index": index, **choice.whole(reply), "finish_reason": reply.finish.reason}
        for index, (choice, reply) in enumerate(zip(choices, replies, strict=True))
    ]
    figures = _figures([reply.finish for reply in replies], body.n)
    return json_response(head | {"object": kind.WHOLE, "choices": written} | figures)


async def _chunks(
    head: Json, choices: list[_Choice], batches: AsyncIterator[list[tuple[int, Event]]], body: GenerationBody
) -> AsyncGenerator[str]:
    opening, finishes = f"data: {json.dumps(head)[:-1]}, ", {}  # written once, since every token has it
    try:
        async for batch in batches:
            text = ""
            for index, event in batch:
                if (delta := choices[index].delta(event)) is None:
                    continue
                delta["index"], delta["finish_reason"], more = index, None, ""
                if isinstance(event, Finish):
                    delta["finish_reason"], finishes[index] = event.reason, event
                    more = f', "timings": {json.dumps(timings(event))}'
                text += f'{opening}"choices": [{json.dumps(delta)}]{more}}}\n\n'
            if len(finishes) == len(choices):
                if body.stream_options.include_usage:
                    figures = _figures([finish for _, finish in sorted(finishes.items())], body.n)
                    text += server_sent(head | {"choices": []} | figures)
                text += "data: [DONE]\n\n"
            if text:
                yield text
    except ApiError as failure:
        yield server_sent(error(failure))


def _figures(finishes: list[Finish], copies: int) -> Json:
    """A prompt counts once, however many replies it got."""
    usages = [finish.usage for finish in finishes]
    prompt = sum(usage.prompt_tokens for usage in usages[::copies])
    completion = sum(usage.completion_tokens for usage in usages)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages[::copies])},
        "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
    }
    return {"usage": usage, "timings": timings(finishes[0])}


def timings(finish: Finish) -> Json:
    """As llama-server gives them."""
    usage, figures = finish.usage, dict[str, float]()
    for name, count, seconds in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, finish.timings.prompt_seconds),
        ("predicted", usage.completion_tokens, finish.timings.generation_seconds),
    ):
        figures[f"{name}_n"], figures[f"{name}_ms"] = count, 1000 * seconds
        figures[f"{name}_per_token_ms"] = 1000 * seconds / count if count else 0
        figures[f"{name}_per_second"] = count / seconds if seconds else 0
    return {"cache_n": usage.cached_tokens} | figures


async def _models(exchange: Exchange) -> Response:
    return json_response({"object": "list", "data": [_card(card) for card in exchange.catalog.cards()]})


async def _one_model(exchange: Exchange) -> Response:
    cards = {card.name: card for card in exchange.catalog.cards()}
    if (card := cards.get(exchange.http.path_params["name"])) is None:
        raise ApiError(404, f"This server has only {', '.join(map(repr, cards))}.", "model", "model_not_found")
    return json_response(_card(card))


def _card(card: Card) -> Json:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "vkinfer",
        "max_model_len": card.ctx,
    }


def error(failure: ApiError) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(failure.status, "invalid_request_error" if failure.status < 500 else "server_error")
    return {"error": {"message": str(failure), "type": kind, "param": failure.param, "code": failure.code}}


DIALECT = Dialect(
    [
        Route("POST", "/chat/completions", _chat_completions),
        Route("POST", "/completions", _completions),
        Route("GET", "/models", _models),
        Route("GET", "/models/{name:path}", _one_model),
    ],
    error,
)
