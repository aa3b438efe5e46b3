"""The gated delta net against its definition, token by token, in float64."""

import numpy as np
import pytest

from tests.ops.test_linear import silu
from tests.rig import error, open_rig, read
from vkinfer.ops.delta_net import DeltaShape, DeltaState, delta_net
from vkinfer.ops.norm import Norm


def reference(shape, projections, taps, decays, gains):
    heads, tokens = shape.value_heads, len(projections)
    raw, gates, betas, alphas = np.split(projections, np.cumsum([shape.channels, heads * shape.value, heads]), axis=1)
    padded = np.pad(raw, [(shape.taps - 1, 0), (0, 0)])
    mixed = silu(sum(padded[tap : tap + tokens] * taps[:, tap] for tap in range(shape.taps)))
    q, k, v = np.split(mixed, shape.key_heads * shape.key * np.array([1, 2]), axis=1)
    q, k = (np.tile(x, heads // shape.key_heads).reshape(tokens, heads, -1) for x in (q, k))
    q, k = (x / np.sqrt((x**2).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    state, outputs = np.zeros((heads, shape.key, shape.value)), []
    for t in range(tokens):
        state *= np.exp(decays[:, 0] * np.logaddexp(0, alphas[t] + decays[:, 1]))[:, None, None]
        delta = (v[t].reshape(heads, -1) - np.einsum("hkv,hk->hv", state, k[t])) / (1 + np.exp(-betas[t, :, None]))
        state += k[t, :, :, None] * delta[:, None]
        outputs.append(np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(shape.key))
    normed = outputs / np.sqrt(np.square(outputs).mean(axis=-1, keepdims=True) + 1e-3) * gains
    return normed.reshape(tokens, -1) * silu(gates)


@pytest.mark.parametrize(
    ("shape", "disabled"), [(DeltaShape(2, 4, 128, 128, 4), []), (DeltaShape(1, 3, 22, 50, 3), ["subgroups"])], ids=str
)
def test_batches_and_single_tokens_continue_each_other(shape, disabled):
    rng, heads = np.random.default_rng(0), shape.value_heads
    projections = rng.normal(size=(45, shape.channels + heads * (shape.value + 2)))
    taps, gains = rng.normal(size=(shape.channels, shape.taps)), rng.uniform(0.5, 1.5, shape.value)
    decays = np.stack([-np.geomspace(0.1, 16, heads), np.linspace(5, -6, heads)], axis=1)
    expected = reference(shape, projections, taps, decays, gains)
    with open_rig(disabled) as rig:
        state = DeltaState(rig.allocate, shape)
        taps, decays, gains = (rig.put(values.astype(np.float32)) for values in (taps, decays, gains))
        for start, end, count in [(0, 2, 32), (2, 3, 1), (3, 24, 32), (24, 25, 1), (25, 45, 32), (0, 1, 1)]:
            step = rig.step(count, end - start, start)
            output = delta_net(step, rig.rows(projections[start:end], count), state, taps, decays, Norm(gains, 1e-3))
            output.buffer.view()[:] = 0xFF
            rig.run(step.stages)
            assert error(read(output)[: end - start], expected[start:end]) < 1e-5
            assert np.isnan(read(output)[end - start :]).all(), "rows past the batch were written"
