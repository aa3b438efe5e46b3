"""A loaded embedder or reranker, as the routes see it. Requests that wait at the same time share steps."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain, islice
from typing import NamedTuple, NoReturn

import numpy as np

from vkinfer.engine.embedder import Embedder, Floats
from vkinfer.engine.encoder_runner import MOST_QUEUED
from vkinfer.errors import DeviceLost, VkinferError
from vkinfer.server.cards import Card
from vkinfer.server.errors import ApiError
from vkinfer.server.framing_job import frame
from vkinfer.server.prompt_pool import PromptPool
from vkinfer.server.served import ServedModel
from vkinfer.server.worker import stopping
from vkinfer.text.framing import Framed

_TOKENIZED_AT_ONCE = 512  # texts; the GPU works on one such group while a process tokenizes the next


class Results(NamedTuple):
    rows: Floats
    tokens: int
    """How many the model has read."""


class ServedEmbedder(ServedModel):
    """It tokenizes as any served model does, and has no worker. `on_failure` is told if the GPU is lost."""

    model: Embedder

    def __init__(self, card: Card, model: Embedder, on_failure: Callable[[Exception], None]) -> None:
        self.name, self.card, self.model, self._on_failure = card.name, card, model, on_failure
        self._pool = PromptPool(model.prompter)
        self._waiting: list[tuple[list[Framed], asyncio.Future[Floats]]] = []
        self._running: asyncio.Task[None] | None = None

    async def close(self) -> None:
        try:
            await self._pool.close()
        finally:
            if self._running:
                await asyncio.shield(self._running)

    async def prepare(self, *arguments: object, **options: object) -> NoReturn:
        self.model.refuse()

    prompt_tokens = prepare

    async def texts(self, texts: Sequence[str], truncate: bool, query: str | None = None) -> Results:
        """The network's rows for texts, or for their pairs with a query."""
        return await self._groups(
            len(texts), lambda part: self._pool.run(frame, texts[part], query, truncate, part.start + 1)
        )

    async def token_lists(self, lists: Sequence[list[int]], truncate: bool) -> Results:
        def checked(part: slice) -> list[Framed]:
            return [self.model.checked_ids(tokens, truncate) for tokens in lists[part]]

        return await self._groups(len(lists), lambda part: asyncio.to_thread(checked, part))

    async def _groups(self, count: int, frame_part: Callable[[slice], Awaitable[list[Framed]]]) -> Results:
        blocks, tokens = [np.zeros((0, self.model.dimensions), np.float32)], 0
        parts = (slice(first, first + _TOKENIZED_AT_ONCE) for first in range(0, count, _TOKENIZED_AT_ONCE))
        framing = (asyncio.ensure_future(frame_part(part)) for part in parts)
        coming = next(framing, None)
        try:
            while coming:
                framed = await coming
                coming, batches = next(framing, None), self.model.runner.batches(framed)
                tokens += sum(len(text.tokens) for text in framed)
                # A few steps at a time, so that other requests get their turns, and one that is cancelled ends soon.
                while some := list(chain.from_iterable(islice(batches, MOST_QUEUED))):
                    blocks.append(await self._submit(some))
        finally:
            if coming and not coming.cancel() and not coming.cancelled():
                coming.exception()  # or asyncio logs that nobody has seen it
        return Results(np.concatenate(blocks), tokens)

    def _submit(self, texts: list[Framed]) -> asyncio.Future[Floats]:
        future: asyncio.Future[Floats] = asyncio.get_running_loop().create_future()
        self._waiting.append((texts, future))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        return future

    async def _run(self) -> None:
        while jobs := [(texts, future) for texts, future in self._waiting if not future.done()]:
            self._waiting = []
            try:
                blocks = await asyncio.to_thread(list, self.model.results(text for job in jobs for text in job[0]))
                ends = np.cumsum([len(texts) for texts, _ in jobs])
                for (_, future), rows in zip(jobs, np.split(np.concatenate(blocks), ends[:-1]), strict=True):
                    if not future.done():
                        future.set_result(rows)
            except Exception as error:
                if fatal := isinstance(error, DeviceLost) or not isinstance(error, VkinferError):
                    self._on_failure(error)
                for _, future in jobs:
                    if not future.done():
                        future.set_exception(stopping() if fatal else ApiError(500, str(error)))
