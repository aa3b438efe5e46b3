"""Ollama's API: chat, generate, and the routes that describe models."""

import hashlib
import json
import re
import time
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, ConfigDict, Field
from starlette.responses import Response

from vkinfer.engine import request as neutral
from vkinfer.engine.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Candidate,
    Finish,
    Logprobs,
    Reasoning,
    Text,
)
from vkinfer.server.bodies import Alternatives, Body, Echoed, SamplingBody, Stops, ToolName, parse
from vkinfer.server.cards import Card, Task
from vkinfer.server.dialect import Dialect, Events, Exchange, Json, Route, Stream, json_response, whole
from vkinfer.server.errors import ApiError
from vkinfer.server.transcript import picture_from

API_VERSION = "0.14.0"
"""Clients compare it with the releases of Ollama that brought the features that they want."""

_NEVER = "2999-12-31T00:00:00Z"
_MOST_CALLS = 256  # of one message that are searched for a result's call
_Unsupported = Mapping[str, tuple[Any, ...]]


class _Options(SamplingBody):
    model_config = ConfigDict(strict=False)  # Ollama takes 40.0 for 40

    num_predict: Annotated[int, Field(ge=-2)] = -1  # both negative values go on until the context is full
    stop: Stops = Field(default=[])

    # How a model is loaded is settled when the server starts, and a prompt is never cut to fit `num_ctx`.
    HINTS: ClassVar[Collection[str]] = {
        *SamplingBody.HINTS,
        *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "draft_num_predict", "numa"),
        *("use_mmap", "use_mlock", "low_vram", "f16_kv", "logits_all", "vocab_only", "embedding_only"),
    }


class _CalledFunction(Echoed):
    name: str
    arguments: dict[str, Any] | str = Field({})


class _Call(Echoed):
    id: str = ""
    function: _CalledFunction


class _Message(Echoed):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: list[str] = Field(default_factory=list)
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_name: str = Field(default="", validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str = ""


class _Function(Body):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False


class _Tool(Body):
    type: Literal["function"] = "function"
    function: _Function


class _Shared(Body):
    model: str = ""
    stream: bool = True
    format: dict[str, Any] | Literal["", "json"] = ""
    options: _Options = _Options.model_validate({})
    think: bool | neutral.Effort | None = None
    keep_alive: float | str = ""
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    HINTS: ClassVar[Collection[str]] = ("truncate", "shift")  # what would need them is refused, or ends with "length"
    UNSUPPORTED: ClassVar[_Unsupported] = {"_debug_render_only": (False,)}

    def chat(self, messages: Sequence[_Message], tools: Sequence[_Tool] = ()) -> neutral.Chat:
        functions = [neutral.Tool(f.name, f.description, f.parameters, f.strict) for f in (t.function for t in tools)]
        think, effort = (True, self.think) if isinstance(self.think, str) else (self.think, None)
        return neutral.Chat(_conversation(messages), functions, think=think, effort=effort)

    def request(self, prompt: neutral.Chat | neutral.Infill | str) -> neutral.Request:
        options = self.options
        return neutral.Request(
            prompt,
            None if options.num_predict < 0 else options.num_predict,
            options.stop,
            sampling=options.sampling(),
            schema=self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class _ChatBody(_Shared):
    messages: list[_Message] = Field([])
    tools: list[_Tool] = Field([])


class _GenerateBody(_Shared):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[str] = Field([])
    context: list[Annotated[int, Field(ge=0, lt=1 << 31)]] = Field([])

    UNSUPPORTED: ClassVar[_Unsupported] = {
        **_Shared.UNSUPPORTED,
        **dict.fromkeys(("width", "height", "steps"), (0,)),
        "template": ("",),
    }

    def messages(self) -> list[_Message]:
        earlier = from_context(self.context) if self.context else []
        if self.system:
            earlier = [_Message(role="system", content=self.system), *(m for m in earlier if m.role != "system")]
        return [*earlier, _Message(role="user", content=self.prompt, images=self.images)]


class _ShowBody(Body):
    model: str = Field(default="", validation_alias=AliasChoices("model", "name"))

    HINTS: ClassVar[Collection[str]] = ("name",)


def _conversation(messages: Sequence[_Message]) -> list[neutral.Message]:
    """Ollama's calls need no ids, but templates pair results with calls by them. So a result gets its call's."""
    conversation: list[neutral.Message] = []
    unanswered: dict[str, str] = {}  # the names of the last calls, by their ids
    for position, message in enumerate(messages):
        content = neutral.content_of([*(picture_from(data, "images") for data in message.images), message.content])
        calls, id, name = [], message.tool_call_id, message.tool_name if message.role == "tool" else ""
        for index, call in enumerate(message.tool_calls):
            given = call.function.arguments
            arguments = given if isinstance(given, str) else json.dumps(given)
            calls.append(neutral.Call(call.id or f"c{position:05}{index:03}", call.function.name, arguments))
        if message.role == "tool":
            id = id or next((id for id, called in unanswered.items() if name in ("", called)), "")
            name = unanswered.pop(id, name)
        elif calls:
            unanswered = {call.id: call.name for call in calls[:_MOST_CALLS]}
        conversation.append(neutral.Message(message.role, content, message.thinking, calls, id, name))
    return conversation


def _as_context(messages: Sequence[_Message]) -> list[int]:
    """Clients only hand `context` back, so it holds the messages themselves, as JSON with four bytes to a number."""
    text = json.dumps({"messages": [{"role": message.role, "content": message.content} for message in messages]})
    return list(map(int, np.frombuffer((text + " " * (-len(text) % 4)).encode(), "<i4")))


def from_context(context: list[int]) -> list[_Message]:
    try:
        return parse(_ChatBody, np.array(context, "<i4").tobytes())[0].messages
    except ApiError:
        raise ApiError(400, "This 'context' is not from a reply of vkinfer's. Leave it out.", "context") from None


@dataclass(frozen=True)
class _Writer:
    """Writes one reply, whole or as lines of JSON."""

    name: str
    is_chat: bool
    began: float
    load_seconds: float = 0
    history: Sequence[_Message] = ()
    """What the reply's `context` goes on from, if it has one."""

    def part(self, text: str = "", thinking: str = "", calls: Sequence[Json] = (), **more: Any) -> Json:
        said: Json = {"role": "assistant", "content": text} if self.is_chat else {"response": text}
        if thinking:
            said["thinking"] = thinking
        if calls:
            said["tool_calls"] = calls
        body = {"message": said} if self.is_chat else said
        return {"model": self.name, "created_at": _date(time.time()), **body, "done": False, **more}

    def ending(self, finish: Finish, answer: str) -> Json:
        seconds = {
            "total_duration": time.perf_counter() - self.began,
            "load_duration": self.load_seconds,
            "prompt_eval_duration": finish.timings.prompt_seconds,
            "eval_duration": finish.timings.generation_seconds,
        }
        cut = finish.reason == "length" and not finish.only_broken  # here a broken call has only ever been text
        ending: Json = {"done": True, "done_reason": "length" if cut else "stop"}
        ending |= {name: max(round(value * 1e9), 1) for name, value in seconds.items()}  # clients divide by them
        ending |= {"prompt_eval_count": finish.usage.prompt_tokens, "eval_count": finish.usage.completion_tokens}
        if self.history:
            ending["context"] = _as_context([*self.history, _Message(role="assistant", content=answer)])
        return ending

    async def whole(self, events: Events) -> Json:
        reply = await whole(events)
        calls = [_call(index, call.id, call.name, call.arguments) for index, call in enumerate(reply.calls)]
        more = _logprobs(reply.logprobs) | self.ending(reply.finish, reply.text)
        return self.part(reply.text, reply.reasoning, calls, **more)

    async def lines(self, events: Events) -> AsyncGenerator[str]:
        """A call comes whole, since its arguments are an object. Log-probabilities wait for the next line."""
        answer, arguments = [], ""
        scored: list[Logprobs] = []
        try:
            async for batch in events:
                text = ""
                for event in batch:
                    part = None
                    match event:
                        case Text():
                            answer.append(event.text)
                            part = self.part(event.text)
                        case Reasoning():
                            part = self.part(thinking=event.text)
                        case Logprobs():
                            scored.append(event)
                        case CallStart():
                            start, arguments = event, ""
                        case CallArguments():
                            arguments += event.text
                        case CallEnd(broken=False):
                            part = self.part(calls=[_call(start.index, start.id, start.name, arguments)])
                        case Finish():
                            part = self.part(**self.ending(event, "".join(answer)))
                    if part:
                        text, scored = text + _line(part | _logprobs(scored) if scored else part), []
                if text:
                    yield text
        except ApiError as failure:
            yield _line(error(failure))


def _call(index: int, id: str, name: str, arguments: str) -> Json:
    return {"id": id, "function": {"index": index, "name": name, "arguments": json.loads(arguments)}}


def _logprobs(scored: Sequence[Logprobs]) -> Json:
    def entry(candidate: Candidate) -> Json:
        token = candidate.data.decode(errors="backslashreplace")
        return {"token": token, "logprob": candidate.logprob, "bytes": list(candidate.data)}

    entries = [entry(each.chosen) | {"top_logprobs": [*map(entry, each.likeliest)]} for each in scored]
    return {"logprobs": entries} if entries else {}


def _line(data: Json) -> str:
    return json.dumps(data) + "\n"


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


async def _chat(exchange: Exchange) -> Response:
    body = await exchange.body(_ChatBody)
    return await _answer(exchange, body, body.chat(body.messages, body.tools) if body.messages else "")


async def _generate(exchange: Exchange) -> Response:
    body = await exchange.body(_GenerateBody)
    if not (body.prompt or body.suffix or body.images):
        return await _answer(exchange, body, "")
    if not (body.raw or body.suffix) and exchange.models.card(body.model).template:
        messages = body.messages()
        history = () if body.images else messages  # a picture is too large for a `context`, so the reply has none
        return await _answer(exchange, body, body.chat(messages), history)
    if param := next((name for name in ("system", "context", "think", "images") if getattr(body, name)), None):
        cause = "'raw' is set" if body.raw else "there is a 'suffix'" if body.suffix else "this model has none"
        raise ApiError(400, f"{param!r} needs the chat template, but {cause}. Leave it out.", param)
    return await _answer(exchange, body, neutral.Infill(body.prompt, body.suffix) if body.suffix else body.prompt)


async def _answer(
    exchange: Exchange, body: _Shared, prompt: neutral.Chat | neutral.Infill | str, history: Sequence[_Message] = ()
) -> Response:
    """With no prompt, a request only loads the model, or unloads it if `keep_alive` is 0."""
    name = body.model or exchange.models.card(body.model).name
    writer = _Writer(name, isinstance(body, _ChatBody), time.perf_counter(), history=history)
    if not prompt and re.fullmatch(r"0+(\.0+)?[a-z]*", str(body.keep_alive)):
        await exchange.models.unload(name)
        return json_response(writer.part(done=True, done_reason="unload"))
    model = await exchange.model(name)
    if not prompt:
        return json_response(writer.part(done=True, done_reason="load"))
    writer = replace(writer, load_seconds=time.perf_counter() - writer.began)
    events = await exchange.generate(model, body.request(prompt))
    if body.stream:
        return Stream(writer.lines(events), "application/x-ndjson")
    return json_response(await writer.whole(events))


async def _tags(exchange: Exchange) -> Response:
    return json_response({"models": [_listed(card) for card in exchange.catalog.cards()]})


async def _ps(exchange: Exchange) -> Response:
    running = []
    for card in exchange.models.cards():
        if served := exchange.models.loaded.get(card.name):
            plan = served.model.plan
            size = plan.weights + plan.context + plan.working
            sizes = {"size": size + plan.hosted.total(), "size_vram": size}
            running.append(_listed(card) | sizes | {"context_length": card.ctx, "expires_at": _NEVER})
    return json_response({"models": running})


async def _show(exchange: Exchange) -> Response:
    card = exchange.models.card((await exchange.body(_ShowBody)).model)
    settings = {name: getattr(card.sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    settings |= {"repeat_penalty": card.sampling.repeat_penalty, "num_ctx": card.ctx}
    # Clients size their prompts by the second, so it is the context that is served and not the one that was trained.
    known = {"general.parameter_count": card.parameters, f"{card.architecture}.context_length": card.ctx}
    shown = {
        "modified_at": _date(card.created),
        "license": card.metadata.get("general.license", ""),
        "modelfile": "",
        "template": card.template,
        "parameters": "\n".join(f"{name} {value}" for name, value in settings.items()),
        "details": _details(card),
        "model_info": {**card.metadata, **known},
        "capabilities": _capabilities(card),
    }
    return json_response(shown)


def _listed(card: Card) -> Json:
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": _date(card.created),
        "size": card.size,
        # It tells models apart. A digest of the weights would cost reading them all.
        "digest": hashlib.sha256(json.dumps([card.name, card.size, card.created]).encode()).hexdigest(),
        "details": _details(card),
        "capabilities": _capabilities(card),
    }


def _details(card: Card) -> Json:
    count = card.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": card.quantization,
    }


def _capabilities(card: Card) -> list[str]:
    if card.task != Task.GENERATE:
        return ["embedding" if card.task == Task.EMBED else "reranking"]
    able = {"completion": True, "tools": bool(card.template), "thinking": card.reasons, "insert": card.fills_in}
    able["vision"] = card.reads_pictures
    return [name for name, has in able.items() if has]


async def _version(exchange: Exchange) -> Response:
    return json_response({"version": API_VERSION})


async def _refuse_change(exchange: Exchange) -> Response:
    raise ApiError(501, "A request can't add, change or remove a model. Name yours in `vkinfer serve MODEL...`.")


def error(failure: ApiError) -> Json:
    return {"error": str(failure)}


DIALECT = Dialect(
    [
        Route("POST", "/api/chat", _chat),
        Route("POST", "/api/generate", _generate),
        Route("GET", "/api/tags", _tags),
        Route("POST", "/api/show", _show),
        Route("GET", "/api/ps", _ps, shows_loaded=True),
        Route("GET", "/api/version", _version),
        *(Route("POST", f"/api/{name}", _refuse_change, listed=False) for name in ("pull", "push", "create", "copy")),
        Route("POST", "/api/blobs/{digest}", _refuse_change, listed=False),
        Route("DELETE", "/api/delete", _refuse_change, listed=False),
    ],
    error,
    lambda failure, *_: _line(error(failure)),
)
