"""The cases of Mamba-2 and of the short convolution. Each first reads some earlier tokens."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from vkinfer.measure.check.formulas import silu
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness, reader, tokens_for
from vkinfer.ops.convolution import Convolution, short_convolution
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.mamba import MambaShape, StateSpace, state_space
from vkinfer.ops.step import Rows, Step

_TAPS = 4
_TIME_STEPS = 3e-5  # a softplus takes a logarithm as small as 0.018, which Vulkan promises only to within 2^-21


def _mamba(count: int, harness: Harness) -> Expectation:
    rng, shape, layout = np.random.default_rng(0), MambaShape(2, 64, 1, 128), CacheLayout(KV_FORMATS["f16"])
    gates, inputs, steps = (
        rng.normal(size=(2 * tokens_for(count), n)) for n in (shape.inner, shape.channels, shape.heads)
    )
    rates, skips, biases = heads = rng.uniform(-1, -0.1, (3, shape.heads)).astype(np.float32)
    weights, convolved = _convolve(inputs)
    layer = StateSpace.load(harness.loader, layout, shape, *weights, heads.T)

    memory, recalled = np.zeros((shape.heads, shape.head_size, shape.state)), []
    for values, step in zip(silu(convolved), np.logaddexp(0, steps + biases), strict=True):
        x, (b, c) = values[: shape.inner].reshape(shape.heads, -1), values[shape.inner :].reshape(2, -1)
        memory = memory * np.exp(rates * step)[:, None, None] + (step[:, None] * x)[..., None] * b
        recalled.append((memory @ c + skips[:, None] * x).ravel())
    projections = np.hstack([gates, inputs, steps])
    add, expected = partial(state_space, layer=layer), np.array(recalled) * silu(gates)
    return replace(_in_two_steps(harness, count, layout, add, projections, expected), rounding=_TIME_STEPS)


def _short_convolution(count: int, harness: Harness) -> Expectation:
    (b, c, x), layout = (
        np.random.default_rng(0).normal(size=(3, 2 * tokens_for(count), 200)),
        CacheLayout(KV_FORMATS["f16"]),
    )
    weights, convolved = _convolve(b * x)
    layer = partial(short_convolution, convolution=Convolution.load(harness.loader, layout, *weights))
    return _in_two_steps(harness, count, layout, layer, np.hstack([b, c, x]), c * convolved)


def _convolve(inputs: Array) -> tuple[tuple[Array, Array], Array]:
    """Random taps and biases, and what they make of the inputs."""
    weights = np.random.default_rng(1).normal(size=(_TAPS + 1, inputs.shape[1])).astype(np.float32)
    padded = np.pad(inputs, [(_TAPS - 1, 0), (0, 0)])
    convolved = sum(padded[tap : tap + len(inputs)] * weights[tap] for tap in range(_TAPS)) + weights[-1]
    return (weights[:-1].T, weights[-1]), convolved


def _in_two_steps(
    harness: Harness,
    count: int,
    layout: CacheLayout,
    layer: Callable[[Step, Rows], Rows],
    projections: Array,
    expected: Array,
) -> Expectation:
    half, kept = len(projections) // 2, harness.kept(len(projections), layout)
    earlier, step = (harness.alone(count, kept.chunk(start, half)) for start in (0, half))
    layer(earlier, harness.rows(projections[:half], count))
    output = layer(step, harness.rows(projections[half:], count))
    return Expectation(step.stages, reader(output, half), expected[half:], earlier=earlier.stages)


CASES = (
    Case("Mamba-2", "decode", partial(_mamba, 1)),
    Case("Mamba-2", "prefill", partial(_mamba, 32)),
    Case("short convolution", "decode", partial(_short_convolution, 1)),
    Case("short convolution", "prefill", partial(_short_convolution, 32)),
)
