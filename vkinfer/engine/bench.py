"""Measuring speed as llama-bench does: a prompt of random tokens, or generation, after `depth` tokens of context."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vkinfer.engine.model import Model, Piece
from vkinfer.ops.sample import Sampling
from vkinfer.text.stream import TextStream


@dataclass(frozen=True)
class Test:
    """One of `prompt` and `generated` is zero."""

    prompt: int
    generated: int
    depth: int

    @property
    def context(self) -> int:
        """The context that the model needs for it."""
        return self.depth + self.prompt + self.generated + 2


def random_tokens(model: Model, count: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(0).integers(model.runner.network.vocabulary, size=count).tolist()
    return tokens


def warm_up_seconds(model: Model) -> float:
    """An idle GPU takes this long to reach its full clock."""
    return 0.0 if model.runner.device.capabilities.cpu else 1.5


def warm_up(model: Model, test: Test) -> None:
    tokens_per_second(model, test)  # compiles, while the GPU idles
    end = time.perf_counter() + warm_up_seconds(model)
    while time.perf_counter() < end:
        tokens_per_second(model, test)


def tokens_per_second(model: Model, test: Test) -> float:
    """One repetition, through the loop that `generate` uses, with default sampling and end tokens ignored.

    The context is filled, if it isn't already, outside the time.
    """
    tokens = random_tokens(model, test.depth + max(test.prompt, 1))

    def pieces(prompt: list[int], limit: int) -> Iterator[Piece]:
        return model.pieces(prompt, limit, Sampling(), TextStream(model.tokenizer), ends=(), checkpoint=test.depth)

    if test.prompt:
        if test.depth:
            next(pieces(tokens[: test.depth + 1], 1))
        model.take_context(keep=test.depth)
        stream = pieces(tokens, 1)
    else:
        stream = pieces(tokens, test.generated + 1)
        next(stream)  # this one comes from the prompt; each of the rest takes a decode step
    start = time.perf_counter()
    for _ in stream:
        pass
    return (test.prompt + test.generated) / (time.perf_counter() - start)
