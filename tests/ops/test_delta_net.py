"""The gated delta net against its definition, token by token, in float64."""

from itertools import pairwise

import numpy as np
import pytest

from tests.ops.test_linear import silu
from tests.rig import error, open_rig, read
from vkinfer.ops.batch import StepShape
from vkinfer.ops.delta_net import DeltaPrompts, DeltaShape, Reading, delta_net
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.norm import Norm


def reference(shape, projections, taps, decays, gains):
    heads, tokens = shape.value_heads, len(projections)
    raw, gates, betas, alphas = np.split(projections, np.cumsum([shape.channels, heads * shape.value, heads]), axis=1)
    padded = np.pad(raw, [(shape.taps - 1, 0), (0, 0)])
    mixed = silu(sum(padded[tap : tap + tokens] * taps[:, tap] for tap in range(shape.taps)))
    q, k, v = np.split(mixed, shape.key_heads * shape.key * np.array([1, 2]), axis=1)
    q, k = (x.reshape(tokens, shape.key_heads, -1) for x in (q, k))
    sharing = heads // shape.key_heads
    q, k = (x.repeat(sharing, axis=1) if shape.grouped else np.tile(x, (sharing, 1)) for x in (q, k))
    q, k = (x / np.sqrt((x**2).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    state, outputs = np.zeros((heads, shape.key, shape.value)), []
    for t in range(tokens):
        state *= np.exp(decays[:, 0] * np.logaddexp(0, alphas[t] + decays[:, 1]))[:, None, None]
        delta = (v[t].reshape(heads, -1) - np.einsum("hkv,hk->hv", state, k[t])) / (1 + np.exp(-betas[t, :, None]))
        state += k[t, :, :, None] * delta[:, None]
        outputs.append(np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(shape.key))
    normed = outputs / np.sqrt(np.square(outputs).mean(axis=-1, keepdims=True) + 1e-3) * gains
    return normed.reshape(tokens, -1) * (1 / (1 + np.exp(-gates)) if shape.sigmoid_gates else silu(gates))


class Layer:
    """A delta net with random weights, and three sequences for it."""

    def __init__(self, rig, shape):
        rng, heads, self.rig, self.shape = np.random.default_rng(0), shape.value_heads, rig, shape
        self.projections = rng.normal(size=(3, 70, shape.channels + heads * (shape.value + 2)))
        taps, gains = rng.normal(size=(shape.channels, shape.taps)), rng.uniform(0.5, 1.5, shape.value)
        decays = np.stack([-np.geomspace(0.1, 16, heads), np.linspace(5, -6, heads)], axis=1)
        self.expected = [reference(shape, rows, taps, decays, gains) for rows in self.projections]
        layout = CacheLayout(KV_FORMATS["f16"], state=64)
        offset = layout.recurrent_state(shape.state_bytes)
        self.kept = [rig.kept(70, layout) for _ in self.projections]
        taps, decays, gains = (rig.put(values.astype(np.float32)) for values in (taps, decays, gains))
        self.arguments = shape, offset, taps, decays, Norm(gains, 1e-3)

    def run(self, step_shape, decodes, spans, tolerance):
        """A span is (sequence, start, end). Drafts leave all their states in the sequence's own."""
        chunks = [self.kept[index].chunk(start, end - start) for index, start, end in spans]
        if step_shape.verifies:
            chunks = [chunk._replace(states=chunk.states * len(chunk.tokens)) for chunk in chunks]
        step = self.rig.batch(step_shape, chunks, decodes)
        rows, right = (np.vstack([of[i][a:b] for i, a, b in spans]) for of in (self.projections, self.expected))
        output = delta_net(step, self.rig.rows(rows, step_shape.rows), *self.arguments)
        self.rig.run(step.stages)
        assert error(read(output)[: len(rows)], right) < tolerance
        assert np.isnan(read(output)[len(rows) :]).all(), "rows past the batch were written"
        return read(output)[: len(rows)]


PROMPT, HALVES = StepShape(32, prompts=1), 1.5e-3


@pytest.mark.parametrize(
    ("shape", "options", "tolerance"),
    [
        (DeltaShape(2, 4, 128, 128, 4), {}, 1e-5),
        (DeltaShape(2, 6, 22, 50, 3, grouped=True, sigmoid_gates=True), {"disabled": ["subgroups"]}, 1e-5),
        (DeltaShape(2, 4, 32, 64, 4), {"needs": "fragments"}, HALVES),
        pytest.param(DeltaShape(2, 6, 128, 128, 3, True), {"needs": "fragments"}, HALVES, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_batches_and_single_tokens_continue_each_other(shape, options, tolerance):
    with open_rig(**options) as rig:
        rig.force(Reading.CHUNKS if rig.workspace.fragments else Reading.TOKENS, DeltaPrompts)
        layer = Layer(rig, shape)
        for step_shape, decodes, spans in [
            (PROMPT, 0, [(0, 0, 2)]),
            (StepShape(1, decodes=1), 1, [(0, 2, 3)]),
            (StepShape(64, 2, 2), 1, [(0, 3, 4), (2, 0, 21), (1, 0, 17)]),
            (StepShape(4, decodes=4), 3, [(1, 17, 18), (2, 21, 22), (0, 4, 5)]),
            (StepShape(64, 2, 2), 2, [(2, 22, 23), (1, 18, 19), (0, 5, 45)]),
            (StepShape(64, 2, 2), 0, [(0, 45, 47), (1, 19, 32)]),
            (StepShape(8), 0, [(0, 47, 51), (1, 32, 34)]),
            (PROMPT, 0, [(0, 51, 70)]),
            (StepShape(1, decodes=1), 1, [(0, 0, 1)]),
        ]:
            layer.run(step_shape, decodes, spans, tolerance)


def test_chunks_give_the_same_bits_wherever_steps_end_and_can_be_continued_by_tokens():
    with open_rig(needs="fragments") as rig:
        rig.force(Reading.CHUNKS, DeltaPrompts)
        layer = Layer(rig, DeltaShape(2, 4, 32, 64, 4))
        whole = layer.run(StepShape(128, prompts=1), 0, [(0, 0, 60)], HALVES)
        cut = [layer.run(PROMPT, 0, [(0, *span)], HALVES) for span in pairwise((0, 1, 3, 15, 17, 32, 33, 60))]
        assert np.array_equal(np.vstack(cut), whole)
        rig.force(Reading.TOKENS, DeltaPrompts)
        layer.run(PROMPT, 0, [(0, 60, 70)], HALVES)
