"""The routes of embedders and rerankers: OpenAI's and Ollama's for embeddings, and the one of Jina and Cohere.

https://platform.openai.com/docs/api-reference/embeddings, https://docs.ollama.com/api/embed
"""

import asyncio
import base64
import json
import time
from collections.abc import Collection, Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field
from starlette.responses import Response

from vkinfer.engine.embedder import Floats, json_rows, scores, vectors
from vkinfer.server.bodies import Body, Echoed, Whole
from vkinfer.server.cards import Task
from vkinfer.server.dialect import Dialect, Exchange, Json, Route, json_response
from vkinfer.server.dialects import ollama, openai
from vkinfer.server.errors import ApiError
from vkinfer.server.served_embedder import ServedEmbedder

MOST_TEXTS = 16384
MOST_VALUES = 1 << 24
"""In the vectors of one reply, which as JSON take about 200 MB."""

_Count = Annotated[Whole, Field(ge=1)]


class _Shared(Body):
    model: str = ""
    truncate: bool = False


class _OpenAiBody(_Shared):
    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None

    HINTS: ClassVar[Collection[str]] = {"user"}
    UNSUPPORTED: ClassVar = {"embd_normalize": (2,), "add_special_tokens": (True,), "normalize": (True,)}


class _OllamaBody(_Shared):
    input: str | list[str] = ""
    dimensions: Annotated[Whole, Field(ge=0)] = 0

    HINTS: ClassVar[Collection[str]] = {"keep_alive", "options"}


class _OlderOllamaBody(_Shared):
    prompt: str = ""

    HINTS: ClassVar[Collection[str]] = _OllamaBody.HINTS


class _Document(Echoed):
    text: str


class _RerankBody(_Shared):
    query: str
    documents: list[str | _Document] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: _Count | None = None
    return_documents: bool = False

    UNSUPPORTED: ClassVar = {"rank_fields": (["text"],), "max_tokens_per_doc": (), "max_chunks_per_doc": (1,)}


async def _embeddings(exchange: Exchange) -> Response:
    body = await exchange.body(_OpenAiBody)
    given = [body.input] if isinstance(body.input, str) else body.input
    if not given:
        raise ApiError(400, "'input' is an empty list. Give at least one text.", "input")
    texts = [each for each in given if isinstance(each, str)]
    lists = [each for each in given if isinstance(each, list)] or [[each for each in given if isinstance(each, int)]]
    model = await _model(exchange, body.model, Task.EMBED, len(texts or lists), body.dimensions)
    rows, tokens = await (model.texts(texts, body.truncate) if texts else model.token_lists(lists, body.truncate))

    def reply() -> Response:
        encoded = (_base64_rows if body.encoding_format == "base64" else json_rows)(vectors(rows, body.dimensions))
        data = (f'{{"object": "embedding", "index": {index}, "embedding": {row}}}' for index, row in enumerate(encoded))
        return _with_list({"object": "list", "model": model.name, "usage": _usage(tokens)}, "data", data)

    return await asyncio.to_thread(reply)


async def _ollama_embed(exchange: Exchange) -> Response:
    """With no input, a request only loads the model."""
    body, began = await exchange.body(_OllamaBody), time.perf_counter_ns()
    texts = body.input if isinstance(body.input, list) else [body.input] * bool(body.input)
    model = await _model(exchange, body.model, Task.EMBED, len(texts), body.dimensions or None)
    head: Json = {"model": body.model or model.name, "load_duration": time.perf_counter_ns() - began}
    rows, head["prompt_eval_count"] = await model.texts(texts, body.truncate)
    head["total_duration"] = time.perf_counter_ns() - began
    return await asyncio.to_thread(_with_list, head, "embeddings", json_rows(vectors(rows, body.dimensions or None)))


async def _older_ollama_embed(exchange: Exchange) -> Response:
    body = await exchange.body(_OlderOllamaBody)
    model = await _model(exchange, body.model, Task.EMBED, 1)
    rows, _ = await model.texts([body.prompt] * bool(body.prompt), body.truncate)
    return json_response({"embedding": vectors(rows).ravel().tolist()})


async def _rerank(exchange: Exchange) -> Response:
    body = await exchange.body(_RerankBody)
    documents = [each if isinstance(each, str) else each.text for each in body.documents]
    model = await _model(exchange, body.model, Task.RERANK, len(documents))
    rows, tokens = await model.texts(documents, body.truncate, body.query)
    ranked = sorted(enumerate(scores(rows).tolist()), key=lambda pair: -pair[1])[: body.top_n]
    results: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranked]
    if body.return_documents:
        results = [result | {"document": {"text": documents[result["index"]]}} for result in results]
    return json_response({"object": "list", "model": model.name, "usage": _usage(tokens), "results": results})


async def _model(
    exchange: Exchange, name: str, task: Task, texts: int, dimensions: int | None = None
) -> ServedEmbedder:
    """The model that a request names, if it is the right kind for it. A wrong one is not loaded."""
    if (card := exchange.models.card(name, task)).task != task:
        able = [repr(other.name) for other in exchange.models.cards() if other.task == task]
        remedy = f"Set 'model' to {' or '.join(able)}." if able else "Name one in `vkinfer serve MODEL...`."
        raise ApiError(400, f"{card.name!r} is {card.task}, and this route needs {task}. {remedy}", "model")
    model = await exchange.model(card.name)
    assert isinstance(model, ServedEmbedder)
    model.model.require(task == Task.RERANK, dimensions)
    if texts > (most := min(MOST_TEXTS, MOST_VALUES // model.model.dimensions)):
        raise ApiError(400, f"The request has {texts:,} texts, and may have {most:,}. Divide it.")
    return model


def _base64_rows(rows: Floats) -> Iterable[str]:
    return (f'"{base64.b64encode(row.astype("<f4").tobytes()).decode()}"' for row in rows)


def _with_list(head: Json, name: str, items: Iterable[str]) -> Response:
    """An object with one more member, a list whose items are JSON already."""
    return Response(f'{json.dumps(head)[:-1]}, "{name}": [{", ".join(items)}]}}', media_type="application/json")


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


DIALECTS = [
    Dialect([Route("POST", "/embeddings", _embeddings), Route("POST", "/rerank", _rerank)], openai.error),
    Dialect(
        [Route("POST", "/api/embed", _ollama_embed), Route("POST", "/api/embeddings", _older_ollama_embed)],
        ollama.error,
    ),
]
