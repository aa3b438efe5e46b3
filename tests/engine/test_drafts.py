"""Speculation must change nothing but the number of steps."""

import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.engine.models import DATA, TOLERANCE, ids
from tests.engine.test_batching import assert_own_logits, endless, prompt, serve
from tests.rig import best_device
from tests.scripted import END, write_scripted
from vkinfer import VkinferError
from vkinfer.engine import speculation
from vkinfer.engine.draft_model import DraftModel
from vkinfer.engine.drafts import NgramDrafter
from vkinfer.engine.request import Request, SamplingOptions
from vkinfer.engine.sequence import Sequence
from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import read_gguf
from vkinfer.loading import load_model
from vkinfer.ops.sample import Sampling

UNCUT = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def load(path, ctx=96, speculate=True, draft=None, **options):
    settings = LoadSettings(ctx, speculate=speculate, draft=draft and read_gguf(draft), **options)
    return load_model(read_gguf(path), settings, best_device().index)


def always_draft(monkeypatch, length):
    def longest(offers, sequences, most_rows, *_):
        return min(length, (most_rows - sequences) // max(len(offers), 1))

    monkeypatch.setattr(speculation, "best_length", longest)


def test_the_longest_match_is_continued_and_a_loop_goes_round():
    def draft(tokens, length):
        drafter, sequence = NgramDrafter(3), Sequence(tokens[:2], 100)
        drafter.add(sequence, None)
        assert not drafter.offers(sequence)
        sequence.tokens += tokens[2:]
        return drafter.draft({sequence: length}).get(sequence)

    assert draft([*range(20), 50, 6, 7, 8, 51, *range(1, 9)], 3) == [9, 10, 11]
    assert draft([1, 2, 3, 4, 1, 2, 3], 6) == [4, 1, 2, 3, 4, 1]
    assert draft([1, 2, 3, 4, 2, 3], 6) is None


def test_copied_text_takes_few_steps(tmp_path):
    text = "abcdefghijklmnopqrstuvwxyz"
    with load(write_scripted(tmp_path / "model.gguf", [*map(str.encode, text), END])) as model:
        assert "".join(piece.text for piece in model.generate(text + "! abcdef", seed=0)) == text[6:]
        assert model.engine.speculation.steps <= 4 and model.engine.speculation.accepted >= 13
        assert "".join(piece.text for piece in model.generate(text + "! abcdef", stop="lm", seed=0)) == "ghijk"
        assert len(ids(model.generate(text + "! abcdef", 9, seed=0))) == 9


@pytest.mark.parametrize("drafter", ["n-grams", "model"])
def test_a_seed_gives_the_same_tokens_with_and_without(tmp_path, drafter, monkeypatch):
    """With a small margin, the model often leaves the loop that is drafted."""
    always_draft(monkeypatch, 4)
    path = write_scripted(tmp_path / "model.gguf", [b"a", b"b", b"c", b"d", b"a"], margin=8)
    draft = write_scripted(tmp_path / "draft.gguf", [b"a", b"b", b"c", b"d", b"a"], margin=10)
    replies = []
    for options in ({"speculate": False}, {"draft": draft} if drafter == "model" else {}):
        with load(path, 256, parallel=3, **options) as model:
            settings = UNCUT | {"frequency_penalty": 0.02}
            generations = [model.prepare(list(b"abcdabcd"), 120, seed=seed, **settings) for seed in range(3)]
            replies.append([ids(pieces) for pieces in serve(model.engine, dict.fromkeys(generations, 0)).values()])
    assert replies[0] == replies[1] and len({*replies[0][0]}) > 8
    assert 0 < model.engine.speculation.accepted < model.engine.speculation.drafted


def test_tokens_follow_the_models_distribution_and_not_the_drafts(tmp_path, monkeypatch):
    """The draft model is sure of "a", which the model itself says only about half of the time."""
    always_draft(monkeypatch, 3)
    path = write_scripted(tmp_path / "model.gguf", [b"a", b"a"], margin=6)
    with load(path, 256, parallel=4, draft=write_scripted(tmp_path / "draft.gguf", [b"a", b"a"])) as model:
        generations = [endless(model, list(b"a"), 5, seed=seed, **UNCUT) for seed in range(200)]
        replies = map(ids, serve(model.engine, dict.fromkeys(generations, 0)).values())
        after = Counter(b == ord("a") for reply in replies for a, b in pairwise(reply) if a == ord("a"))
        assert 0 < model.engine.speculation.accepted < model.engine.speculation.drafted
        (logits,) = model.logits([ord("a")]).astype(float)
        chance = np.exp(logits[ord("a")] - np.logaddexp.reduce(logits))
    assert 0.3 < chance < 0.8 and after.total() > 150
    assert abs(after[True] / after.total() - chance) < 3 * np.sqrt(chance * (1 - chance) / after.total())


@pytest.mark.parametrize("name", ["qwen2", "gemma4", "qwen35moe"])
@pytest.mark.slow
def test_wrong_drafts_of_several_requests_leave_no_trace_in_any_page_or_state(name, monkeypatch):
    with load(DATA / f"{name}.gguf", 200, parallel=3) as model:
        prompts = [prompt(20), prompt(120), prompt(3)]
        monkeypatch.setattr(NgramDrafter, "offers", lambda *_: False)
        known = {len(each): each + ids(model.pieces(endless(model, each, 30, temperature=0))) for each in prompts}

        def partly_right(_, lengths):
            right = model.engine.speculation.steps % 5
            ahead = {each: known[each.prefill_end][len(each.tokens) :] for each in lengths}
            return {each: (ahead[each][:right] + [9] * length)[:length] for each, length in lengths.items()}

        always_draft(monkeypatch, 4)
        monkeypatch.setattr(NgramDrafter, "offers", lambda *_: True)
        monkeypatch.setattr(NgramDrafter, "draft", partly_right)
        generations = [endless(model, each, 24, temperature=0, seed=0) for each in prompts]
        outcomes = serve(model.engine, dict.fromkeys(generations, 0))
        assert 4 < model.engine.speculation.steps < 18

        monkeypatch.setattr(NgramDrafter, "offers", lambda *_: False)
        following = endless(model, prompts[0] + ids(outcomes[generations[0]]) + prompt(3), 2)
        outcomes[following] = list(model.pieces(following))
        assert following.reused >= 43
        for generation, pieces in outcomes.items():
            assert_own_logits(model, generation, pieces)


@pytest.mark.parametrize("name", ["gemma4", "qwen35moe"])
@pytest.mark.slow
def test_a_draft_model_goes_on_from_the_true_tokens_after_wrong_drafts_and_pauses(name, monkeypatch):
    """It is the model itself, but greedy where that is not. So its drafts must be the model's likeliest tokens."""
    drafts, path = [], DATA / f"{name}.gguf"
    add, draft = DraftModel.add, DraftModel.draft

    def recorded(drafter, lengths):
        made = draft(drafter, lengths)
        drafts.extend((sequence.tokens[:], tokens) for sequence, tokens in made.items())
        return made

    always_draft(monkeypatch, 3)
    monkeypatch.setattr(DraftModel, "add", lambda drafter, sequence, _: add(drafter, sequence, Sampling(temperature=0)))
    monkeypatch.setattr(DraftModel, "offers", lambda _, sequence: len(sequence.tokens) % 16 < 11)
    monkeypatch.setattr(DraftModel, "draft", recorded)
    with load(path, 200, parallel=3, draft=path) as model:
        generations = [endless(model, prompt(size), 16, temperature=0.7, seed=size) for size in (6, 120)]
        serve(model.engine, dict.fromkeys(generations, 0))
        assert 0 < model.engine.speculation.accepted < model.engine.speculation.drafted and len(drafts) > 6
        for context, tokens in drafts[::2]:
            logits = model.logits(context + tokens)[len(context) - 1 : -1]
            chosen = logits[np.arange(len(tokens)), tokens]
            assert tokens and (logits.max(axis=1) - chosen <= 4 * TOLERANCE * logits.std()).all()


def test_drafts_are_verified_under_a_schema(tmp_path, monkeypatch):
    """The model and its drafts would say [1,2,3] and go on, but the schema allows two items."""
    always_draft(monkeypatch, 7)
    path = write_scripted(tmp_path / "model.gguf", [b":", b"[", b"1", b",", b"2", b"x", b"]"], [b"]", END])
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    with load(path, draft=path, parallel=3) as model:
        request = Request("Numbers:", 20, sampling=SamplingOptions(temperature=0, seed=0))
        bound, free = (model.generation(replace(request, schema=each)) for each in (schema, None))
        outcomes = serve(model.engine, {bound: 0, free: 0})
        assert model.engine.speculation.accepted > 5  # which the free reply alone could give
    assert json.loads("".join(piece.text for piece in outcomes[bound])) == [1, 2]
    assert "".join(piece.text for piece in outcomes[free]) == "[1,2x]"


def test_a_draft_model_with_another_vocabulary_is_refused_by_name(tmp_path):
    one, other = (write_scripted(tmp_path / f"{word}.gguf", [word.encode(), END]) for word in ("one", "other"))
    with pytest.raises(VkinferError, match=r"other\.gguf has another vocabulary than one\.gguf.*'other'.*'one'"):
        load(one, draft=other)
