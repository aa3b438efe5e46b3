"""Every architecture against the logits that transformers gave for a tiny model of it, with random weights."""

import numpy as np
import pytest

from tests.engine.models import DATA, TOLERANCE, fixture, load
from tests.rig import error

NAMES = sorted(path.stem for path in DATA.glob("*.npz") if path.stem != "llama")


@pytest.mark.parametrize("name", NAMES)
def test_logits_agree_with_transformers_at_any_chunk_size(name):
    path, tokens, expected = fixture(name)
    with load(path) as model:
        errors = {chunk: error(model.logits(tokens, chunk), expected) for chunk in (1, 7, None)}
        (piece,) = model.generate(tokens[:30], 1, temperature=0)  # the way that keeps only the last row
    assert max(errors.values()) <= (2e-2 if name == "gpt-oss" else TOLERANCE), errors
    assert piece.token == np.argmax(expected[29])
