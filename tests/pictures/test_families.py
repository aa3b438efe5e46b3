"""Each projector against transformers: its processor's tokens, and its model's logits."""

import numpy as np
import pytest

from tests.engine.models import TOLERANCE
from tests.pictures.models import NAMES, chat, load, prompt_of, recorded


def errors(actual, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("name", [n if n == "qwen3vl" else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_tokens_and_logits_agree_with_transformers_at_any_chunk_size(name):
    first, second, tokens, places, expected = recorded(name)
    with load(name) as model:
        prompt = prompt_of(model, chat(first, second))
        is_text = np.ones(len(prompt.tokens), bool)
        for span in prompt.pictures:
            is_text[span.start : span.end] = False
        assert len(prompt.tokens) == len(tokens)
        assert np.array_equal(np.array(prompt.tokens)[is_text], tokens[is_text])

        for chunk in (128, 27, 1):  # 1 decodes what follows the last picture
            if chunk > 1 or name.startswith("qwen"):
                logits = np.concatenate([*model.engine.logits(list(prompt.tokens), chunk, prompt.pictures)])
                assert errors(logits[places], expected).max() <= TOLERANCE, chunk
        (piece,) = model.chat(chat(first, second), 1, temperature=0, logprobs=1, ignore_eos=True)
        last = expected[-1].astype(np.float64)
        token, logprob = piece.logprobs[1]
        assert logprob == pytest.approx(last[token] - np.log(np.exp(last).sum()), abs=0.05)
