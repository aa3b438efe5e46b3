"""Latent attention against NumPy in float64, which expands each head's keys from the latents as the paper does."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops.test_attention import FLOATS, HALVES, ROUNDING, decoded, force, new_cache
from tests.ops.test_attention_coopmat import emulated
from tests.ops.test_linear import BYTE_BLOCKS
from tests.rig import error, open_rig, random_tensor, read
from vkinfer.gpu.description import MatrixShape
from vkinfer.ops import epilogues
from vkinfer.ops.attention_tiles import LatentAttention, LatentTile, ScalarTile
from vkinfer.ops.batch import PAGE, StepShape
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.head_linear import head_linear
from vkinfer.ops.heads import Rope
from vkinfer.ops.kv_cache import LatentHeads
from vkinfer.ops.latent_attention import LatentProjections, attend_to_latents
from vkinfer.ops.norm import Norm

PLAIN, GAIN = 24, 1.2
SINES = 5e-4  # Vulkan promises 11 bits
SMALL = LatentHeads(5, 1, 40 + 12, latent=40)
GLM, DEEPSEEK = LatentHeads(20, 1, 576, latent=512), LatentHeads(128, 1, 576, latent=512)

BATCHES = {
    "decode": (StepShape(1, decodes=1), [(133, 1)]),
    "first token": (StepShape(1, decodes=1), [(0, 1)]),
    "deep decode": (StepShape(1, decodes=1, deep=True), [(530, 1)]),
    "decodes": (StepShape(4, decodes=4), [(70, 1), (0, 1), (128, 1)]),
    "deep decodes": (StepShape(4, decodes=4, deep=True), [(3, 1), (520, 1)]),
    "drafts": (StepShape(16), [(120, 11)]),
    "decodes and prompts": (StepShape(32, 4, 2, deep=True), [(300, 1), (0, 1), (120, 13), (0, 11)]),
}


class Layer:
    """One layer's weights and cache on a rig."""

    def __init__(self, rig, heads, kv_type="f16"):
        self.rig, self.heads, self.kv_type, self.rotary = rig, heads, kv_type, heads.size - heads.latent
        self.layout, self.cache = new_cache(heads, kv_type)
        tensor, weights = random_tensor("F16", heads.count * heads.latent, PLAIN)
        self.absorption, self.k_b = rig.loader.stacked(tensor), weights.reshape(heads.count, heads.latent, PLAIN)
        self.gains = np.random.default_rng(0).uniform(0.5, 1.5, heads.latent)
        self.norm = Norm(rig.put(self.gains, np.float32), 0.1)
        self.frequencies = 1e4 ** -np.linspace(0, 1, self.rotary // 2)
        self.rope = Rope.load(rig.loader, self.frequencies, self.rotary, split_pairs=False, gain=GAIN)

    def random(self, seed, count):
        """Queries as [token, head, dimension], and keys. Either part of a score has a deviation of about 1.5."""
        rng = np.random.default_rng(seed)
        queries = rng.normal(size=(count, self.heads.count, PLAIN + self.rotary))
        queries[..., :PLAIN] *= 6 / np.sqrt(PLAIN * self.heads.latent) / self.k_b.std()
        queries[..., PLAIN:] *= 4 / np.sqrt(self.rotary)
        return queries, rng.normal(size=(count, self.heads.size))

    def attend(self, step, queries, keys):
        rig, rows, each = self.rig, step.shape.rows, queries.reshape(-1, queries.shape[-1])
        parts = (rig.rows(part, rows * self.heads.count) for part in np.split(each, [PLAIN], axis=1))
        inputs = LatentProjections(*parts, rig.rows(keys, rows))
        return attend_to_latents(step, inputs, self.absorption, self.norm, self.rope, self.cache, 0.25)

    def fill(self, kept, queries, keys):
        """Runs only the dispatch that writes the cache."""
        step = self.rig.batch(StepShape(len(keys) + 1, prompts=1), [kept.chunk(0, len(keys))])
        self.attend(step, queries[:1], keys)
        self.rig.run([replace(step.stages[-2], commands=step.stages[-2].commands[-1:])])

    def cached(self, kept, count, dtype):
        pages = [kept.pages[at // PAGE].view()[self.cache.offset :] for at in range(0, count, PAGE)]
        rows = np.concatenate(pages).reshape(1, len(pages) * PAGE, -1)[:, :count].copy()
        return decoded(self.cache, rows, dtype)[:, 0]

    def turned(self, pairs):
        """For rows that begin at position 0."""
        turns = GAIN * np.exp(1j * np.arange(len(pairs))[:, None] * self.frequencies)
        return (pairs.copy().view(complex) * turns.reshape(len(pairs), *[1] * (pairs.ndim - 2), -1)).view(float)

    def expected(self, kept, queries, keys, start, dtype):
        """The cache is checked against the keys, and attention is computed from the cache as `dtype` holds it."""
        latents, turning = np.split(keys, [self.heads.latent], axis=1)
        normalized = latents / np.sqrt((latents**2).mean(axis=1, keepdims=True) + 0.1) * self.gains
        cached = self.cached(kept, len(keys), dtype)
        assert error(cached, np.hstack([normalized, self.turned(turning)])) < ROUNDING[self.kv_type] + SINES
        latents, turning = np.split(cached, [self.heads.latent], axis=1)
        expanded = (latents @ self.k_b).swapaxes(1, 2)  # [head, dimension, key]
        scores = queries[start:, :, :PLAIN].swapaxes(0, 1) @ expanded
        scores += self.turned(queries[..., PLAIN:])[start:].swapaxes(0, 1) @ turning.T
        scores = np.where(np.tri(len(keys), dtype=bool)[start:], 0.25 * scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (weights @ latents / weights.sum(axis=-1, keepdims=True)).swapaxes(0, 1).reshape(-1, self.heads.latent)


def check(layer, shape, spans, change=None):
    """Attends for a batch with a sequence for each (start, tokens), and returns the largest error."""
    rig, sequences = layer.rig, []
    for seed, (start, tokens) in enumerate(spans):
        kept, (queries, keys) = rig.kept(start + tokens, layer.layout), layer.random(seed, start + tokens)
        if change:
            change(queries, keys)
        if start:
            layer.fill(kept, queries, keys[:start])
        sequences.append((kept, queries, keys, start))
    chunks = [kept.chunk(start, len(keys) - start) for kept, _, keys, start in sequences]
    step = rig.batch(shape, chunks, min(shape.decodes, sum(tokens == 1 for _, tokens in spans)))
    output = layer.attend(step, *(np.concatenate([each[part][each[3] :] for each in sequences]) for part in (1, 2)))
    rig.run(step.stages)
    on_matrices = any(each.path.stem == "attention_latent" for stage in step.stages for each in stage.kernels)
    dtype = np.float16 if on_matrices else np.float64  # the matrix hardware takes a quantized cache as halves
    expected = np.concatenate([layer.expected(*sequence, dtype) for sequence in sequences])
    assert np.isnan(read(output)[len(expected) :]).all(), "rows past the batch were written"
    return error(read(output)[: len(expected)], expected)


def force_attention(rig, choose):
    """Attention gets the tile `choose(problem)`, and the linear layers their defaults."""
    default = rig.workspace.tile
    force(rig, lambda problem: (choose if isinstance(problem, LatentAttention) else default)(problem), decodes=True)


def force_matrices(rig, **changes):
    if not LatentAttention(SMALL, KV_FORMATS["f16"], 1, False).in_slices(rig.workspace):
        pytest.skip("the device's matrices are not used for attention")
    force_attention(rig, lambda problem: replace(problem.in_slices(rig.workspace)[0], **changes))


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_without_matrices(name):
    with open_rig(["fp16", "coopmat"]) as rig:
        assert check(Layer(rig, SMALL), *BATCHES[name]) < (
            10 * FLOATS if rig.capabilities.cpu else HALVES
        )  # a GPU has coarser sines


@pytest.mark.parametrize(
    ("kv_type", "tile"),
    [
        ("q8_0", ScalarTile(64, 8, 2, splits=3, ahead=True)),
        ("bf16", ScalarTile(32, 4, 1).varied(strided=True)),
        ("q4_0", ScalarTile(32, 4, 2, splits=2).varied(strided=True, rolled=True)),
    ],
)
@pytest.mark.slow
def test_scalar_tiles_and_formats(kv_type, tile):
    with open_rig() as rig:
        force_attention(rig, lambda problem: replace(tile, threads=max(tile.threads, rig.capabilities.subgroup_size)))
        assert check(Layer(rig, SMALL, kv_type), *BATCHES["decode"]) < SINES


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.slow
def test_a_batch_on_matrices(name):
    with open_rig(needs="coopmat") as rig:
        force_matrices(rig, **{"splits": 3} if name in ("decode", "first token", "decodes") else {})
        assert check(Layer(rig, SMALL), *BATCHES[name]) < HALVES


@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
@pytest.mark.slow
def test_a_quantized_cache_whose_keys_are_split(kv_type):
    with open_rig(needs="coopmat") as rig:
        force_matrices(rig, splits=3)
        assert check(Layer(rig, SMALL, kv_type), *BATCHES["decode"]) < HALVES


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("heads", [GLM, DEEPSEEK], ids=["GLM", "DeepSeek"])
@pytest.mark.slow
def test_real_sizes_with_the_default_tiles(heads, kv_type):
    with open_rig() as rig:
        del rig.workspace.fragments  # so that it probes, as a model's does
        batches = [*BATCHES.values(), (StepShape(256, prompts=1), [(300, 200)])]
        if rig.capabilities.cpu:
            if (heads, kv_type) != (GLM, "f16"):
                pytest.skip("one of these is enough for a CPU")
            batches = [BATCHES["decode"], (StepShape(32, prompts=1), [(20, 5)])]
        layer = Layer(rig, heads, kv_type)
        assert max(check(layer, *batch) for batch in batches) < HALVES


OTHER_GPUS = {
    "subgroups of 32": LatentTile(MatrixShape(16, 16, 16), 4, 2, 32),
    "subgroups of 64": LatentTile(MatrixShape(16, 16, 16), 2, 1, 64, splits=2),
    "Xe1": LatentTile(MatrixShape(8, 8, 16), 4, 1, 8),
}


@pytest.mark.parametrize("name", OTHER_GPUS)
@pytest.mark.slow
def test_with_another_gpus_matrices(name):
    """Each subgroup has a slice of the latent, and only the first has a matrix of the rest."""
    with emulated() as rig:
        force_attention(rig, lambda problem: OTHER_GPUS[name])
        layer = Layer(rig, LatentHeads(5, 1, 64 + 12, latent=64))
        assert check(layer, StepShape(32, 4, 2), [(20, 1), (10, 9)]) < HALVES


@pytest.mark.slow
def test_sums_are_scaled_as_the_scores_rise():
    def rising(queries, keys):
        """By far more than a half can hold, and in one head only. The last pair hardly turns."""
        queries[:, 1, -2], keys[:, -2] = 20, np.linspace(-8, 8, len(keys))
        queries[:, [0, 2, 3, 4], -2:] = 0

    with open_rig(needs="coopmat") as rig:
        force_matrices(rig)
        assert check(Layer(rig, SMALL), StepShape(32, prompts=1), [(200, 9)], rising) < 2 * HALVES


@pytest.mark.parametrize("needs", [None, pytest.param("coopmat", marks=pytest.mark.slow)])
def test_a_prompts_row_keeps_its_bits_in_any_step(needs):
    with open_rig(needs=needs) as rig:
        if needs:
            force_matrices(rig)
        layer, results = Layer(rig, SMALL), []
        queries, keys = layer.random(0, 150)
        for start, end, shape in [(90, 150, StepShape(64, prompts=1)), (131, 141, StepShape(32, prompts=1))]:
            layer.fill(kept := rig.kept(end, layer.layout), queries, keys[:start])
            step = rig.batch(shape, [kept.chunk(start, end - start)])
            output = layer.attend(step, queries[start:end], keys[start:end])
            rig.run(step.stages)
            results.append(read(output).reshape(shape.rows, -1)[131 - start : 141 - start].view(np.uint32))
        assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("format", "rows", "columns", "count", "decodes", "needs"),
    [
        ("Q4_K", 34, 512, 1, True, None),
        ("Q5_0", 70, 192, 4, True, None),
        ("F16", 6, 20, 16, True, None),
        ("Q8_0", 70, 192, 64, False, None),
        pytest.param("Q5_0", 70, 192, 32, False, "fragments", marks=pytest.mark.slow),
        pytest.param("Q4_K", 34, 512, 32, False, "fragments", marks=pytest.mark.slow),
        pytest.param("Q4_K", 34, 512, 64, False, "coopmat", marks=pytest.mark.slow),
    ],
)
def test_each_head_has_its_own_matrix(format, rows, columns, count, decodes, needs):
    with open_rig(["int-dot"], needs=needs) as rig:
        heads, used = 3, count - count // 3
        tensor, weights = random_tensor(format, heads * rows, columns)
        x, y = np.random.default_rng(0).normal(size=(used, heads, columns)), rig.blank(count, heads * rows)
        step, inputs = rig.step(count, used, decodes), rig.rows(x.reshape(-1, columns), count * heads)
        head_linear(step, "test", inputs, heads, rig.loader.stacked(tensor), epilogues.store(y))
        rig.run(step.stages)
        expected = np.einsum("thc,hrc->thr", x, weights.reshape(heads, rows, columns)).reshape(used, -1)
        in_bytes = step.stages[-1].kernels[0].path.stem == "matmul_int8"
        assert error(read(y)[:used], expected) < (FLOATS if count <= 8 else BYTE_BLOCKS if in_bytes else HALVES)
        assert np.isnan(read(y)[used:]).all()
