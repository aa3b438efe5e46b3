"""Routing, and experts through every kernel that multiplies, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.test_linear import FLOATS, PATHS, silu
from tests.rig import error, open_rig, random_tensor, read
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.experts import into_experts, out_of_experts
from vkinfer.ops.few_rows import SplitTile, TeamTile
from vkinfer.ops.routing import ByToken, Gating, route
from vkinfer.ops.weights import WeightLoader

EXPERT_PATHS = PATHS | {
    "few choices": replace(PATHS["few-matrices"], tile=SplitTile(2, 8, 2)),
    "routing fused": PATHS["matvec-float"],
    "a few by token": replace(PATHS["matvec-float"], tokens=3),
}


def choose(scores, used):
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, :used]
    weights = np.exp(np.take_along_axis(scores, chosen, axis=1).astype(float))
    return chosen, weights / weights.sum(axis=1, keepdims=True)


@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(st.integers(8, 300), st.integers(1, 8))
def test_the_best_are_chosen_and_ties_go_to_the_first(experts, used):
    scores = np.random.default_rng(experts).integers(-20, 20, (9, experts)).astype(np.float32) / 4
    with open_rig() as rig:
        step = rig.step(9)
        routing = route(step, rig.rows(scores), experts, used)
        rig.run(step.stages)
        chosen, weights = choose(scores, used)
        assert (routing.chosen.view(np.uint32).reshape(9, used) == chosen).all()
        assert error(routing.weights.view(np.float32).reshape(9, used), weights) < 1e-5


GATINGS = {
    "DeepSeek-V2": (160, 6, Gating(normalized=False, scale=16, groups=8, used_groups=3)),
    "DeepSeek-V3": (256, 8, Gating(sigmoid=True, scale=2.5, groups=8, used_groups=4, biased=True)),
    "odd groups": (9, 3, Gating(sigmoid=True, groups=3, used_groups=2, biased=True, scaled=True)),
    "sigmoids as they are": (30, 4, Gating(sigmoid=True, normalized=False)),
    "a softmax with biases": (70, 2, Gating(biased=True)),
}


def gate(scores, used, gating, biases, scales):
    powers = np.exp(scores.astype(float))
    affinities = powers / (1 + powers if gating.sigmoid else powers.sum(axis=1, keepdims=True))
    merits = (affinities + biases * gating.biased).reshape(len(scores), gating.groups, -1)
    of_groups = np.sort(merits)[..., -2 if gating.sigmoid else -1 :].sum(axis=-1)
    merits[of_groups < np.sort(of_groups)[:, [-gating.used_groups]]] = -np.inf
    chosen = np.argsort(-merits.reshape(scores.shape), axis=1)[:, :used]
    weights = np.take_along_axis(affinities, chosen, axis=1)
    weights /= weights.sum(axis=1, keepdims=True) if gating.normalized else 1
    return chosen, weights * gating.scale * (scales[chosen] if gating.scaled else 1)


@pytest.mark.parametrize("name", GATINGS)
@pytest.mark.parametrize("way", ["alone", "without subgroups", "fused"])
def test_each_kind_of_gating_weighs_experts_without_a_gate_matrix(name, way):
    (experts, used, gating), rng, tokens = GATINGS[name], np.random.default_rng(0), 1 if way == "fused" else 9
    x, scores = (rng.normal(size=(tokens, columns)).astype(np.float32) for columns in (32, experts))
    biases, scales = rng.normal(-0.5, 0.1, experts), rng.uniform(1, 2, experts)
    tensor, ups = random_tensor("F16", experts * 6, 32)
    with open_rig(["subgroups"] * (way == "without subgroups")) as rig:
        if way == "fused":
            rig.workspace.capabilities = replace(rig.workspace.capabilities, cpu=False)
        adjustments = rig.loader.array(np.concatenate([biases, scales], dtype=np.float32))
        step, y = rig.step(tokens), rig.rows(np.zeros((0, 6)), tokens * used)
        routing = route(step, rig.rows(scores), experts, used, replace(gating, adjustments=adjustments))
        if way == "fused":
            activate = epilogues.activate(y, Activation.SQUARED_RELU, routing.weights)
            into_experts(step, "up", rig.rows(x), rig.loader.experts([[tensor]], experts), routing, activate)
        rig.run(step.stages)
        assert len(step.stages) == 1
        chosen, weights = gate(scores, used, gating, biases, scales)
        assert (routing.chosen.view(np.uint32).reshape(tokens, used) == chosen).all()
        assert error(routing.weights.view(np.float32).reshape(tokens, used), weights) < 1e-5
        if way == "fused":
            hidden = np.maximum(ups.reshape(experts, 6, 32)[chosen[0]] @ x[0], 0) ** 2 * weights.T
            assert error(read(y).ravel(), hidden.ravel()) < FLOATS


@pytest.mark.parametrize("gating", [Gating(), Gating(sigmoid=True, groups=2, used_groups=1)], ids=["plain", "groups"])
def test_scores_that_are_nan_still_choose_real_experts(gating):
    scores = np.array([[np.nan] * 10, [-np.nan] * 10, [1, np.nan, -np.inf, *range(7)]], np.float32)
    with open_rig() as rig:
        step = rig.step(3)
        routing = route(step, rig.rows(scores), 10, 3, gating)
        rig.run(step.stages)
        assert all(len(set(row) & set(range(10))) == 3 for row in routing.chosen.view(np.uint32).reshape(3, 3).tolist())
        assert np.isnan(routing.weights.view(np.float32)[:3]).all()
        assert gating.sigmoid or np.isnan(routing.weights.view(np.float32)).all()


@pytest.mark.parametrize(
    ("path", "name", "hidden", "per_buffer"),
    [
        ("matvec-float", "F16", 38, 5),
        ("matvec-int8", "MXFP4", 96, 2),
        ("portable-float", "F16", 38, 2),
        ("portable-int8", "Q8_0", 96, 2),
        ("few-int8", "Q8_0", 96, 2),
        ("coopmat", "Q8_0", 96, 5),
        ("registers", "Q8_0", 96, 2),
        ("few choices", "Q8_0", 96, 2),
        ("routing fused", "F16", 38, 2),
        ("a few by token", "F16", 38, 2),
    ],
)
def test_a_gated_mixture_with_biases(path, name, hidden, per_buffer):
    fused = path in ("routing fused", "a few by token")
    path, rng, experts, used, width = EXPERT_PATHS[path], np.random.default_rng(0), 5, 3, 64
    x, scores = (rng.normal(size=(path.tokens, columns)).astype(np.float32) for columns in (width, experts))
    scores[:, 0] += 9  # more tokens than a tile holds
    scores[:, 3] -= 9  # and none
    (gate, gates), (up, ups) = (random_tensor(name, experts * hidden, width, seed) for seed in (1, 2))
    down, downs = random_tensor(name, experts * width, hidden, 3)
    inner, outer = (rng.normal(0, 0.3, (experts, *shape)).astype(np.float32) for shape in ((hidden, 2), (width,)))
    with open_rig(**path.rig) as rig:
        rig.force(path.tile)
        if path.tokens == 1 or fused:
            rig.workspace.capabilities = replace(rig.workspace.capabilities, cpu=not fused)
        each = rig.loader.experts([[gate, up]], experts).bytes_each
        rig.loader = WeightLoader(rig.loader.allocate, per_buffer * each)
        first = replace(rig.loader.experts([[gate, up]], experts), biases=rig.loader.array(inner))
        second = replace(rig.loader.experts([[down]], experts), biases=rig.loader.array(outer))
        assert first.per_buffer == per_buffer % experts

        count = 1 if path.tokens == 1 else 4 if fused else 32
        step, y = rig.step(count, path.tokens, decodes=fused), rig.rows(x, count)
        routing = route(step, rig.rows(scores, count), experts, used)
        between = routing.hidden(step, hidden)
        gated = epilogues.gated(between, Activation.SILU, weights=routing.weights)
        into_experts(step, "in", rig.rows(x, count), first, routing, gated)
        out_of_experts(step, "out", between, second, routing, epilogues.store(y))
        rig.run(step.stages)
        ours = read(y)
        assert ("route" in [stage.name for stage in step.stages]) != fused

    both = [(x @ matrix.T).reshape(-1, experts, hidden) + inner[..., i] for i, matrix in enumerate((gates, ups))]
    results = np.einsum("teh,ewh->tew", silu(both[0]) * both[1], downs.reshape(experts, width, hidden)) + outer
    chosen, weights = choose(scores, used)
    expected = (np.take_along_axis(results, chosen[..., None], axis=1) * weights[..., None]).sum(axis=1)
    assert error(ours[: path.tokens], expected) < 2 * path.tolerance  # two multiplications in a row
    assert np.isnan(ours[path.tokens :]).all(), "rows past the batch were written"


def test_a_few_sequences_get_tiles_of_a_few_tokens_without_nvidias_fragments():
    rng, experts, used, width = np.random.default_rng(0), 16, 2, 64
    x, scores = (rng.normal(size=(7, columns)).astype(np.float32) for columns in (width, experts))
    scores[:, 0] += 9  # more tokens than a tile holds
    tensor, weights = random_tensor("F16", experts * 38, width)
    with open_rig() as rig:
        rig.workspace.capabilities = replace(rig.workspace.capabilities, cpu=False)
        rig.workspace.tiles[ByToken(experts, used, 8)] = False
        step, y = rig.step(8, 7, decodes=True), rig.rows(np.zeros((0, 38)), 8 * used)
        routing = route(step, rig.rows(scores, 8), experts, used)
        into_experts(step, "in", rig.rows(x, 8), rig.loader.experts([[tensor]], experts), routing, epilogues.store(y))
        rig.run(step.stages)
        ours = read(y)[: 7 * used].reshape(7, used, 38)
        assert [(type(tile), tile.tokens) for tile in rig.workspace.tiles.values() if tile] == [(TeamTile, 4)]
    chosen, _ = choose(scores, used)
    assert error(ours, np.einsum("tw,turw->tur", x, weights.reshape(experts, 38, width)[chosen])) < FLOATS
