"""Sequences that share steps must each get what they would get alone."""

from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import pytest

from tests.engine.models import DATA, TOLERANCE, ids, llama_tensors, write_variation
from tests.rig import best_device
from tests.scripted import write_scripted
from vkinfer import VkinferError
from vkinfer.engine.scheduler import Scheduler
from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import read_gguf
from vkinfer.gpu.pipelines import Pipelines
from vkinfer.gpu.program import Program
from vkinfer.loading import load_model
from vkinfer.measure.bench import Test as Benchmark
from vkinfer.measure.bench import tokens_per_second


def load(path=DATA / "qwen2.gguf", ctx=96, parallel=3, **options):
    return load_model(read_gguf(path), LoadSettings(ctx, parallel=parallel, **options), best_device().index)


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(3, 300, length).tolist()


def endless(model, tokens, count, **options):
    """A generation that no end token cuts short, with enough log-probabilities to compare its logits."""
    generation = model.prepare(tokens, count, alternatives=20, **options)
    generation.task = replace(generation.task, ends=())
    return generation


def serve(engine, arrivals, departures=None):
    """Adds each generation at its step, cancels some at theirs, and returns what each one got."""
    outcomes, step = {generation: [] for generation in arrivals}, 0
    while engine.busy or step <= max(arrivals.values()):
        for act, times in ((engine.add, arrivals), (engine.cancel, departures or {})):
            for generation in (generation for generation, at in times.items() if at == step):
                act(generation)
        for generation, outcome in engine.step():
            outcomes[generation].append(outcome)
        step += 1
    return outcomes


def assert_own_logits(model, generation, pieces):
    """Up to rounding, each token's log-probabilities are those that the sequence has alone, with nothing cached."""
    assert len(pieces) == generation.count > 0
    logits = model.logits(generation.prompt + ids(pieces)[:-1])[len(generation.prompt) - 1 :].astype(float)
    for row, piece in zip(logits, pieces, strict=True):
        tokens, values = map(np.array, zip(*piece.logprobs, strict=True))
        assert tokens[0] == piece.token
        assert np.sqrt(np.mean((values - (row - np.logaddexp.reduce(row))[tokens]) ** 2)) <= TOLERANCE * row.std()


@pytest.mark.parametrize("name", ["qwen2", "qwen35moe", "gemma4", "gpt2"])
def test_requests_join_and_leave_in_any_kind_of_layer(name):
    with load(DATA / f"{name}.gguf", 200) as model:
        plans = [(5, 20, 0), (30, 3, 0), (1, 14, 2), (150, 1, 3), (125, 9, 3), (9, 12, 11)]  # prompt, reply, arrival
        arrivals = {endless(model, prompt(size), count, temperature=5): at for size, count, at in plans}
        leaver = endless(model, prompt(140, 1), 50)
        outcomes = serve(model.engine, arrivals | {leaver: 1}, {leaver: 7})
        for generation in arrivals:
            assert_own_logits(model, generation, outcomes[generation])


def test_more_sequences_than_the_kernels_for_a_few_rows_take():
    with load(parallel=40) as model:
        generations = [endless(model, prompt(1 + seed % 5, seed), 6, temperature=5) for seed in range(40)]
        outcomes = serve(model.engine, dict.fromkeys(generations, 0))
        for generation in generations[::3]:
            assert_own_logits(model, generation, outcomes[generation])


@pytest.mark.parametrize("name", ["gemma4", "qwen35moe"])
def test_preempted_requests_get_their_own_logits(name, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *args: preempted.append(preempt(*args)))
    with load(DATA / f"{name}.gguf", 200) as model:
        pool = model.engine.runner.kv.pages
        pool._grow = chain([pool._grow()[:3]], repeat([])).__next__  # as if another program took the rest
        generations = [endless(model, prompt(120, seed), 16, temperature=5) for seed in range(3)]
        outcomes = serve(model.engine, dict.fromkeys(generations, 0))
        assert preempted
        for generation in generations:
            assert generation.count == 16
            assert_own_logits(model, generation, outcomes[generation])


def test_each_request_has_its_own_sampling():
    with load() as model:
        settings = [
            {"seed": 1, "temperature": 2},
            {"seed": 2, "temperature": 2},
            {"temperature": 0, "repeat_penalty": 9},
        ]
        together = serve(model.engine, {model.prepare(prompt(4), 6, **options): 0 for options in settings})
        alone = [ids(model.generate(prompt(4), 6, **options)) for options in settings]
    assert list(map(ids, together.values())) == alone
    assert len(set(map(tuple, alone))) == 3


def test_nan_in_one_request_harms_no_other_even_through_a_page(tmp_path):
    table = llama_tensors()["token_embd.weight"]
    broken = np.where(np.arange(len(table))[:, None] == 310, np.nan, table).astype(np.float16)
    with load(write_variation(tmp_path / "model.gguf", {"token_embd.weight": broken, "output.weight": table})) as model:
        start = prompt(41)  # attention takes its last tokens in one tile with the NaN after them, so they get it too
        bad, *good = (endless(model, tokens, 8) for tokens in ([*start, 310], [*start, 4], prompt(6)))
        left, later = endless(model, [*prompt(41, 1), 310] * 2, 8), endless(model, [*prompt(41, 1), 4], 8)
        outcomes = serve(model.engine, dict.fromkeys([bad, *good], 0))
        model.engine.add(left)
        model.engine._queue(model.engine.scheduler.schedule())
        model.engine.cancel(left)  # before anyone has seen its logits
        outcomes |= serve(model.engine, {later: 0})
        assert [str(outcome)[:22] for outcome in outcomes[bad]] == ["The model computed NaN"]
        assert later.reused == 0  # it began from the cache, and then had to compute everything
        for generation in (*good, later):
            assert_own_logits(model, generation, outcomes[generation])


def test_a_suppressed_token_is_never_sampled(tmp_path):
    def suppress(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", [ord("b"), *range(1, ord("a"))])

    with load(write_scripted(tmp_path / "model.gguf", [b"a", b"b", b"a"], customize=suppress)) as model:
        assert ids(model.generate("x", 3, temperature=0)) == [ord("a"), 0, ord("a")]
        hot = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0}
        outcomes = serve(model.engine, {endless(model, [7], 60, seed=seed, **hot): 0 for seed in range(3)})
    said = {piece.token for pieces in outcomes.values() for piece in pieces}
    assert len(said) > 50 and not said & {ord("b"), *range(1, ord("a"))}


def test_after_the_warm_up_no_request_compiles_or_records_a_step(tmp_path, monkeypatch):
    path = write_scripted(tmp_path / "model.gguf", [b"z", b"z"], ctx=800)
    with load(path, 800, 5, speculate=True) as model:
        model.engine.warm_up()
        record = Program.__init__

        def only_copies(program, device, stages):
            assert not any(stage.kernels for stage in stages)
            record(program, device, stages)

        monkeypatch.setattr(Program, "__init__", only_copies)
        monkeypatch.setattr(Pipelines, "_build", None)
        sizes = [(1, 0), (700, 0), (40, 1), (300, 2), (2, 2), (9, 40), (600, 90)]
        arrivals = {model.prepare([seed] + [122] * size, 30): at for seed, (size, at) in enumerate(sizes)}
        assert [len(pieces) for pieces in serve(model.engine, arrivals).values()] == [30] * len(sizes)


@pytest.mark.slow
def test_a_pool_may_lie_in_many_allocations_and_stays_within_the_budget(monkeypatch):
    monkeypatch.setattr("vkinfer.engine.page_memory._LEAST_BYTES", 1)
    with load(ctx=400, parallel=2) as model:
        generations = [endless(model, prompt(390, seed), 2) for seed in range(8)]
        outcomes = serve(model.engine, dict.fromkeys(generations, 0))
        pool = model.engine.runner.kv.pages
        assert len({part.block for page in pool.pages for part in page.memory}) > 4
        assert len(pool.pages) == pool.capacity < 8 * 4
        assert_own_logits(model, generations[-1], outcomes[generations[-1]])


def test_ctrl_c_in_the_bookkeeping_costs_only_the_cache(monkeypatch):
    with load(parallel=1) as model:
        expected = ids(model.generate(prompt(20), 6, temperature=0))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model.engine.runner, "queue", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            list(model.generate(prompt(20) + prompt(30), 6))  # its pages are published, and never computed
        again = endless(model, prompt(20) + prompt(30), 3)
        assert_own_logits(model, again, list(model.pieces(again)))
        assert ids(model.generate(prompt(20), 6, temperature=0)) == expected


def test_too_many_sequences_are_refused():
    with pytest.raises(VkinferError, match="from 1 to 256"):
        load(parallel=257)


@pytest.mark.parametrize("name", ["qwen2", "qwen35moe"])
@pytest.mark.parametrize(("test", "rows"), [(Benchmark(0, 5, 10, parallel=3), [3] * 5), (Benchmark(20, 0, 10), [20])])
def test_the_benchmark_times_exactly_its_own_steps(name, test, rows, monkeypatch):
    seen, starts = [], []
    clock = type("Clock", (), {"perf_counter": lambda: starts.append(len(seen)) or len(starts)})
    monkeypatch.setattr("vkinfer.measure.bench.time", clock)
    with load(DATA / f"{name}.gguf", test.context) as model:
        queue = model.engine._queue
        monkeypatch.setattr(model.engine, "_queue", lambda batch: seen.append(batch) or queue(batch))
        for _ in range(2):
            assert tokens_per_second(model, test) == sum(rows)
            timed = seen[starts[-2] : starts[-1]]
            assert [sum(len(work.tokens) for work in (*batch.decodes, *batch.prompts)) for batch in timed] == rows
