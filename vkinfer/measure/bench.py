"""Measuring speed as llama-bench does: a prompt of random tokens, or generation, after `depth` tokens of context."""

import time
from dataclasses import dataclass

import numpy as np

from vkinfer.engine.generation import Generation, Task
from vkinfer.engine.model import Model
from vkinfer.errors import VkinferError
from vkinfer.ops.sample import Sampling


@dataclass(frozen=True)
class Test:
    """One of `prompt` and `generated` is zero."""

    prompt: int
    generated: int
    depth: int
    parallel: int = 1
    """Sequences that generate at once. Their speeds add up."""

    @property
    def rows(self) -> int:
        """The tokens that go through the model in a repetition. Generating begins with a prompt of one."""
        return self.prompt or self.parallel * (self.generated + 1)

    @property
    def context(self) -> int:
        """The context that the model needs for it."""
        return self.depth + self.prompt + self.generated + 2


def random_tokens(model: Model, count: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(0).integers(model.vocabulary, size=count).tolist()
    return tokens


def warm_up_seconds(model: Model) -> float:
    """An idle GPU takes this long to reach its full clock."""
    return 0.0 if model.device.capabilities.cpu else 1.5


def warm_up(model: Model, test: Test) -> None:
    tokens_per_second(model, test)  # compiles, while the GPU idles
    end = time.perf_counter() + warm_up_seconds(model)
    while time.perf_counter() < end:
        tokens_per_second(model, test)


def tokens_per_second(model: Model, test: Test) -> float:
    """One repetition, through the engine that everything uses, with default sampling and end tokens ignored.

    The context is filled, if the prefix cache doesn't have it already, outside the time.
    """
    model.engine.cancel_all()
    return _prefill(model, test) if test.prompt else _decode(model, test)


def _prefill(model: Model, test: Test) -> float:
    tokens = random_tokens(model, test.depth + test.prompt)
    if test.depth:
        _run(model, [_start(model, [*tokens[: test.depth], int(not tokens[test.depth])], 1, test.depth)], 1)
    start = time.perf_counter()
    generation = _start(model, tokens, 1, test.depth)
    sequence = model.engine.sequence(generation)
    _run(model, [generation], 1)
    seconds = time.perf_counter() - start
    model.engine.scheduler.kv.forget(sequence, keep=test.depth)
    return (len(tokens) - generation.reused) / seconds


def _decode(model: Model, test: Test) -> float:
    """The first token of each sequence comes from its prompt. Only when all have theirs may they go on."""
    engine = model.engine
    prompts = np.reshape(random_tokens(model, test.parallel * (test.depth + 1)), (test.parallel, -1)).tolist()
    generations = [_start(model, prompt, test.generated + 1, test.depth) for prompt in prompts]
    for generation in generations:
        engine.sequence(generation).limit -= test.generated
    _run(model, generations, 1)
    for generation in generations:
        engine.sequence(generation).limit += test.generated
    start = time.perf_counter()
    _run(model, generations, test.generated + 1)
    return test.parallel * test.generated / (time.perf_counter() - start)


def _start(model: Model, prompt: list[int], limit: int, depth: int) -> Generation:
    generation = Generation(model.tokenizer, Task(prompt, limit, Sampling(), checkpoints=frozenset({depth} - {0})))
    model.engine.add(generation)
    return generation


def _run(model: Model, generations: list[Generation], count: int) -> None:
    """Until each has that many tokens."""
    for generation in generations:
        while generation.count < count:
            if model.engine.stalled:
                raise VkinferError(f"The GPU's memory doesn't hold {len(generations)} such sequences at once.")
            for _, outcome in model.engine.step():
                if isinstance(outcome, VkinferError):
                    raise outcome
