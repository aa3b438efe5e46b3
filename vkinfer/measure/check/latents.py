"""The cases of latent attention, at the real models' sizes, and of the matrices that each of its heads has."""

from dataclasses import replace
from functools import partial

import numpy as np

from vkinfer.measure.check.formulas import EPSILON, rms_norm, softmax
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness, reader, tokens_for
from vkinfer.measure.check.tensors import random_weights
from vkinfer.ops import epilogues
from vkinfer.ops.batch import StepShape
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.head_linear import head_linear
from vkinfer.ops.heads import Rope
from vkinfer.ops.kv_cache import CacheLayout, LatentHeads
from vkinfer.ops.latent_attention import LatentProjections, attend_to_latents
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step

_REAL, _SMALL = LatentHeads(20, 1, 576, latent=512), LatentHeads(3, 1, 40, latent=32)
_PLAIN = 32
_CACHED_HALVES = 3e-3  # what f16 loses of keys, of which RoPE has turned some by a sine of 11 bits


def _attention(shape: StepShape, start: int, used: int, harness: Harness) -> Expectation:
    """One sequence, with `start` tokens in the cache and `used` in the batch."""
    heads = _SMALL if harness.capabilities.cpu else _REAL  # a CPU takes long to compile for large heads
    rng, layout, end = np.random.default_rng(0), CacheLayout(KV_FORMATS["f16"]), start + used
    cache, rotary, scale = layout.kv_cache(heads), heads.size - heads.latent, heads.size**-0.5
    frequencies, gains = 1e4 ** -np.linspace(0, 1, rotary // 2), rng.uniform(0.5, 1.5, heads.latent)
    tensor, weights = random_weights("F16", heads.count * heads.latent, _PLAIN)
    absorption, norm = harness.loader.stacked(tensor), Norm(harness.put(gains), EPSILON)
    rope = Rope.load(harness.loader, frequencies, rotary, split_pairs=False)
    plain = rng.normal(0, _PLAIN**-0.5 / weights.std(), (used, heads.count, _PLAIN))
    turning = rng.normal(size=(used, heads.count, rotary))
    keys, kept = rng.normal(size=(end, heads.size)), harness.kept(end, layout)

    def attend(step: Step, keys: Array) -> Rows:
        rows = step.shape.rows
        queries = [harness.rows(part.reshape(used * heads.count, -1), rows * heads.count) for part in (plain, turning)]
        inputs = LatentProjections(queries[0], queries[1], harness.rows(keys, rows))
        return attend_to_latents(step, inputs, absorption, norm, rope, cache, scale)

    earlier, step = (
        harness.alone(start, kept.chunk(0, start)),
        harness.batch(shape, [kept.chunk(start, used)], shape.decodes),
    )
    attend(earlier, keys[:start])
    output = attend(step, keys[start:])
    compress = replace(earlier.stages[-2], commands=earlier.stages[-2].commands[-1:])  # the cache needs no more

    turns = np.exp(1j * np.arange(end)[:, None] * frequencies)
    latents, turned_keys = rms_norm(keys[:, : heads.latent]) * gains, keys[:, heads.latent :].view(complex) * turns
    scores = plain.swapaxes(0, 1) @ (latents @ weights.reshape(heads.count, heads.latent, _PLAIN)).swapaxes(1, 2)
    scores += (turning.view(complex) * turns[start:, None]).view(float).swapaxes(0, 1) @ turned_keys.view(float).T
    shares = softmax(np.where(np.tri(end, dtype=bool)[start:], scale * scores, -np.inf))
    expected = (shares @ latents).swapaxes(0, 1).reshape(-1, heads.latent)
    return Expectation(step.stages, reader(output, len(expected)), expected, _CACHED_HALVES, 2, [compress])


def _head_matrices(count: int, harness: Harness) -> Expectation:
    heads, rows, columns, used = 3, 70, 192, tokens_for(count)
    tensor, weights = random_weights("Q8_0", heads * rows, columns)
    x, y = np.random.default_rng(0).normal(size=(used, heads, columns)), harness.blank(count, heads * rows)
    step, inputs = harness.step(count, used), harness.rows(x.reshape(-1, columns), count * heads)
    head_linear(step, "heads", inputs, heads, harness.loader.stacked(tensor), epilogues.store(y))
    expected = np.einsum("thc,hrc->thr", x, weights.reshape(heads, rows, columns)).reshape(used, -1)
    return Expectation(step.stages, reader(y, used), expected)


CASES = (
    Case("latent attention", "decode", partial(_attention, StepShape(1, decodes=1), 170, 1)),
    Case("latent attention", "prefill", partial(_attention, StepShape(32, prompts=1), 120, 22)),
    Case("latent attention", "heads' matrices, decode", partial(_head_matrices, 1)),
    Case("latent attention", "heads' matrices, prefill", partial(_head_matrices, 32)),
)
