"""The model that users hold when the file is an embedder's or a reranker's: texts in, vectors or scores out."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from vkinfer.engine.encoder_runner import MOST_QUEUED, EncoderRunner, Queued
from vkinfer.engine.guard import Guard
from vkinfer.engine.model import Model
from vkinfer.engine.plan import Plan
from vkinfer.engine.prompter import Prompter
from vkinfer.errors import PromptTooLong, VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.text.framing import Framed, Framer

Floats = NDArray[np.float32]

_TOKENIZED_AT_ONCE = 256  # enough for all the CPU's cores, and few enough that the GPU's queue doesn't run dry


class Embedder(Model):
    """An embedder or a reranker that `vkinfer.load` has put on a device. Threads may share it.

    It is a `Model` so that `load` has one type. It has no engine, and refuses whatever would generate text.
    """

    def __init__(self, runner: EncoderRunner, metadata: Metadata) -> None:
        """Once it is made, the model owns the runner and its device, and closes them."""
        self.runner, self.devices, network = runner, [runner.device], runner.network
        self.ctx, self.vocabulary, self.parallel = runner.plan.ctx, network.vocabulary, runner.plan.limits.parallel
        self.prompter = Prompter(metadata, None, self.ctx, False)
        self._framer = Framer(metadata, self.tokenizer, self.ctx)
        self._require_known([0, self.tokenizer.size - 1])
        self.reranks, self.dimensions = network.ranks, network.width
        self._guard = Guard(partial(_release, runner))
        weakref.finalize(self, self._guard.close).atexit = False  # the guard sees to that

    @property
    def plan(self) -> Plan:
        return self.runner.plan

    def embed(
        self, texts: Iterable[str], *, truncate: bool = False, dimensions: int | None = None, normalize: bool = True
    ) -> Floats:
        blocks = self.embeddings(texts, truncate, dimensions, normalize)
        return _joined(blocks).reshape(-1, dimensions or self.dimensions)

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> Floats:
        self.require(reranks=True)
        self._framer.pairs(query, [""], truncate=True)  # a wrong query is refused even with no documents
        pairs = _framed(documents, lambda some, first: self._framer.pairs(query, some, truncate, first))
        return _joined(map(scores, self.results(pairs)))

    def embeddings(
        self, texts: Iterable[str], truncate: bool = False, dimensions: int | None = None, normalize: bool = True
    ) -> Iterator[Floats]:
        """`embed`, as the rows of one step after another. Texts are taken as they are needed."""
        self.require(reranks=False, dimensions=dimensions)
        framed = _framed(texts, lambda some, first: self._framer.texts(some, truncate, first))
        return (vectors(rows, dimensions, normalize) for rows in self.results(framed))

    def results(self, texts: Iterable[Framed]) -> Iterator[Floats]:
        """The network's own rows, a step's at a time. The GPU works on earlier steps while later texts are taken."""
        self._require_usable()
        queued: deque[Queued] = deque()
        for batch in self.runner.batches(texts):
            queued.append(self._guard.run(partial(self.runner.queue, batch)))
            if len(queued) > MOST_QUEUED:
                yield self._wait(queued.popleft())
        yield from map(self._wait, queued)

    def checked_ids(self, tokens: list[int], truncate: bool) -> Framed:
        """A text that comes as token ids, to which nothing is added."""
        if len(tokens) > self.ctx and not truncate:
            raise PromptTooLong(f"A text has {len(tokens)} tokens, but the model takes {self.ctx}. Shorten it.")
        return Framed(self._checked(tokens[: self.ctx]), self.ctx)

    def require(self, reranks: bool, dimensions: int | None = None) -> None:
        """Refuses a task that is not this model's, or more dimensions than it has."""
        if reranks != self.reranks:
            self.refuse("rerank" if reranks else "embed texts")
        if dimensions is not None and not (isinstance(dimensions, Integral) and 1 <= dimensions <= self.dimensions):
            raise VkinferError(f"`dimensions` must be from 1 to the model's {self.dimensions}, not {dimensions!r}.")

    def refuse(self, task: str = "generate text") -> NoReturn:
        kind = "a reranker, which scores documents for a query" if self.reranks else "an embedding model"
        raise VkinferError(f"This is {kind}, and it cannot {task}. Use a model that was trained for that.")

    def warm_up(self) -> None:
        """Compiles every step now, so that no text waits for that."""
        self._guard.run(partial(self.runner.record, self.runner.sizes))

    def generation(self, *arguments: Any, **options: Any) -> NoReturn:
        self.refuse()

    prepare = logits = generation

    def _wait(self, queued: Queued) -> Floats:
        rows = self._guard.run(partial(self.runner.results, queued))
        if not np.isfinite(rows).all():
            raise VkinferError("The model's results are not numbers. Download it again, or run `vkinfer check`.")
        return rows


def vectors(rows: Floats, dimensions: int | None = None, normalize: bool = True) -> Floats:
    """The first dimensions of each row, scaled to a length of 1 (https://arxiv.org/abs/2205.13147)."""
    rows = rows[:, :dimensions]
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-30)) if normalize else rows


def scores(rows: Floats) -> Floats:
    """A reranker's logits, or where it answers yes or no, the probability of yes."""
    return rows[:, 0] if rows.shape[1] == 1 else np.exp(-np.logaddexp(0, rows[:, 1] - rows[:, 0]))


def json_rows(rows: Floats) -> Iterator[str]:
    """Each row as a JSON list, with the nine digits that a float32 needs."""
    pattern = f"[{','.join(['%.9g'] * rows.shape[1])}]"
    return (pattern % tuple(row.tolist()) for row in rows)


def _framed(texts: Iterable[str], frame: Callable[[list[str], int], list[Framed]]) -> Iterator[Framed]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise VkinferError(f"Give a list of texts, not a value of type {type(texts).__name__}.")
    remaining = iter(texts)
    groups = iter(lambda: list(islice(remaining, _TOKENIZED_AT_ONCE)), [])
    return (text for some, first in zip(groups, count(1, _TOKENIZED_AT_ONCE)) for text in frame(some, first))


def _joined(blocks: Iterable[Floats]) -> Floats:
    """All the numbers in one array, which grows in place, so that they are never held twice."""
    data = bytearray()
    for block in blocks:
        data += block.tobytes()
    return np.frombuffer(data, np.float32)


def _release(runner: EncoderRunner) -> None:
    runner.close()
    runner.device.close()
