"""The routes that llama.cpp's server has beside OpenAI's: `/completion`, `/tokenize`, `/detokenize` and `/props`."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field
from starlette.responses import Response

from vkinfer.engine.events import Candidate, Event, Finish, Logprobs, Reply, Text
from vkinfer.engine.generation import Generation
from vkinfer.errors import PromptTooLong
from vkinfer.ops.sample import Sampling
from vkinfer.server.bodies import Alternatives, Body, SamplingBody
from vkinfer.server.dialect import Dialect, Exchange, Json, Route, Stream, json_response, limit_choices, server_sent
from vkinfer.server.dialects.openai import GenerationBody, timings
from vkinfer.server.errors import ApiError
from vkinfer.server.served import ServedModel

MOST_PIECES = 1 << 18
"""Tokens that one request may have spelled out."""
_MOST_TEXTS = 256  # among the ids of one prompt
_RANDOM_SEED = 0xFFFFFFFF  # -1, as llama-server reports it


class _PromptObject(Body):
    prompt_string: str

    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {"multimodal_data": ([],)}


_Prompt = str | _PromptObject | list[int | str]


class _CompletionBody(GenerationBody):
    prompt: str | _PromptObject | list[int] | list[int | _Prompt]
    n_probs: Alternatives = Field(default=0, validation_alias=AliasChoices("n_probs", "logprobs"))
    return_tokens: bool = False
    response_fields: Annotated[list[str], Field(max_length=64)] = Field([])

    HINTS: ClassVar[Collection[str]] = {*GenerationBody.HINTS, "slot_id"}
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {**SamplingBody.UNSUPPORTED, "image_data": ([],)}

    def prompts(self) -> Sequence[Any]:
        """A list is one prompt if it has a token id in it, and otherwise several."""
        if not isinstance(self.prompt, list) or not self.prompt or any(isinstance(part, int) for part in self.prompt):
            return [self.prompt]
        limit_choices(len(self.prompt))
        return self.prompt


class _TokenizeBody(Body):
    model: str = ""
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeBody(Body):
    model: str = ""
    tokens: Annotated[list[int], Field(max_length=MOST_PIECES)]


async def _neutral_prompt(model: ServedModel, prompt: _Prompt) -> str | list[int]:
    """Among ids, a text is tokenized by itself, and brings BOS if it comes first."""
    if not isinstance(prompt, list):
        return prompt if isinstance(prompt, str) else prompt.prompt_string
    if len(prompt) > model.card.ctx:
        raise PromptTooLong(f"The prompt has {len(prompt)} parts, but the context holds {model.card.ctx} tokens.")
    others = [part for part in prompt if not isinstance(part, int)]
    if len(others) > _MOST_TEXTS or not all(isinstance(part, str) for part in others):
        raise ApiError(400, f"Beside token ids, a prompt may have only texts, and {_MOST_TEXTS} at most.", "prompt")
    tokens: list[int] = []
    for index, part in enumerate(prompt):
        tokens += [part] if isinstance(part, int) else await model.tokenize(part, special=True, bos=not index)
    return tokens


@dataclass(frozen=True)
class _Writer:
    body: _CompletionBody
    model: ServedModel
    generations: Sequence[Generation]

    def part(self, index: int, text: str, scored: Sequence[Logprobs]) -> Json:
        part = {"index": index, "content": text, "tokens": [each.chosen.token for each in scored], "stop": False}
        if self.body.n_probs:
            part["completion_probabilities"] = [
                _entry(each.chosen) | {"top_logprobs": [*map(_entry, each.likeliest)]} for each in scored
            ]
        return part

    async def last(self, index: int, text: str, scored: Sequence[Logprobs], finish: Finish) -> Json:
        task, usage = self.generations[index].task, finish.usage
        limits = {"n_predict": task.limit, "n_ctx": self.model.card.ctx, "stop": task.stop}
        result = self.part(index, text, scored) | {
            "stop": True,
            "model": self.model.name,
            "prompt": await asyncio.to_thread(self.model.model.tokenizer.decode, task.prompt),
            "generation_settings": _settings(task.sampling) | limits,
            "stop_type": "limit" if finish.reason == "length" else "word" if finish.stop else "eos",
            "stopping_word": finish.stop or "",
            "truncated": finish.context_full,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": usage.completion_tokens,
            "timings": timings(finish),
        }
        return _only(result, self.body.response_fields) if self.body.response_fields else result

    async def whole(self, batches: AsyncIterator[list[tuple[int, Event]]]) -> Json | list[Json]:
        events = defaultdict(list)
        async for batch in batches:
            for index, event in batch:
                events[index].append(event)
        replies = [Reply.of(events[index]) for index in range(len(events))]
        results = [await self.last(index, each.text, each.logprobs, each.finish) for index, each in enumerate(replies)]
        return results if len(results) > 1 else results[0]

    async def chunks(self, batches: AsyncIterator[list[tuple[int, Event]]]) -> AsyncGenerator[str]:
        """A token's id and log-probabilities wait for its text."""
        scored: dict[int, list[Logprobs]] = defaultdict(list)
        try:
            async for batch in batches:
                text = ""
                for index, event in batch:
                    match event:
                        case Text():
                            text += server_sent(self.part(index, event.text, scored.pop(index, ())))
                        case Logprobs():
                            scored[index].append(event)
                        case Finish():
                            text += server_sent(await self.last(index, "", scored.pop(index, ()), event))
                if text:
                    yield text
        except ApiError as failure:
            yield server_sent(error(failure))


def _entry(candidate: Candidate) -> Json:
    token = candidate.data.decode(errors="backslashreplace")
    return {"id": candidate.token, "token": token, "bytes": list(candidate.data), "logprob": candidate.logprob}


def _settings(sampling: Sampling) -> Json:
    settings = {name: getattr(sampling, name) for name in SamplingBody.model_fields if hasattr(sampling, name)}
    return settings | {"seed": _RANDOM_SEED if sampling.seed is None else sampling.seed}


def _only(result: Json, paths: Sequence[str]) -> Json:
    """The fields with those paths, such as `timings/cache_n`. One that isn't there is left out."""
    chosen = {}
    for path in paths:
        value: Any = result
        for key in path.split("/", 2):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen


async def _completion(exchange: Exchange) -> Response:
    body = await exchange.body(_CompletionBody)
    request = body.request("", logprobs=body.n_probs if body.n_probs or body.return_tokens else None)
    if body.seed == _RANDOM_SEED:
        request = replace(request, sampling=replace(request.sampling, seed=None))
    prompts, model = body.prompts(), await exchange.model(body.model)
    requests = [replace(request, prompt=await _neutral_prompt(model, prompt)) for prompt in prompts]
    batches = await exchange.generate_all(model, requests, body.n)
    writer = _Writer(body, model, exchange.generations)
    return Stream(writer.chunks(batches)) if body.stream else json_response(await writer.whole(batches))


async def _tokenize(exchange: Exchange) -> Response:
    body = await exchange.body(_TokenizeBody)
    model = await exchange.model(body.model)
    tokens = await model.tokenize(body.content, body.parse_special, body.add_special)
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    if len(tokens) > MOST_PIECES:
        raise ApiError(400, f"'with_pieces' takes {MOST_PIECES} tokens at most. Divide the text.", "content")

    def spelled() -> Response:
        spell = model.model.tokenizer.token_bytes
        return json_response({"tokens": [{"id": token, "piece": _piece(spell(token))} for token in tokens]})

    return await asyncio.to_thread(spelled)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


async def _detokenize(exchange: Exchange) -> Response:
    body = await exchange.body(_DetokenizeBody)
    model = await exchange.model(body.model)
    return json_response({"content": await asyncio.to_thread(model.model.tokenizer.decode, body.tokens)})


async def _props(exchange: Exchange) -> Response:
    """Of the first model, unless the query names another. Its name stands in for its path, which is private."""
    models = exchange.models
    card = models.card(exchange.http.query_params.get("model") or models.cards()[0].name)
    props = {
        "default_generation_settings": {"n_ctx": card.ctx, "params": _settings(card.sampling) | {"n_predict": -1}},
        "total_slots": card.parallel,
        "model_alias": card.name,
        "model_path": card.name,
        "chat_template": card.template,
        "modalities": {"vision": card.reads_pictures, "audio": False},
        "build_info": "vkinfer",
        "is_sleeping": card.name not in models.loaded,
    }
    return json_response(props)


def error(failure: ApiError) -> Json:
    kinds = {401: "authentication", 403: "permission", 404: "not_found", 429: "unavailable", 503: "unavailable"}
    kind = kinds.get(failure.status, "invalid_request" if failure.status < 500 else "server")
    kind = "exceed_context_size" if failure.code == "context_length_exceeded" else kind
    return {"error": {"code": failure.status, "message": str(failure), "type": f"{kind}_error"}}


DIALECT = Dialect(
    [
        Route("POST", "/completion", _completion),
        Route("POST", "/tokenize", _tokenize),
        Route("POST", "/detokenize", _detokenize),
        Route("GET", "/props", _props, shows_loaded=True),
    ],
    error,
)
