"""Embedders and rerankers beside transformers, and how they take many texts, long ones and wrong ones."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader, GGUFValueType, GGUFWriter

import vkinfer
from tests.embedders import EMBEDDERS, RERANKERS, Tiny, distance, unit
from tests.engine.models import load as load_llama
from tests.rig import best_device
from vkinfer import PromptTooLong, VkinferError
from vkinfer.engine.encoder_plan import device_bytes
from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import read_gguf
from vkinfer.loading import plan_for
from vkinfer.text.framing import Framer

HALVES = 5e-3  # keys and values are rounded to halves, and on a GPU so are the inputs of matmuls


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def model(tiny):
    with tiny.load() as model:
        yield model


def rewritten(path, keys=(), tensors=()):
    """A copy of a GGUF file with other keys and tensors. None removes one."""
    reader, keys, tensors = GGUFReader(path), dict(keys), dict(tensors)
    writer = GGUFWriter(target := path.with_name("other.gguf"), reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in keys:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, data in ({tensor.name: tensor.data for tensor in reader.tensors} | tensors).items():
        if data is not None:
            writer.add_tensor(name, data)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return target


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_are_those_of_transformers(tmp_path, name):
    tiny = Tiny(name, tmp_path)
    with tiny.load() as model:
        rows, raw = model.embed(tiny.texts), model.embed(tiny.texts, normalize=False)
    assert rows.dtype == np.float32 and distance(rows, tiny.unit_rows) < HALVES
    assert distance(raw, tiny.expected["rows"]) < HALVES * np.linalg.norm(raw, axis=1).max()


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_are_those_of_transformers(tmp_path, name):
    tiny = Tiny(name, tmp_path)
    with tiny.load() as model:
        assert model.rerank(tiny.query, tiny.texts) == pytest.approx(tiny.expected["scores"], abs=HALVES)
        assert model.rerank(tiny.query, []).shape == (0,)
        with pytest.raises(PromptTooLong, match=r"document 2 has \d+ tokens, but the model takes 256"):
            model.rerank(tiny.query, ["a", "a " * 300])
        with pytest.raises(VkinferError, match="a reranker"):
            model.embed(["a"])


def test_a_decoder_that_reranks_gives_the_probability_of_yes(tmp_path):
    """Its prompt is made to be the text that the same weights embed, so the last hidden state is known."""
    tiny, answers = Tiny("qwen3", tmp_path), np.random.default_rng(0).normal(0, 0.1, (2, 64)).astype(np.float32)
    keys = {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": "{query}{document}<|endoftext|>"}
    path, text = rewritten(tiny.gguf(), keys, {"cls.output.weight": answers}), tiny.texts[0]
    yes, no = np.exp(answers @ tiny.expected["rows"][0])
    with vkinfer.load(path, device=best_device().index) as model:
        assert model.rerank(text[:20], [text[20:]]) == pytest.approx([yes / (yes + no)], abs=HALVES)
        (cut,) = Framer(model.prompter.metadata, model.tokenizer, 9).pairs("{document}", [text], truncate=True)
        assert len(cut.tokens) == 9 and model.tokenizer.decode(cut.tokens).endswith("<|endoftext|>")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_quantized_weights_stay_near(tmp_path, name):
    tiny = Tiny(name, tmp_path)
    with tiny.load("q8_0") as model:
        assert (model.embed(tiny.texts) * tiny.unit_rows).sum(axis=1).min() > 0.999


def test_a_text_s_vector_doesn_t_depend_on_its_neighbours(model, tiny):
    order = np.random.default_rng(0).choice(len(tiny.texts), 400, p=[0.02, 0.4, 0.4, 0.06, 0.06, 0.03, 0.03])
    assert distance(model.embed(tiny.texts[index] for index in order), tiny.unit_rows[order]) < HALVES
    assert distance(model.embed(tiny.texts[2:3]), tiny.unit_rows[2:3]) < HALVES
    assert model.embed([]).shape == (0, 40)


def test_steps_are_filled_with_no_padding(model, tiny):
    framed = Framer(model.prompter.metadata, model.tokenizer, model.ctx).texts(tiny.texts * 100)
    steps = [sum(len(text.tokens) for text in batch) for batch in model.runner.batches(framed)]
    assert sum(steps) == 100 * tiny.expected["lengths"].sum()
    assert all(0 <= model.plan.limits.rows - rows < tiny.expected["lengths"].max() for rows in steps[:-1])


def test_memory_doesn_t_grow_with_the_texts(model):
    """Keeping a text's tokens or its row would take 150 bytes or more. Python's own caches fill up by about 2."""
    steps, texts = model.embeddings(repeat("")), 0
    tracemalloc.start()
    try:
        for _ in range(8):
            next(steps)
        before = tracemalloc.get_traced_memory()[0]
        while texts < 2048:
            texts += len(next(steps))
        grown = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert grown < 25 * texts
    assert model.runner.workspace.scratch.size <= max(model.plan.scratch, 16 << 20)


def test_threads_share_a_model_and_an_abandoned_call_leaves_it_sound(model, tiny):
    next(model.embeddings([""] * 2000))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda index: model.embed([tiny.texts[index]] * 5), range(7)))
    assert distance(results, tiny.unit_rows[:, None].repeat(5, axis=1)) < HALVES


def test_dimensions_keep_the_first_ones(model, tiny):
    assert distance(model.embed(tiny.texts, dimensions=16), unit(tiny.unit_rows[:, :16])) < HALVES


def test_a_long_text_is_refused_with_both_counts_or_cut(model):
    with pytest.raises(PromptTooLong, match="Text 300 has 302 tokens, but the model takes 256"):
        model.embed([""] * 299 + ["a " * 300])
    assert distance(model.embed(["a " * 254 + "the " * 50], truncate=True), model.embed(["a " * 254])) < 1e-6


@pytest.mark.parametrize(
    ("asked", "answer", "kept"), [(2, 30, (2, 7)), (30, 3, (6, 3)), (20, 30, (4, 5)), (30, 20, (5, 4))]
)
def test_a_pair_is_cut_where_it_is_longer(model, asked, answer, kept):
    (pair,) = Framer(model.prompter.metadata, model.tokenizer, 12).pairs("a " * asked, ["the " * answer], True)
    assert (
        model.tokenizer.decode(pair.tokens)
        == f"[CLS]{' '.join(['a'] * kept[0])}[SEP]{' '.join(['the'] * kept[1])}[SEP]"
    )
    assert pair.second == kept[0] + 2


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.embed("one text"), "list of texts"),
        (lambda model: model.embed(["a", None]), "must be a string"),
        (lambda model: model.embed(["\ud800"]), "lone surrogate"),
        (lambda model: model.embed(["a"], dimensions=41), "from 1 to the model's 40"),
        (lambda model: model.embed(["a"], dimensions=0), "from 1 to the model's 40"),
        (lambda model: model.rerank("a", ["b"]), "an embedding model"),
        (lambda model: model.generate("a"), "an embedding model"),
        (lambda model: model.chat([{"role": "user", "content": "a"}]), "an embedding model"),
        (lambda model: model.chat_many([]), "an embedding model"),
        (lambda model: model.logits([1]), "an embedding model"),
    ],
)
def test_wrong_uses_are_refused(model, use, message):
    with pytest.raises(VkinferError, match=message):
        use(model)


def test_a_chat_model_says_that_it_doesn_t_embed():
    with load_llama() as model, pytest.raises(VkinferError, match="generates text"):
        model.embed(["a"])


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("bert", {"bert.pooling_type": 7}, {}, "pooling_type"),
        ("bert", {"bert.attention.causal": True}, {}, "attention.causal"),
        ("bert", {"bert.attention.max_alibi_bias": 8.0}, {}, "max_alibi_bias"),
        ("bert", {}, {"blk.0.attn_norm_2.weight": np.ones(64, np.float32)}, "attn_norm_2"),
        ("bert", {}, {"token_embd_norm.weight": None}, "token_embd_norm"),
        ("bert-reranker", {}, {"cls.weight": None}, "lacks the pooler"),
        ("qwen3", {"qwen3.attention.causal": False}, {}, "attention.causal"),
    ],
)
def test_files_with_other_maths_are_refused(tmp_path, name, keys, tensors, message):
    with pytest.raises(VkinferError, match=message):
        vkinfer.load(rewritten(Tiny(name, tmp_path).gguf(), keys, tensors))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda old: old | {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("1_Pooling/config.json", lambda old: {"pooling_mode_max_tokens": True}, "pools by max_tokens"),
        ("2_Dense/config.json", lambda old: old | {"activation_function": "ReLU"}, "activation_function"),
        ("modules.json", lambda old: [*old, {"type": "LayerNorm", "path": "3"}], "LayerNorm"),
        ("modules.json", lambda old: [old[0], old[1] | {"path": "../bert"}], "no folder beside it"),
        ("modules.json", lambda old: [old[0], old[1] | {"path": "absent"}], "has no absent/config.json"),
        ("modules.json", lambda old: {"a": 1}, "not a list of modules"),
        ("tokenizer.json", lambda old: old | {"normalizer": {"type": "NFKC"}}, "otherwise than BERT"),
    ],
)
def test_checkpoints_that_a_file_can_t_describe_are_refused(tmp_path, file, change, message):
    with pytest.raises(VkinferError, match=message):
        Tiny("bert", tmp_path).edit(file, change).gguf()


def test_older_checkpoints_and_files_are_tokenized_alike(tmp_path):
    """They have only vocab.txt, and don't say whether the model is cased."""
    for name in ("bert", "nomic-bert"):
        tiny = Tiny(name, tmp_path)
        expected = [*map(vkinfer.load_tokenizer(tiny.gguf()).encode, tiny.texts)]
        words = json.loads((tiny.folder / "tokenizer.json").read_text())["model"]["vocab"]
        (tiny.folder / "vocab.txt").write_text("\n".join(sorted(words, key=words.get)), "utf-8")
        (tiny.folder / "tokenizer.json").unlink()
        unsaid = {f"tokenizer.ggml.normalizer.{key}": None for key in ("lowercase", "strip_accents")}
        assert [*map(vkinfer.load_tokenizer(rewritten(tiny.gguf(), unsaid)).encode, tiny.texts)] == expected


def test_short_memory_makes_steps_smaller_and_then_texts_shorter(tmp_path):
    file = read_gguf(Tiny("bert", tmp_path).gguf())

    def plan(**settings):
        return plan_for(file, LoadSettings(**settings), best_device().index)[2]

    smaller = plan()
    while smaller.ctx == 256:
        larger, smaller = smaller, plan(max_memory=device_bytes(smaller) - 1)
        assert smaller.limits.rows < larger.limits.rows and device_bytes(smaller) < device_bytes(larger)
    assert smaller.ctx == 128 and "128 tokens" in smaller.notes[0]
    with pytest.raises(VkinferError, match="needs"):
        plan(ctx=256, max_memory=device_bytes(smaller))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_real_models_agree_with_transformers(name):
    expected = np.load(Path(__file__).parents[1] / "data" / "embedders" / "real-embeddings.npz")
    try:
        vkinfer.load_tokenizer(name)
    except VkinferError as error:
        pytest.skip(f"The model can't be downloaded: {error}")
    with vkinfer.load(name, device=best_device().index) as model:
        if model.reranks:
            scores = model.rerank(str(expected["query"]), expected["texts"].tolist())
            assert scores == pytest.approx(expected["scores"], abs=0.02)
        else:
            assert (model.embed(expected["texts"].tolist()) * expected[name.partition("/")[2]]).sum(1).min() > 0.9999
