"""The variants of scalar attention for GPUs other than NVIDIA's, and the driver's fault that the f16 one meets."""

import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.cli.conftest import vkinfer as vkinfer
from tests.cli.test_check import verdicts
from tests.engine.models import LOGITS, load
from tests.engine.test_logits import assert_agrees
from tests.faults import findings as findings
from tests.faults import inject as inject
from tests.ops.test_attention import (
    DECODE,
    EXTREMES,
    FLOATS,
    HALVES,
    MIXED,
    check,
    check_batch,
    check_extremes,
    force,
)
from tests.ops.test_attention_coopmat import emulated
from tests.ops.test_attention_tiles import workspace
from tests.ops.test_invariance import check_attention
from tests.rig import best_device, open_rig
from vkinfer.gpu.capabilities import capabilities
from vkinfer.measure.check import full
from vkinfer.ops.attention_tiles import Attention, ScalarTile
from vkinfer.ops.kv_cache import Heads

pytestmark = pytest.mark.slow

QUIRK = "amd-windows-f16-shuffle"
HEADS = Heads(4, 1, 32)
VARIANTS = {"halves": {"halves": True, "strided": True}, "strided": {"strided": True}, "rolled": {"rolled": True}}

needs_halves = pytest.mark.skipif(not capabilities(best_device()).fp16, reason="the device has no fp16")


@contextmanager
def variant(name, **options):
    with open_rig(**options) as rig:
        if name == "halves" and not rig.capabilities.fp16:
            pytest.skip("the device has no fp16")
        fields = {"halves": False, "strided": False, "rolled": False} | VARIANTS[name]
        force(rig, lambda problem: problem.scalar(rig.workspace).varied(**fields), decodes=True)
        yield rig


@pytest.mark.parametrize(
    ("name", "heads", "kv_type"),
    [("halves", Heads(6, 2, 80, 150), "f16"), ("strided", HEADS, "q8_0"), ("rolled", Heads(6, 2, 96, 150), "q4_0")],
    ids=str,
)
def test_a_ragged_batch(name, heads, kv_type):
    with variant(name) as rig:
        check_batch(rig, heads, kv_type, *MIXED, HALVES if name == "halves" else FLOATS)


def test_halves_that_are_loaded_ahead():
    with variant("halves") as rig:
        rig.force(ScalarTile(64, 4, 2, splits=3, ahead=True).varied(**VARIANTS["halves"]))
        check(rig, Heads(6, 2, 64), "f16", DECODE, HALVES)


@pytest.mark.parametrize(("name", "subgroup", "tolerance"), [("GCN", 64, HALVES), ("Xe1", 8, FLOATS)])
def test_another_gpus_own_tile_and_subgroups(name, subgroup, tolerance):
    with emulated() as rig:
        force(rig, lambda problem: replace(problem.default(workspace(name)), subgroup_size=subgroup), decodes=True)
        check(rig, Heads(4, 1, 128), "f16", [(700, 1)], tolerance)


def test_a_large_head_spans_several_of_intels_subgroups():
    with emulated() as rig:
        force(rig, lambda problem: problem.default(workspace("Xe1")), decodes=True)
        check_batch(rig, Heads(4, 1, 256, 150), "f16", *MIXED, FLOATS)


def test_halves_without_subgroups():
    with variant("halves", disabled=["subgroups"]) as rig:
        check(rig, HEADS, "f16", DECODE[:3], HALVES)


@pytest.mark.parametrize("tokens", [1, 5])
def test_halves_neither_overflow_nor_vanish(tokens):
    with variant("halves") as rig:
        check_extremes(rig, tokens, EXTREMES)


@pytest.mark.parametrize("name", ["halves", "rolled"])
def test_a_row_keeps_its_bits_in_any_step(name):
    with variant(name) as rig:
        check_attention(rig, Heads(4, 2, 32 if rig.capabilities.cpu else 128, window=70))


@needs_halves
def test_a_model_keeps_its_logits_in_halves(monkeypatch):
    monkeypatch.setattr(Attention, "default", lambda problem, workspace: problem.scalar(workspace).varied(halves=True))
    with load() as model:
        assert_agrees(model, LOGITS, chunks=(1, None))


def test_the_quirk_mends_a_driver_that_shuffles_halves_wrongly(inject):
    inject("half shuffle")
    with variant("halves") as rig, pytest.raises(AssertionError, match="attention is wrong"):
        check(rig, HEADS, "f16", DECODE[-1:], 0.1)
    with variant("halves", quirks=[QUIRK]) as rig:
        check(rig, HEADS, "f16", DECODE[-1:], HALVES)


@needs_halves
def test_check_finds_the_quirk_from_attention_alone(vkinfer, inject, monkeypatch):
    cases = [case for case in full.CASES if "f16 variant" in case.name]
    monkeypatch.setattr(full, "PROBES", ())
    monkeypatch.setattr(full, "CASES", cases)
    inject("half shuffle")
    outcome = vkinfer("check")
    assert outcome.code == 0 and re.search(f"^remedies +VKINFER_QUIRKS={QUIRK}$", outcome.out, re.MULTILINE)
    assert list(verdicts(outcome.out).values()) == ["mended", "mended"]
