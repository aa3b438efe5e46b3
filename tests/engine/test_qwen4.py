"""Qwen4 in the engine: what it keeps of a sequence, the table that stays in its file, and its prediction head."""

import os
from itertools import count

import numpy as np
import pytest

from tests.arch.variants import survey, tensors_of, write
from tests.engine.models import TOLERANCE, fixture, ids
from tests.engine.test_batching import assert_own_logits, endless, prompt, serve
from tests.engine.test_drafts import always_draft, load
from tests.engine.test_prediction_head import rms
from tests.rig import error
from vkinfer import VkinferError
from vkinfer.engine.draft_model import DraftModel
from vkinfer.engine.drafts import NgramDrafter
from vkinfer.gpu.transfer import download

PATH, TOKENS, LOGITS = fixture("qwen4exp")
EOS, TABLE = 2, "per_layer_token_embd.weight"
STEADY = {".attention.indexer.top_k": 192, ".expert_used_count": 6}
"""Random tokens meet near ties, where rounding changes a choice. With these keys they leave nothing to choose."""


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    return write(tmp_path_factory.mktemp("qwen4") / "steady.gguf", "qwen4exp", STEADY)


def test_prompts_that_share_steps_and_prefixes_get_transformers_logits():
    with load(PATH, speculate=False, parallel=3) as model:
        for lengths, reused in (((38, 21, 59), None), ((79, 39), [59, 38])):
            generations = [endless(model, TOKENS[:length], 1, temperature=0) for length in lengths]
            for generation, (piece,) in serve(model.engine, dict.fromkeys(generations, 0)).items():
                row, (tokens, values) = LOGITS[len(generation.prompt) - 1], zip(*piece.logprobs, strict=True)
                assert values == pytest.approx((row - np.logaddexp.reduce(row))[[*tokens]], abs=TOLERANCE * row.std())
            assert reused in (None, [generation.reused for generation in generations])


def test_a_prompt_has_the_same_bits_however_it_is_cut():
    with load(PATH, speculate=False, parallel=3) as model:
        assert np.array_equal(model.logits(prompt(90)), model.logits(prompt(90), 27))


@pytest.mark.slow
def test_tokens_that_are_sampled_while_later_steps_are_queued_get_their_own_ngrams(steady):
    with load(steady, 200, speculate=False, parallel=3) as model:
        plans = [(5, 20, 0), (30, 3, 0), (1, 14, 2), (120, 12, 3), (9, 12, 11)]  # prompt, reply, arrival
        options = {"temperature": 5, "biases": {EOS: 4}}
        arrivals = {endless(model, prompt(size), length, seed=size, **options): at for size, length, at in plans}
        leaver = endless(model, prompt(14, 1), 50)
        outcomes = serve(model.engine, arrivals | {leaver: 1}, {leaver: 7})
        sampled = [token for generation in arrivals for token in ids(outcomes[generation])[:-3]]
        assert 0 < sampled.count(EOS) < len(sampled) / 2
        for generation in arrivals:
            logits = model.logits(generation.prompt + ids(outcomes[generation])[:-1])[len(generation.prompt) - 1 :]
            for row, piece in zip(logits, outcomes[generation], strict=True):
                tokens, values = zip(*(pair for pair in piece.logprobs if pair[0] != EOS), strict=True)
                assert np.std(values - row[[*tokens]]) <= TOLERANCE * row.std()


@pytest.mark.slow
def test_wrong_drafts_leave_no_trace_in_any_page_or_state(steady, monkeypatch):
    with load(steady, 200, parallel=3) as model:
        prompts, turns = [prompt(20), prompt(120), prompt(3)], count()
        monkeypatch.setattr(NgramDrafter, "offers", lambda *_: False)
        known = {len(each): each + ids(model.pieces(endless(model, each, 30, temperature=0))) for each in prompts}

        def partly_right(_, lengths):
            right, ahead = next(turns) % 5, {each: known[each.prefill_end][len(each.tokens) :] for each in lengths}
            return {each: (ahead[each][:right] + [EOS] * length)[:length] for each, length in lengths.items()}

        always_draft(monkeypatch, 4)
        monkeypatch.setattr(NgramDrafter, "offers", lambda *_: True)
        monkeypatch.setattr(NgramDrafter, "draft", partly_right)
        generations = [endless(model, each, 24, temperature=0, seed=0) for each in prompts]
        outcomes = serve(model.engine, dict.fromkeys(generations, 0))
        assert 10 < model.engine.speculation.accepted < model.engine.speculation.drafted
        for generation, pieces in outcomes.items():
            assert_own_logits(model, generation, pieces)


def test_the_table_takes_no_memory_however_large_it_is(tmp_path):
    larger = write(tmp_path / "model.gguf", "qwen4exp", tensors={TABLE: np.zeros((1 << 16, 16), np.float16)})
    assert survey(larger).weights() == survey(PATH).weights()


def test_its_file_may_be_deleted_while_it_runs_but_not_cut_short(tmp_path):
    os.link(path := write(tmp_path / "model.gguf", "qwen4exp"), other := tmp_path / "other.gguf")
    with load(path, speculate=False, parallel=3) as model:
        path.unlink()
        assert error(model.logits(TOKENS[:30]), LOGITS[:30]) <= TOLERANCE
        other.rename(path)
        os.truncate(path, 100)
        with pytest.raises(VkinferError, match="changed while it was in use"):
            model.logits(TOKENS[:30])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({".ple.layers": [1, 2]}, r"doesn't implement: 'qwen4exp.ple.layers'"),
        ({".ple.layers": [4]}, "beyond its layers"),
        ({".ple.layers": None}, r"doesn't implement: 'qwen4exp.ple"),
        ({".ple.ngram_size": 4}, "its hashes don't suit"),
        ({".ple.head_offsets": [0, 53, 112, 200]}, "more than the 256 rows"),
        ({".ple.head_vocab_sizes": [53, 59, 61, -67]}, "ple.head_vocab_sizes"),
        ({".ple.eos_token_id": None}, "ple.eos_token_id"),
        ({".attention.compress_ratios": [0, 0, 0, 0]}, r"doesn't implement: the tensor 'blk.3.indexer"),
        ({".attention.compress_ratios": [0, 0, 0, 32]}, "blocks of 32 tokens and a budget of 16"),
        ({".attention.indexer.key_length": 8}, "RoPE turns 16 dimensions"),
        ({".hyper_connection.count": 3}, "hc_attn_down"),
        ({".hyper_connection.sinkhorn_iterations": 20}, "sinkhorn_iterations"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_it_cannot_run_is_refused_by_name(keys, message, tmp_path):
    with pytest.raises(VkinferError, match=message):
        survey(write(tmp_path / "model.gguf", "qwen4exp", keys))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def mix(w, name, x):
    """The mix of [token, stream, 64], and the normalized streams."""
    normalized = rms(x, w[f"{name}_norm"].reshape(4, 64)).reshape(len(x), -1)
    gates = sigmoid(silu(normalized @ w[f"{name}_down"].T / 4) @ w[f"{name}_up"].T)
    return (gates * normalized).reshape(x.shape).mean(1), normalized


def attention(w, h):
    def turned(x, norm):
        x, angles = rms(x, w[norm]), (np.arange(len(x))[:, None] * 2341.0 ** (-np.arange(8) / 8))[:, None]
        pairs = (x[..., :8] + 1j * x[..., 8:16]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag, x[..., 16:]], -1)

    q, gate = np.split((h @ w["attn_q"].T).reshape(len(h), 4, 64), 2, -1)
    k, v = ((h @ w[name].T).reshape(len(h), 2, 32).repeat(2, 1) for name in ("attn_k", "attn_v"))
    shares = np.tril(np.exp(np.einsum("thd,shd->hts", turned(q, "attn_q_norm"), turned(k, "attn_k_norm")) / 32**0.5))
    mixed = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v) * sigmoid(gate)
    return mixed.reshape(len(h), -1) @ w["attn_output"].T


def experts(w, h):
    scores = np.exp(h @ w["ffn_gate_inp"].T)
    hidden = silu(h @ w["ffn_gate_exps"].swapaxes(1, 2)) * (h @ w["ffn_up_exps"].swapaxes(1, 2))
    routed = np.einsum("te,etd->td", scores / scores.sum(-1, keepdims=True), hidden @ w["ffn_down_exps"].swapaxes(1, 2))
    shared = silu(h @ w["ffn_gate_shexp"].T) * (h @ w["ffn_up_shexp"].T) @ w["ffn_down_shexp"].T
    return routed + sigmoid(h @ w["ffn_gate_inp_shexp"].T) * shared


def head(w, tokens, before):
    """The head's streams at each token, given the streams before each."""
    embedded = rms(w["token_embd"][tokens], w["enorm"])[:, None].repeat(4, 1)
    x = np.concatenate([embedded, rms(before, w["hnorm"].reshape(4, 64))], -1) @ w["eh_proj"].T
    for name, block in (("hc_attn", attention), ("hc_ffn", experts)):
        mixed, normalized = mix(w, name, x)
        x = x + 2 * sigmoid(normalized @ w[f"{name}_inject"].T / 4)[..., None] * block(w, mixed)[:, None]
    return x


@pytest.mark.slow
def test_its_head_drafts_from_all_the_models_streams_and_then_from_its_own(tmp_path, monkeypatch):
    rng, tensors = np.random.default_rng(0), tensors_of("qwen4exp")
    added = {name.replace("blk.3", "blk.4"): values for name, values in tensors.items() if name.startswith("blk.3")}
    own = {
        "enorm": rng.uniform(0.5, 1.5, 64),
        "hnorm": rng.uniform(0.5, 1.5, 256),
        "eh_proj": rng.normal(0, 0.1, (64, 128)),
    }
    own |= {f"hc_head_{kind}": tensors[f"blk.0.hc_ffn_{kind}.weight"] for kind in ("norm", "down", "up")}
    added |= {f"blk.4.nextn.{name}.weight": values.astype(np.float32) for name, values in own.items()}
    keys = STEADY | {".block_count": 5, ".nextn_predict_layers": 1, ".attention.compress_ratios": [0, 0, 0, 4, 4]}
    w = {
        name[:-7].removeprefix("blk.4.").removeprefix("nextn."): v.astype(float)
        for name, v in (tensors | added).items()
    }

    drafts, draft = [], DraftModel.draft

    def recorded(drafter, lengths):
        for sequence, tokens in (made := draft(drafter, lengths)).items():
            page = download(drafter.runner.device, sequence.pages[0].memory[0])[
                layout.hidden_state_offset(0) : layout.page
            ]
            streams = (page.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(-1, 4, 64)
            drafts.append((sequence.tokens[:], streams[: len(sequence.tokens) - 1], tokens))
        return made

    always_draft(monkeypatch, 3)
    monkeypatch.setattr(DraftModel, "draft", recorded)
    with load(write(tmp_path / "model.gguf", "qwen4exp", keys, added), 200, parallel=3) as model:
        layout = model.engine.runner.network.layout
        generations = [endless(model, prompt(size), 7, temperature=0, seed=0) for size in (2, 40)]
        outcomes = serve(model.engine, dict.fromkeys(generations, 0))
        assert sum(len(tokens) for *_, tokens in drafts) > 15
        for context, streams, tokens in drafts:
            assert error(mix(w, "output_hc", streams)[0] @ w["output"].T, model.logits(context[:-1])) <= TOLERANCE
            before = np.concatenate([np.zeros((1, 4, 64)), streams])
            for length, token in enumerate(tokens):
                before = np.concatenate([before, head(w, context + tokens[:length], before)[-1:]])
                logits = w["output"] @ mix(w, "hc_head", before[-1:])[0][0]
                assert logits.max() - logits[token] <= 4 * TOLERANCE * logits.std()
        for generation, pieces in outcomes.items():
            assert_own_logits(model, generation, pieces)
