"""Hyper-connections and n-gram embeddings against NumPy."""

import numpy as np
import pytest

from tests.rig import error, open_rig
from vkinfer.measure.check.streams import hyper_connection, ngram_embeddings, ngram_memory
from vkinfer.ops.formats import FORMATS
from vkinfer.ops.ngrams import NgramTable


def worst_error(case, *arguments, disabled=()):
    with open_rig(disabled) as rig:
        expectation = case(*arguments, rig)
        for stages in filter(None, (expectation.earlier, expectation.stages)):
            rig.run(stages)
        return error(expectation.read(), expectation.expected)


@pytest.mark.parametrize(
    ("formats", "streams", "width", "rank", "count", "disabled"),
    [
        (("F16", "F32", "BF16"), 3, 96, 20, 1, []),
        (("F32", "F32", "F16"), 2, 160, 101, 4, ["subgroups"]),
        (("F32", "F32", "F16"), 3, 64, 101, 32, []),
        (("Q8_0", "F32", "Q5_0"), 5, 96, 64, 16, []),
    ],
    ids=str,
)
def test_a_hyper_connection_in_floats(formats, streams, width, rank, count, disabled):
    options = {"disabled": [*disabled, "coopmat", "int-dot", "fp16"]}
    assert worst_error(hyper_connection, formats, streams, width, rank, count, **options) < 3e-5


@pytest.mark.slow
@pytest.mark.parametrize(("count", "tolerance"), [(1, 3e-5), (8, 2e-3), (64, 1e-2)])
@pytest.mark.parametrize("width", [2048, 2560])
def test_a_hyper_connection_of_qwen4s_sizes(width, count, tolerance):
    assert worst_error(hyper_connection, ("Q4_K", "Q8_0", "Q5_0"), 4, width, 320, count) < tolerance


@pytest.mark.parametrize(("format", "width"), [("BF16", 9), ("IQ4_NL", 160), ("Q8_0", 128), ("IQ3_S", 256)])
def test_the_device_decodes_the_rows_that_the_host_looked_up(format, width):
    assert worst_error(ngram_embeddings, format, width) < 1e-6


@pytest.mark.parametrize("sizes", [(4, 64, 4, 3, 1), (3, 96, 3, 4, 32), (2, 1056, 2, 2, 32)], ids=str)
def test_ngrams_are_gated_and_convolved_across_steps(sizes):
    assert worst_error(ngram_memory, *sizes) < 1e-5


@pytest.mark.parametrize("length", [9, 700])
def test_each_head_hashes_its_own_length_and_none_looks_past_a_boundary(length):
    rng, boundary = np.random.default_rng(0), 2
    multipliers, sizes = rng.integers(1 << 55, 1 << 60, 4) | 1, np.array([[53, 59], [61, 67], [71, 73]])
    starts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)
    rows = np.arange(sizes.sum(), dtype=np.float32).view(np.uint8).reshape(-1, 4)
    table = NgramTable(rows, FORMATS["F32"], sizes.size, multipliers, starts, sizes, boundary)
    texts, expected = rng.integers(0, 8, (2, length)).tolist(), []
    for text, start in zip(texts, (0, 2), strict=True):
        for place in range(start, length):
            gram, hashed = [text[place]], text[place] * int(multipliers[0])
            for back in range(1, 4):
                gram.append(boundary if back > place or boundary in gram[1:] else text[place - back])
                hashed ^= gram[back] * int(multipliers[back])
                expected += list(hashed % sizes[back - 1] + starts[back - 1])

    found = np.zeros(len(expected) + 1, np.float32)
    table.look_up([table.context(texts[0], 0) + texts[0], table.context(texts[1], 2) + texts[1][2:]], found.view("u1"))
    assert found.tolist() == [*expected, 0]
