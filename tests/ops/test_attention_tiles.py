"""Which attention kernels and tiles the GPUs of each vendor get. Nothing is compiled."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest

from tests.gpu import described
from vkinfer.gpu.capabilities import capabilities
from vkinfer.ops.attention_tiles import (
    Attention,
    CoopmatAttentionTile,
    FragmentTile,
    LatentAttention,
    LatentTile,
    ScalarTile,
)
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.kv_cache import Heads, LatentHeads

HEADS = Heads(32, 8, 128)
DECODE, DEEP, BATCH, PROMPT = (1, False), (1, True), (1, False, 64), (512, False)
GPUS = {
    "GCN": described.GCN,
    "RDNA2": replace(described.RDNA2, matrix_shapes=()),
    "RDNA3": described.RDNA3,
    "Xe1": described.XE1,
    "Xe2": described.XE2,
    "Apple": described.APPLE,
    "Apple under Mesa": replace(described.APPLE, vendor=described.LAVAPIPE.vendor, driver=0, subgroup_range=(32, 32)),
    "Adreno": replace(described.ADRENO, can_pin_subgroup_size=True),
    "Pascal": described.PASCAL,
    "Ada": described.ADA,
}


def workspace(name, disabled=(), shared_memory=32768):
    gpu = replace(GPUS[name], fp16=True, subgroup_shuffles=True, shared_memory=shared_memory, max_threads=1024)
    allowed = capabilities(gpu, disabled)
    fragments = {"LEFT_ORDER": 0x3120} if name == "Ada" and allowed.coopmat else None
    return SimpleNamespace(device=SimpleNamespace(description=gpu), capabilities=allowed, fragments=fragments)


def default(name, step, kv_type="f16", **options):
    return Attention(HEADS, KV_FORMATS[kv_type], *step).default(workspace(name, **options))


def test_nvidia_has_the_tiles_that_were_measured_on_it():
    assert [default("Ada", step, shared_memory=49152) for step in (DECODE, DEEP, BATCH, PROMPT)] == [
        ScalarTile(256, 16, 1, ahead=True),
        ScalarTile(256, 16, 4, splits=32),
        ScalarTile(128, 16, 2, ahead=True),
        FragmentTile(8, 64, 128),
    ]


@pytest.mark.parametrize("name", ["RDNA3", "Xe2"])
def test_prompts_get_the_matrix_hardware_whatever_its_order(name):
    tile = default(name, PROMPT)
    assert isinstance(tile, CoopmatAttentionTile) and tile.matrix in GPUS[name].matrix_shapes
    assert default(name, (32, False)) == tile
    assert isinstance(default(name, PROMPT, disabled=["coopmat"]), ScalarTile)


@pytest.mark.parametrize("step", [DECODE, DEEP, PROMPT])
def test_the_f16_variant_needs_fast_halves_and_a_cache_of_them(step):
    assert all(default(name, step).halves for name in ("GCN", "RDNA2", "Apple", "Apple under Mesa"))
    assert not default("RDNA2", step, disabled=["fp16"]).halves
    assert not default("RDNA2", step, "bf16").halves
    assert not default("Xe1", step).halves


@pytest.mark.parametrize(("name", "lanes"), [("Xe1", [8, 16, 32]), ("Xe2", [16, 16, 32]), ("Ada", [16, 32, 32])])
def test_no_thread_gets_more_than_two_octets_of_a_head(name, lanes):
    problems = [Attention(Heads(8, 2, size), KV_FORMATS["f16"], *DECODE) for size in (128, 256, 512)]
    assert [problem.default(workspace(name)).lanes for problem in problems] == lanes


@pytest.mark.parametrize("name", GPUS)
def test_every_head_gets_workgroups_of_whole_subgroups(name):
    for disabled in ((), ["subgroups"]):
        on = workspace(name, disabled)
        for size, kv_format, step in product((8, 80, 128, 192, 512), KV_FORMATS.values(), (DECODE, DEEP, PROMPT)):
            problem = Attention(Heads(12, 2, size), kv_format, *step)
            for tile in (problem.default(on), *problem.candidates(on)):
                kernel = tile.kernel(on, {})
                subgroup, threads = (
                    kernel.subgroup_size or on.capabilities.subgroup_size,
                    dict(kernel.constants)["THREADS"],
                )
                assert subgroup in on.capabilities.subgroup_sizes and threads % subgroup == 0
                assert threads <= on.capabilities.most_threads(subgroup)


@pytest.mark.parametrize("name", GPUS)
def test_latent_attention_has_matrices_for_every_kind_of_row_or_for_none(name):
    on = workspace(name, shared_memory=49152 if name in ("Ada", "RDNA3", "Xe2") else 32768)
    shapes = [
        LatentHeads(20, 1, 576, latent=512),
        LatentHeads(128, 1, 576, latent=512),
        LatentHeads(4, 1, 40, latent=32),
    ]
    for heads, (kv_type, kv_format) in product(shapes, KV_FORMATS.items()):
        problems = [LatentAttention(heads, kv_format, *step) for step in (DECODE, DEEP, BATCH, PROMPT)]
        kinds = {isinstance(tile, LatentTile) for each in problems for tile in (each.default(on), *each.candidates(on))}
        assert kinds == {on.capabilities.matrix_attention and kv_type != "bf16"}
