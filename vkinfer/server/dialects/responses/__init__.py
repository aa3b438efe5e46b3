"""OpenAI's Responses API, in which a conversation is a list of items: messages, reasoning, calls and their results."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator
from itertools import count

from starlette.responses import Response

from vkinfer.server.dialect import Dialect, Events, Exchange, Json, Route, Stream, gathered, json_response, server_sent
from vkinfer.server.dialects.openai import error
from vkinfer.server.dialects.responses.request import Item, Reference, ResponsesBody
from vkinfer.server.dialects.responses.writer import Writer, failure_events
from vkinfer.server.errors import ApiError
from vkinfer.server.response_store import ResponseStore, Stored

_MOST_RECALLED_BYTES = 16 << 20  # a short request could refer to one long item a hundred thousand times


def _store(exchange: Exchange) -> ResponseStore:
    store: ResponseStore = exchange.http.scope["responses"]
    return store


def _forgotten(id: str, param: str | None = None) -> ApiError:
    message = f"{id[:80]!r} was not found. It was never stored, or has been forgotten. Send the whole conversation."
    if param == "previous_response_id":
        return ApiError(400, message, param, "previous_response_not_found")
    return ApiError(404, message, param)


def _history(body: ResponsesBody, store: ResponseStore) -> list[Item | str]:
    """The whole conversation. The items that come from the store are still JSON text."""
    history: list[Item | str] = []
    if body.previous_response_id:
        if (previous := store.get(body.previous_response_id)) is None:
            raise _forgotten(body.previous_response_id, "previous_response_id")
        history += [*previous.history, *previous.output.values()]
    for item in body.input:
        if not isinstance(item, Reference):
            history.append(item)
        elif recalled := store.item(item.id):
            history.append(recalled)
        else:
            raise _forgotten(item.id, "input")
    if sum(len(item) for item in history if isinstance(item, str)) > _MOST_RECALLED_BYTES:
        message = f"The request refers to over {_MOST_RECALLED_BYTES >> 20} MiB of stored items. Shorten it."
        raise ApiError(400, message, "input", "context_length_exceeded")
    return history


def _as_stored(history: list[Item | str]) -> list[str]:
    return [item if isinstance(item, str) else json.dumps(item.model_dump(exclude_unset=True)) for item in history]


async def _create(exchange: Exchange) -> Response:
    body, store = await exchange.body(ResponsesBody), _store(exchange)
    history = _history(body, store)
    request, toolbox = await asyncio.to_thread(body.request, history, exchange.ignored)
    model = await exchange.model(body.model)
    events = await exchange.generate(model, request)
    earlier = await asyncio.to_thread(_as_stored, history) if body.store else []

    def keep(response: Json) -> None:
        if body.store:
            output = {item["id"]: json.dumps(item) for item in response["output"]}
            store.add(response["id"], Stored(json.dumps(response), earlier, output))

    writer = Writer(body, model.name, toolbox, keep)
    if body.stream:
        return Stream(_stream(writer, events))
    for event in await gathered(events):
        list(writer.push(event))
    return json_response(writer.response)


async def _stream(writer: Writer, events: Events) -> AsyncGenerator[str]:
    yield _written(writer.start())
    try:
        async for batch in events:
            if text := _written(each for event in batch for each in writer.push(event)):
                yield text
    except ApiError as failure:
        yield _written(writer.fail(failure))


def _last_words(failure: ApiError, first: bytes, latest: bytes) -> str:
    """The first event has the response, and the latest tells how to number those that follow."""
    created, last = (
        json.loads(line.removeprefix(b"data: ")) for line in (first.split(b"\n")[1], latest.split(b"\n")[-3])
    )
    return _written(failure_events(created["response"], count(last["sequence_number"] + 1), failure))


def _written(events: Iterator[Json]) -> str:
    return "".join(server_sent(event, event["type"]) for event in events)


async def _input_tokens(exchange: Exchange) -> Response:
    body = await exchange.body(ResponsesBody)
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
    _last_words,
)
