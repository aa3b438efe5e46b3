"""Families with unusual attention under the engine: in batches, from the prefix cache, and with drafts."""

import numpy as np
import pytest

from tests.arch.variants import tensors_of, write
from tests.engine.models import DATA
from tests.engine.test_batching import assert_own_logits, endless, prompt, serve
from tests.engine.test_drafts import always_draft, load
from vkinfer.engine.draft_model import DraftModel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["deepseek2", "gemma2", "mistral3"])
def test_sequences_that_share_steps_and_a_prefix_keep_their_logits(name, monkeypatch):
    always_draft(monkeypatch, 3)
    with load(DATA / f"{name}.gguf", 200, parallel=3) as model:
        start, looping = prompt(135), prompt(6) * 4
        plans = [(start + prompt(4), 0), (prompt(5), 0), (start + prompt(9), 6), (looping, 7)]
        arrivals = {endless(model, tokens, 10, temperature=5, seed=0): at for tokens, at in plans}
        for generation, pieces in serve(model.engine, arrivals).items():
            assert_own_logits(model, generation, pieces)
        assert list(arrivals)[2].reused >= 128


@pytest.mark.parametrize("name", ["deepseek2", "glm4moe", "qwen3moe"])
def test_a_head_that_is_a_copy_of_its_model_drafts_what_the_model_says(name, tmp_path, monkeypatch):
    """The model has one layer, and its head has the same one, behind an `eh_proj` that passes the embedding on."""
    original = tensors_of(name)
    embeddings = original["token_embd.weight"].astype(np.float32)
    width, tensors = embeddings.shape[1], dict.fromkeys(key for key in original if key.startswith("blk."))
    for block in ("blk.0.", "blk.1."):
        tensors |= {key.replace("blk.1.", block): each for key, each in original.items() if key.startswith("blk.1.")}
    tensors["token_embd.weight"] = embeddings / np.sqrt(np.mean(embeddings**2, axis=1, keepdims=True))
    tensors["blk.1.nextn.eh_proj.weight"] = np.eye(width, 2 * width, dtype=np.float32)
    tensors["blk.1.nextn.enorm.weight"] = tensors["blk.1.nextn.hnorm.weight"] = np.ones(width, np.float32)
    path = write(tmp_path / "model.gguf", name, {".block_count": 2, ".nextn_predict_layers": 1}, tensors)

    always_draft(monkeypatch, 3)
    with load(path, 200, parallel=2) as model:
        speculation = model.engine.speculation
        outcomes = serve(model.engine, {endless(model, prompt(size), 17, temperature=0): 0 for size in (3, 122)})
        assert isinstance(speculation.drafter, DraftModel)
        assert speculation.accepted == speculation.drafted > 10
        for generation, pieces in outcomes.items():
            assert_own_logits(model, generation, pieces)
