"""The scheduler, the page pools and the prefix cache, with no device."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.simulation import Simulation, digests, next_token
from vkinfer.engine.scheduler import NoMemory
from vkinfer.engine.sequence import common_prefix
from vkinfer.ops.batch import PAGE

LAYERS = {"full": {}, "windowed": {"window": 150}, "recurrent": {"states": 20}, "both": {"window": 40, "states": 20}}
every_kind = pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)


def text(length, seed=0):
    return [3 + seed, *random.Random(seed).choices(range(3, 1000), k=length - 1)]


def right_reply(prompt, count):
    tokens, (*_, digest) = [], digests(prompt)
    for _ in range(count):
        tokens.append(next_token(digest))
        (digest,) = digests(tokens[-1:], digest)
    return tokens


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 30), st.sampled_from([0, 1, 150]), st.booleans(), st.sampled_from([1, 1.5, 4]))
def test_any_traffic_gets_its_right_replies_and_no_page_is_lost_or_shared_in_writing(seed, window, recurrent, contexts):
    rng, ctx = random.Random(seed), 5 * PAGE
    # The least that a plan gives, times `contexts`.
    pools = {"pages": ctx // PAGE + 1, "window_pages": 6 if window > 1 else 5, "states": 3 * recurrent}

    def partly_right(sequence):
        return right_reply(sequence.tokens, rng.randrange(5)) + [7] * rng.randrange(3)

    simulation = Simulation(
        drafter=rng.choice([None, None, partly_right]),
        window=window,
        **{name: int(count * contexts) for name, count in pools.items()},
        parallel=rng.choice([1, 3, 8]),
        long_rope_after=rng.choice([None, None, 200]),
        micro_batches=1 + seed % 3,
    )
    earlier, asked = [text(400)], []
    for _ in range(14):
        stem = rng.choice(earlier)
        prompt = (stem[: rng.choice([0, PAGE, len(stem), rng.randrange(len(stem))])] + text(150, rng.randrange(3)))[
            :600
        ]
        prompt = prompt[: len(prompt) - rng.choice([0, 140, 149])]
        reply = rng.choice([1, 3, 40])
        options = {"salt": rng.choice(["", "", "", "other", None]), "lockstep": rng.random() < 0.2}
        checkpoints = {rng.randrange(len(prompt)) + 1 for _ in range(rng.randrange(3))}
        asked.append((simulation.add(prompt, reply, checkpoints=checkpoints, **options), prompt, reply))
        earlier.append(prompt + right_reply(prompt, reply))
        for _ in range(rng.choice([0, 0, 2, 30])):
            simulation.step()
        if rng.random() < 0.2 and (live := [each for each, _, _ in asked if each in simulation.live]):
            simulation.cancel(gone := rng.choice(live), keep=rng.random() < 0.7)
            asked = [entry for entry in asked if entry[0] is not gone]
        if rng.random() < 0.2:  # alone, so that it is never preempted
            simulation.finish()
            simulation.ask(rng.choice(earlier)[:599], reproducible=True)
    simulation.finish()
    for sequence, prompt, reply in asked:
        assert sequence.tokens == prompt + right_reply(prompt, reply)
    assert all(pool.in_use == 0 for pool in simulation.pools)


@every_kind
def test_a_shared_system_prompt_is_reused_to_the_token(layers):
    simulation, system = Simulation(**layers), text(1000)
    reused = [simulation.ask(system + text(600, seed), 5, checkpoints={1000}).reused for seed in (1, 2, 3)]
    assert reused == [0, 1000, 1000]


@every_kind
def test_where_prompts_have_parted_once_they_can_part_again(layers):
    simulation, start = Simulation(**layers), text(1000)
    reused = [simulation.ask(start + text(30, seed)).reused for seed in (1, 2, 3)]
    assert reused[1] > 1000 - simulation.limits.rows and reused[2] == 1000


@every_kind
def test_requests_that_arrive_together_compute_their_prefix_once(layers):
    simulation, start = Simulation(**layers), text(700)
    sequences = [simulation.add(start + text(20, seed), 4) for seed in (1, 2, 3, 4)]
    simulation.finish()
    assert [sequence.reused for sequence in sequences] == [0, 700, 700, 700]
    assert simulation.prefilled.total() == 700 + 4 * 20


@every_kind
def test_a_conversation_survives_another_request(layers):
    simulation = Simulation(**layers, parallel=1)
    turn = simulation.ask(text(1200), 60)
    simulation.ask(text(300, 1), 10)
    assert simulation.ask(turn.tokens + text(15, 2)).reused == 1200 + 59


def test_the_least_recently_used_is_evicted():
    simulation = Simulation(pages=8)
    prompts = [text(2 * PAGE + 1, seed) for seed in range(3)]
    for index in (0, 1, 0, 2):
        simulation.ask(prompts[index])
    assert [simulation.ask(prompts[index]).reused for index in (0, 2)] == [2 * PAGE] * 2
    assert simulation.ask(prompts[1]).reused < 2 * PAGE


@every_kind
def test_different_salts_share_nothing(layers):
    simulation, prompt = Simulation(**layers), text(300)
    together = [simulation.add(prompt, salt=salt) for salt in "ab"]
    simulation.finish()
    assert [sequence.reused for sequence in (*together, simulation.ask(prompt, salt="c"))] == [0, 0, 0]
    assert simulation.ask([*prompt, 7], salt="a").reused == 300


def test_a_seeded_request_reuses_what_prefill_computed_but_not_what_decode_did():
    simulation = Simulation()
    chat = simulation.ask(text(200), 30).tokens + text(10, 1)
    assert [simulation.ask(chat, reproducible=True).reused for _ in range(2)] == [200, 239]


@pytest.mark.parametrize("shared", [0, 40])
def test_a_short_prompt_is_answered_while_long_ones_are_read(shared):
    simulation = Simulation(parallel=4)
    long = [text(7000, seed) for seed in (0, 1)]
    for prompt in long:
        simulation.add(prompt)
    simulation.step()
    short = simulation.add(long[1][:shared] + text(2, 5))
    simulation.finish()
    assert simulation.first_token[short] <= 6


def test_a_long_prompt_is_not_starved_by_short_ones():
    simulation = Simulation(parallel=8)
    long = simulation.add(text(3000))
    for seed in range(1, 3000 // (simulation.limits.rows // 4)):
        for number in range(8 - len(simulation.live)):
            simulation.add([seed + 10, number, *text(90)])
        simulation.step()
    assert long not in simulation.live


def test_decoding_rows_are_in_every_step_and_bound_its_size():
    simulation = Simulation()
    talker = simulation.add(text(5), 100)
    simulation.step()
    simulation.add(text(3000, 1))
    for _ in range(20):
        batch = simulation.scheduler.schedule()
        assert [work.sequence for work in batch.decodes] == [talker]
        assert 1 + len(batch.prompts[0].tokens) <= simulation.limits.busy_rows


def test_micro_batches_take_turns_so_that_no_step_waits_for_the_one_before():
    simulation = Simulation(parallel=5, prompts=5, micro_batches=2)
    talkers = [simulation.add(text(5, seed), 100) for seed in range(5)]
    simulation.step()
    groups = [[work.sequence for work in simulation.scheduler.schedule().decodes] for _ in range(4)]
    assert groups[:2] == groups[2:] and groups[:2] in ([talkers[::2], talkers[1::2]], [talkers[1::2], talkers[::2]])


def test_a_row_that_waits_for_its_mask_holds_no_other_up():
    simulation = Simulation()
    guided, free = simulation.add(text(5), 50, lockstep=True), simulation.add(text(5, 1), 50)
    while free in simulation.live:
        simulation.step()
    assert simulation.steps == 50 and 5 + 10 < len(guided.tokens) < 5 + 50


@every_kind
def test_when_pages_run_out_requests_are_preempted_and_all_finish(layers):
    simulation = Simulation(**layers, pages=5, parallel=4)
    sequences = [simulation.add(text(100, seed), 400) for seed in range(4)]
    simulation.finish()
    assert simulation.prefilled.total() > 400
    assert [each.tokens[100:] for each in sequences] == [right_reply(text(100, seed), 400) for seed in range(4)]


def test_a_window_gives_its_old_pages_back():
    simulation = Simulation(window=150)
    sequence = simulation.add(text(2000), 5)
    while sequence not in simulation.first_token:
        simulation.step()
    assert len(sequence.window_pages) == 2 and len(sequence.pages) == 16


def test_memory_is_taken_only_for_the_tokens_that_are_held():
    simulation = Simulation(pages=10_000, parallel=256, rows=512)
    simulation.ask(text(300), 20)
    assert len(simulation.kv.pages.pages) == 3


def test_a_lone_sequence_that_gets_no_memory_fails():
    simulation = Simulation(pages=1)
    with pytest.raises(NoMemory, match="out of memory"):
        simulation.ask(text(200))


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 2)), st.lists(st.integers(0, 2)), st.lists(st.integers(3, 5)))
def test_the_common_prefix(shared, one, other):
    assert common_prefix(shared + one, shared + other) == len(shared)
