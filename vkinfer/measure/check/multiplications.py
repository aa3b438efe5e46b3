"""The cases that multiply by weights. Ops choose kernels and tiles as for a model, so the sizes choose among them."""

from dataclasses import replace
from functools import partial

import numpy as np

from vkinfer.measure.check.formulas import EPSILON, rms_norm, silu, softmax
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness, reader, tokens_for
from vkinfer.measure.check.tensors import random_weights, subnormal_weights, whole_steps
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.expert_cache import ExpertCache
from vkinfer.ops.expert_slots import slot_bytes
from vkinfer.ops.experts import into_experts, out_of_experts
from vkinfer.ops.few_rows import FusedRows
from vkinfer.ops.formats import FORMATS, GROUP
from vkinfer.ops.linear import linear
from vkinfer.ops.matmul import Family, FamilyChoice
from vkinfer.ops.matvec import Matvec
from vkinfer.ops.norm import Norm
from vkinfer.ops.routing import ByToken, route
from vkinfer.ops.weights import LowRank, Matrix

_INT8_STEPS = 127


def _linear(format: str, rows: int, columns: int, count: int, harness: Harness, decodes: bool = False) -> Expectation:
    """With a norm before it and a residual after it."""
    rng, used = np.random.default_rng(0), tokens_for(count)
    tensor, weights = random_weights(format, rows, columns)
    residual, gains = rng.normal(size=(used, rows)), rng.uniform(0.5, 1.5, columns)
    x = whole_steps(rng, _INT8_STEPS, (used, columns)) / gains
    step, y, norm = harness.step(count, used, decodes), harness.rows(residual, count), Norm(harness.put(gains), EPSILON)
    linear(step, "linear", harness.rows(x, count), harness.loader.stacked(tensor), epilogues.accumulate(y), norm)
    return Expectation(step.stages, reader(y, used), residual + rms_norm(x) * gains @ weights.T)


def _on_int8_matrices(harness: Harness) -> Expectation | None:
    if not harness.workspace.byte_fragments:
        return None
    rows, columns = 154, 512  # of no other case, since they share their tiles
    harness.workspace.tiles[FamilyChoice(rows, columns, (FORMATS["Q4_K"],))] = Family.INT8
    return _linear("Q4_K", rows, columns, 512, harness)


def _fused(harness: Harness) -> Expectation:
    (rows, columns), workspace = _LARGE, harness.workspace
    problem = FusedRows(Matvec((FORMATS["Q4_K"],), rows, columns // GROUP))
    workspace.tiles[problem] = problem.tile(workspace)
    return _linear("Q4_K", rows, columns, 4, harness, decodes=True)


def _subnormal_scales(count: int, harness: Harness) -> Expectation:
    (rows, columns), used = _SMALL, tokens_for(count)
    tensor, weights = subnormal_weights(rows, columns)
    x = whole_steps(np.random.default_rng(0), _INT8_STEPS, (used, columns))
    step, y = harness.step(count, used), harness.blank(count, rows)
    linear(step, "linear", harness.rows(x, count), harness.loader.stacked(tensor), epilogues.store(y))
    return Expectation(step.stages, reader(y, used), x @ weights.T)


def _adapted(harness: Harness) -> Expectation:
    """One token through two layers that have LoRAs. The first adds to the rows that the second reads."""
    rng, width, rank, step = np.random.default_rng(0), 608, 19, harness.step(1, 1)
    (x, residual), gains = rng.normal(size=(2, 1, width)), rng.uniform(0.5, 1.5, width).astype(np.float32)

    def layer(seed: int) -> tuple[Matrix, Array]:
        shapes = enumerate([(width, width), (rank, width), (width, rank)], seed)
        drawn = [random_weights("F16", rows, columns, each) for each, (rows, columns) in shapes]
        plain, *factors = (harness.loader.stacked(tensor) for tensor, _ in drawn)
        weights, down, up = (values.astype(float) for _, values in drawn)
        return replace(plain, adapter=LowRank(*factors)), weights + up @ down

    (first, first_merged), (second, second_merged) = layer(0), layer(3)
    stream, y = harness.rows(residual, 1), harness.blank(1, width)
    linear(step, "first", harness.rows(x, 1), first, epilogues.accumulate(stream))
    linear(step, "second", stream, second, epilogues.store(y), Norm(harness.put(gains), EPSILON))
    return Expectation(step.stages, reader(y, 1), rms_norm(residual + x @ first_merged.T) * gains @ second_merged.T)


def _experts(format: str, count: int, harness: Harness, slots: int = 0, by_token: bool = False) -> Expectation:
    """Routing, a gated layer into the chosen experts, and the layer out of them, maybe through a cache of `slots`."""
    rng, used = np.random.default_rng(0), tokens_for(count)
    experts, choices, width, hidden = 6, 2, 128, 96
    harness.workspace.tiles[ByToken(experts, choices, count)] = by_token
    x, scores = whole_steps(rng, _INT8_STEPS, (used, width)) / 8, rng.normal(size=(used, experts))
    (gate, gates), (up, ups) = (random_weights(format, experts * hidden, width, seed) for seed in (1, 2))
    down, downs = random_weights(format, experts * width, hidden, 3)

    step, y = harness.step(count, used, by_token), harness.blank(count, width)
    routing = route(step, harness.rows(scores, count), experts, choices)
    matrices, cache = [harness.loader.experts([run], experts) for run in ([gate, up], [down])], None
    if slots:
        memory = harness.arena.allocate(slots * slot_bytes(matrices))
        cache = ExpertCache([matrices], [memory], harness.loader, harness.arena)
        matrices = cache.fetch(step, matrices, routing)
    between = routing.hidden(step, hidden)
    gated = epilogues.gated(between, Activation.SILU, weights=routing.weights)
    into_experts(step, "in", harness.rows(x, count), matrices[0], routing, gated)
    out_of_experts(step, "out", between, matrices[1], routing, epilogues.store(y))
    if cache:
        cache.complete(step)

    shares = softmax(np.where(scores >= np.sort(scores)[:, [-choices]], scores, -np.inf))
    inner = (silu(x @ gates.T) * (x @ ups.T)).reshape(used, experts, hidden)
    expected = np.einsum("te,teh,ewh->tw", shares, inner, downs.reshape(experts, width, hidden))
    return Expectation(step.stages, reader(y, used), expected, multiplications=2)


_SMALL, _LARGE = (150, 512), (150, 4096)  # as rows and columns

CASES = (
    *(Case("mat-vec", name, partial(_linear, name, *_SMALL, 1)) for name in ("F16", "Q4_K", "Q6_K", "IQ2_XS", "TQ2_0")),
    Case("mat-vec", "Q8_0, long rows", partial(_linear, "Q8_0", *_LARGE, 1)),
    Case("mat-vec", "Q6_K, subnormal scales", partial(_subnormal_scales, 1)),
    Case("mat-vec", "with LoRAs", _adapted),
    Case("matmul", "Q6_K, subnormal scales", partial(_subnormal_scales, 32)),
    Case("matmul", "F16, 32 tokens", partial(_linear, "F16", *_SMALL, 32)),
    Case("matmul", "BF16, 32 tokens", partial(_linear, "BF16", *_SMALL, 32)),
    Case("matmul", "Q4_K, 32 tokens", partial(_linear, "Q4_K", *_SMALL, 32)),
    Case("matmul", "Q4_K, int8 matrices", _on_int8_matrices),
    Case("matmul", "Q8_0, 512 tokens", partial(_linear, "Q8_0", *_SMALL, 512)),
    Case("matmul", "Q8_0, long rows, 512 tokens", partial(_linear, "Q8_0", *_LARGE, 512)),
    Case("few rows", "Q4_K, 4 sequences", _fused),
    Case("few rows", "Q4_K, 8 sequences", partial(_linear, "Q4_K", *_LARGE, 8, decodes=True)),
    Case("few rows", "Q6_K, 32 sequences", partial(_linear, "Q6_K", *_SMALL, 32, decodes=True)),
    Case("experts", "MXFP4, decode", partial(_experts, "MXFP4", 1)),
    Case("experts", "MXFP4, 4 sequences", partial(_experts, "MXFP4", 4, by_token=True)),
    Case("experts", "MXFP4, prefill", partial(_experts, "MXFP4", 32)),
    Case("expert cache", "MXFP4, decode", partial(_experts, "MXFP4", 1, slots=3)),
    Case("expert cache", "MXFP4, prefill", partial(_experts, "MXFP4", 32, slots=3)),
)
