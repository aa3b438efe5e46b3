"""Mamba-2 and the short convolution against their definitions, token by token, in float64."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.ops.test_linear import PATHS, silu
from tests.rig import error, open_rig, random_tensor, read
from vkinfer.ops import epilogues
from vkinfer.ops.batch import StepShape
from vkinfer.ops.convolution import Convolution, short_convolution
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.linear import linear
from vkinfer.ops.mamba import MambaShape, StateSpace, state_space
from vkinfer.ops.norm import Norm

LENGTH = 70
STEPS = [  # each with its number of decoding rows, and its spans of (sequence, start, end)
    (StepShape(32, prompts=1), 0, [(0, 0, 2)]),
    (StepShape(1, decodes=1), 1, [(0, 2, 3)]),
    (StepShape(64, 2, 3), 1, [(0, 3, 4), (2, 0, 32), (1, 0, 17)]),
    (StepShape(4, decodes=4), 3, [(1, 17, 18), (2, 32, 33), (0, 4, 5)]),
    (StepShape(64, 2, 3), 0, [(2, 33, 34), (1, 18, 19), (0, 5, 63)]),
    (StepShape(8), 0, [(1, 19, 25), (2, 34, 35)]),  # drafts, of which the last ones are dropped
    (StepShape(8), 0, [(2, 35, 38), (1, 23, 26)]),
    (StepShape(32, prompts=1), 0, [(2, 36, 60)]),
    (StepShape(4, decodes=4), 3, [(0, 0, 1), (2, 60, 61), (1, 24, 25)]),
    (StepShape(32, prompts=2), 0, [(0, 1, 3), (1, 25, 47)]),
    (StepShape(32, prompts=2), 0, [(0, 3, 31), (1, 47, 49)]),
    (StepShape(8), 0, [(0, 31, 34), (1, 49, 50)]),
]


def convolve(x, taps, biases):
    padded = np.pad(x, [(taps.shape[1] - 1, 0), (0, 0)])
    return sum(padded[tap : tap + len(x)] * taps[:, tap] for tap in range(taps.shape[1])) + biases


def mamba(shape, projections, taps, biases, heads):
    z, channels, steps = np.split(projections, [shape.inner, -shape.heads], axis=1)
    x, b, c = np.split(silu(convolve(channels, taps, biases)), [shape.inner, -shape.groups * shape.state], axis=1)
    b, c = (v.reshape(LENGTH, shape.groups, -1).repeat(shape.heads // shape.groups, axis=1) for v in (b, c))
    x, (rates, skips, step_biases) = x.reshape(LENGTH, shape.heads, -1), heads.T
    state, outputs = 0, []
    for t, step in enumerate(np.logaddexp(0, steps + step_biases)):
        state = state * np.exp(rates * step)[:, None, None] + np.einsum("h,hp,hn->hpn", step, x[t], b[t])
        outputs.append(np.einsum("hpn,hn->hp", state, c[t]) + skips[:, None] * x[t])
    return np.reshape(outputs, z.shape) * silu(z)


def check_steps(rig, layout, layer, projections, expected, tolerance):
    kept, after = [rig.kept(LENGTH, layout) for _ in projections], {}
    for shape, decodes, spans in STEPS:
        chunks = []
        for index, start, end in spans:
            chunk = kept[index].chunk(start, end - start)
            states = [after.get((index, start), chunk.states[0])]
            states += [rig.arena.allocate(layout.state).address for _ in range(start + 1, end) if shape.verifies]
            after |= {(index, end - back): state for back, state in enumerate(reversed(states))}
            chunks.append(chunk._replace(states=states))
        step = rig.batch(shape, chunks, decodes)
        rows, right = (np.vstack([of[i][start:end] for i, start, end in spans]) for of in (projections, expected))
        output = layer(step, rig.rows(rows, shape.rows))
        rig.run(step.stages)
        assert error(read(output)[: len(rows)], right) < tolerance, spans
        assert np.isnan(read(output)[len(rows) :]).all(), "rows past the batch were written"


@pytest.mark.parametrize(
    ("shape", "taps", "disabled", "shared_memory"),
    [
        (MambaShape(4, 64, 2, 128), 4, [], None),
        (MambaShape(3, 38, 1, 22), 3, ["subgroups"], None),
        pytest.param(MambaShape(2, 80, 2, 200), 5, [], 32 << 10, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_mamba_carries_on_through_prompts_decodes_and_drafts(shape, taps, disabled, shared_memory):
    rng, layout = np.random.default_rng(0), CacheLayout(KV_FORMATS["f16"], state=64)
    projections = rng.normal(size=(3, LENGTH, shape.projections))
    taps, biases = (rng.normal(size=size).astype(np.float32) for size in ((shape.channels, taps), shape.channels))
    rates, step_biases = -np.geomspace(16, 0.05, shape.heads), np.linspace(2, -3, shape.heads)
    heads = np.column_stack([rates, rng.normal(size=shape.heads), step_biases]).astype(np.float32)
    expected = [mamba(shape, rows, taps, biases, heads) for rows in projections]
    with open_rig(disabled) as rig:
        if shared_memory:
            rig.workspace.capabilities = replace(rig.capabilities, shared_memory=shared_memory)
        layer = StateSpace.load(rig.loader, layout, shape, taps, biases, heads)
        check_steps(rig, layout, lambda step, rows: state_space(step, rows, layer), projections, expected, 2e-5)


def test_a_prompts_token_gets_the_same_bits_wherever_steps_end():
    rng, shape, layout = np.random.default_rng(0), MambaShape(4, 64, 2, 128), CacheLayout(KV_FORMATS["f16"])
    projections, results = rng.normal(size=(LENGTH, shape.projections)), []
    weights = (rng.uniform(-1, 0, size).astype(np.float32) for size in ((shape.channels, 4), shape.channels, (4, 3)))
    with open_rig() as rig:
        layer = StateSpace.load(rig.loader, layout, shape, *weights)
        for ends in ([0, 69], [0, 1, 3, 15, 17, 32, 47, 48, 50, 69]):
            kept, outputs = rig.kept(LENGTH, layout), []
            for start, end in [*pairwise(ends), (69, 70)]:
                count = 1 if start == 69 else 128 if end - start > 32 else 32
                step = rig.alone(count, kept.chunk(start, end - start))
                output = state_space(step, rig.rows(projections[start:end], count), layer)
                rig.run(step.stages)
                outputs.append(read(output)[: end - start])
            results.append(np.vstack(outputs))
    assert np.isfinite(results).all() and (results[0] == results[1]).all()


@pytest.mark.parametrize(("channels", "taps"), [(256, 3), (50, 8), (7, 1)])
def test_a_short_convolution_carries_on_through_prompts_decodes_and_drafts(channels, taps):
    rng, layout = np.random.default_rng(0), CacheLayout(KV_FORMATS["f16"], state=64)
    b, c, x = rng.normal(size=(3, 3, LENGTH, channels))
    taps, biases = (rng.normal(size=size).astype(np.float32) for size in ((channels, taps), channels))
    expected = c * [convolve(product, taps, biases) for product in b * x]
    with open_rig() as rig:
        layer, projections = Convolution.load(rig.loader, layout, taps, biases), np.concatenate([b, c, x], axis=-1)
        check_steps(rig, layout, lambda step, rows: short_convolution(step, rows, layer), projections, expected, 1e-5)


@pytest.mark.parametrize(
    ("path", "size"),
    [("matvec-int8", 512), ("matvec-float", 96), ("few-int8", 64), ("registers", 512), ("int8-matrices", 512)],
)
def test_the_output_layer_normalizes_each_group(path, size):
    path, rng, groups = PATHS[path], np.random.default_rng(0), 3
    x = rng.normal(size=(path.tokens, groups, size)) * [[0.1], [1], [300]]
    gains, (tensor, weights) = rng.uniform(0.5, 1.5, groups * size), random_tensor("Q5_0", 46, groups * size)
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        rig.workspace.capabilities = replace(rig.workspace.capabilities, cpu=False)
        count, norm = 32 if path.tokens > 1 else 1, Norm(rig.put(gains, np.float32), 0.01)
        step, y = rig.step(count, path.tokens), rig.blank(count, 46)
        rows = rig.rows(x.reshape(path.tokens, -1), count)
        linear(step, "output", rows, rig.loader.stacked(tensor), epilogues.store(y), norm, groups)
        rig.run(step.stages)
        ours = read(y)[: path.tokens]
    normalized = (x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 0.01)).reshape(path.tokens, -1)
    assert error(ours, normalized * gains @ weights.T) < path.tolerance
    assert ("norm" in [stage.name for stage in step.stages]) == (size == 96)
