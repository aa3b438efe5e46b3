"""The projector of Qwen3-VL, Qwen3.5 and Qwen4: a ViT on a picture of any size, and an MLP on squares of its patches.

In Qwen3-VL some earlier layers have such an MLP too, whose results are added after the model's first layers
(DeepStack). The model places a token by its row and column, with interleaved M-RoPE. https://arxiv.org/abs/2511.21631
"""

import math
from collections.abc import Sequence

import numpy as np

from vkinfer.arch.feed_forward import Mlp
from vkinfer.arch.feed_forward_weights import MlpWeights
from vkinfer.arch.source import require
from vkinfer.arch.vision import tower
from vkinfer.arch.vision.source import TowerSource
from vkinfer.arch.vision.tower import Numbers, PatchEmbedding, Tower, Weights
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.norm import Norm
from vkinfer.ops.picture_mode import Axes, PictureMode
from vkinfer.ops.pictures import Pixels, merge_patches
from vkinfer.ops.step import Step
from vkinfer.pictures.views import Cutter, NativeSize

_OPENING, _TOKEN, _CLOSING = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_LEAST_TOKENS = 64  # as the published processors have it
_ROPE_BASE = 10_000


def build(source: TowerSource) -> Tower:
    merge, heads = source.size("spatial_merge_size", 2, largest=4), tower.read_heads(source)
    width = merge**2 * source.hidden_size

    def mlp(up: str, down: str, norm: Norm | None) -> Mlp:
        weights = MlpWeights(None, source.matrix(up, width, width), source.to_model(down, width))
        return Mlp(weights, norm, Activation.EXACT_GELU, "merger ")

    merger, norm, patches = mlp("mm.0", "mm.2", None), source.layer_norm("v.post_ln"), _patch_embedding(source)
    rope, axes = tower.axial_rope(source, heads.size, _ROPE_BASE)
    layers = [tower.vit_layer(source, block, heads, rope) for block in source.blocks]
    deep = {index: f"v.deepstack.{index}" for index, flag in enumerate(source.flags("is_deepstack_layers")) if flag}
    mergers = {at: mlp(f"{n}.fc1", f"{n}.fc2", source.layer_norm(f"{n}.norm", width)) for at, n in deep.items()}

    def forward(step: Step, pixels: Pixels, into: Sequence[Epilogue]) -> None:
        x, levels = patches(step, pixels), iter(into[1:])
        for index, layer in enumerate(layers):
            for sublayer in layer:
                sublayer(step, x)
            if index in mergers:
                mergers[index](step, merge_patches(step, x), next(levels))
                step.narrowed = False  # the layers go on with the patches
        merger(step, merge_patches(step, tower.normalized(step, x, norm)), into[0])

    cell = source.patch * merge
    least, most = (source.count(f"image_{end}_pixels", 1 << 40) // cell**2 for end in ("min", "max"))
    most = min(most or source.most_tokens, source.most_tokens)
    size = NativeSize(cell, min(least or _LEAST_TOKENS, most), most)
    cutter = Cutter(_OPENING + _TOKEN + _CLOSING, _OPENING, size, _CLOSING, source.token(_TOKEN))
    return Tower(source, forward, patches, merge, most, cutter, _mode(source, len(mergers)), axes)


def _patch_embedding(source: TowerSource) -> PatchEmbedding:
    """The convolution is over two frames of a film. A picture is both, so their weights are added."""
    weights = tower.convolution(source) + tower.convolution(source, "v.patch_embd.weight.1")
    side = max(math.isqrt(source.shape("v.position_embd.weight")[0]), 1)
    table = source.loader.array(source.floats("v.position_embd.weight", side**2, source.hidden_size))

    def neighbours(index: Numbers, count: int) -> list[tuple[Numbers, Weights]]:
        place = index * (side - 1) / max(count - 1, 1)
        before = place.astype(np.int64)
        return [(before, 1 - place + before), (np.minimum(before + 1, side - 1), place - before)]

    def bilinear(row: Numbers, column: Numbers, rows: int, columns: int) -> list[tuple[Numbers, Weights]]:
        return [(y * side + x, a * b) for y, a in neighbours(row, rows) for x, b in neighbours(column, columns)]

    projection = source.computed_matrix("v.patch_embd", weights)
    return PatchEmbedding(source.patch, source.normalization(), projection, table, bilinear)


def _mode(source: TowerSource, deep: int) -> PictureMode:
    expected = source.model_numbers("n_deepstack_layers") or [0]
    source.require_fit(expected == [deep], f"it adds to {deep} layers (DeepStack), not to {expected[0]}")
    sections = source.model_numbers("rope.dimension_sections")
    require(len(sections) >= 3 and all(0 <= pairs <= 256 for pairs in sections), "it has no sections for M-RoPE")
    blocks = set(source.model_numbers("attention.compress_ratios")) - {0}
    require(len(blocks) <= 1, "pictures need blocks of one size in all its layers of sparse attention")
    return PictureMode(1 + deep, Axes(sections[1], sections[2], interleaved=True), block=max(blocks, default=0))
