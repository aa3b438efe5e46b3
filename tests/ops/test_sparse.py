"""Sparse attention against NumPy: the indexer's choice of blocks, through each attention kernel."""

import pytest

from tests.ops.test_attention import FLOATS, HALVES, force, in_floats
from tests.ops.test_attention_coopmat import EMULATED, emulated
from tests.rig import error, open_rig
from vkinfer.measure.check.sparse import sparse_attention
from vkinfer.ops.attention_tiles import FragmentTile, ScalarTile
from vkinfer.ops.batch import StepShape
from vkinfer.ops.kv_cache import Heads
from vkinfer.ops.sparse import IndexShape

HEADS, INDEX = Heads(6, 2, 32), IndexShape(3, 20, 4, 5)
PROMPTS = StepShape(64, prompts=3), [(122, 21), (0, 30), (7, 3)]
BATCHES = {  # a span is how many tokens a sequence has in the cache, and how many in the batch
    "decodes": (StepShape(8, decodes=8), [(0, 1), (22, 1), (23, 1), (127, 1), (128, 1), (131, 1), (255, 1)]),
    "deep decodes": (StepShape(4, decodes=4, deep=True), [(3, 1), (1500, 1), (603, 1)]),
    "decodes and prompts": (StepShape(64, 4, 3, deep=True), [(700, 1), (0, 1), (303, 1), (122, 21), (0, 2), (7, 30)]),
    "drafts": (StepShape(16), [(121, 9), (20, 6)]),
}


def check(rig, shape, spans, tolerance, heads=HEADS, index=INDEX):
    case = sparse_attention(heads, index, shape, spans, rig)
    rig.run(case.earlier)
    rig.run(case.stages)
    assert error(case.read(), case.expected) < tolerance


@pytest.mark.parametrize("name", BATCHES)
def test_a_ragged_batch(name):
    with in_floats() as rig:
        check(rig, *BATCHES[name], FLOATS)


def test_blocks_that_cross_pages_and_are_more_than_a_workgroup_takes_at_once():
    with open_rig(["fp16", "subgroups"]) as rig:
        for index, start in ((IndexShape(2, 8, 3, 40), 380), (IndexShape(2, 8, 1, 70), 8400)):
            check(rig, StepShape(8), [(start, 6)], FLOATS, Heads(1, 1, 16), index)


@pytest.mark.parametrize(
    "tile",
    [ScalarTile(32, 4, 2, splits=3, ahead=True), ScalarTile(32, 4, 2, splits=2).varied(strided=True, rolled=True)],
    ids=["ahead", "rolled"],
)
def test_a_lone_row_whether_or_not_it_chooses_the_block_that_it_ends(tile):
    with in_floats() as rig:
        rig.force(tile)
        for start in (0, 23, 27, 31, 35, 199, 200):
            check(rig, StepShape(1, decodes=1, deep=True), [(start, 1)], FLOATS)


@pytest.mark.parametrize(
    ("needs", "tile", "tolerance"),
    [
        (None, ScalarTile(32, 4, 2, sets=8).varied(strided=True, rolled=True), FLOATS),
        ("fragments", FragmentTile(2, 16, 32), HALVES),
    ],
    ids=["rolled", "in registers"],
)
def test_prompts_in_other_kernels(needs, tile, tolerance):
    with open_rig(needs=needs) as rig:
        force(rig, lambda problem: tile)
        check(rig, *PROMPTS, tolerance)


@pytest.mark.slow
def test_prompts_on_matrices_of_any_order():
    with emulated() as rig:
        force(rig, lambda problem: EMULATED["RDNA4"])
        check(rig, *PROMPTS, HALVES)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [4, 16])
def test_qwen4s_sizes_with_the_default_tiles(queries):
    with open_rig() as rig:
        for shape, used in ((StepShape(1, decodes=1, deep=True), 1), (StepShape(32, prompts=1), 11)):
            check(rig, shape, [(2563, used)], HALVES, Heads(8, 1, 256), IndexShape(queries, 256, 4, 512))
