"""Gemma 4's projectors: a ViT with Gemma's layers on a picture in its own shape, or in the unified model no layers.

A picture's tokens see each other in the sliding windows of the large models, and in all layers of the unified one.
See https://huggingface.co/docs/transformers/model_doc/gemma4.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vkinfer.arch.decoder import Residual
from vkinfer.arch.source import require
from vkinfer.arch.vision import tower
from vkinfer.arch.vision.source import TowerSource
from vkinfer.arch.vision.tower import Numbers, PatchEmbedding, Tower
from vkinfer.ops import epilogues
from vkinfer.ops.attention import attend
from vkinfer.ops.clip import ClippedMatrix, clipped_linear
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import Heads
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.picture_mode import PictureMode
from vkinfer.ops.pictures import Pixels, merge_patches
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix, Vector
from vkinfer.pictures.views import Cutter, FixedArea

_OPENING, _TOKEN, _CLOSING = "<|image>", "<|image|>", "<image|>"
_TOKENS, _MERGE, _ROPE_BASE = 280, 3, 100  # transformers' defaults, for which the files have no keys
_UNIFIED_EPSILON = 1e-5  # of its LayerNorms, likewise


def build(source: TowerSource) -> Tower:
    merge, heads, width = source.size("projector.scale_factor", _MERGE, 8), tower.read_heads(source), source.hidden_size
    projection, norm = _projection(source)
    matrix = source.computed_matrix("v.patch_embd", tower.convolution(source))
    patches, most = _patch_embedding(source, source.patch, source.normalization(2, -1), matrix, merge)
    rope, axes = tower.axial_rope(source, heads.size, _ROPE_BASE)
    sublayers = []
    for block in source.blocks:
        sublayers.append(Residual(_Attention(source, block, heads, rope), source.norm(f"{block}.attn_post_norm")))
        sublayers.append(Residual(_Mlp(source, block), source.norm(f"{block}.ffn_post_norm")))

    factors, terms = np.full(width, width**0.5, np.float32), np.zeros(width, np.float32)
    if "v.std_scale" in source:
        scales = source.floats("v.std_scale", width)
        factors, terms = factors * scales, -source.floats("v.std_bias", width) * scales
    affine = source.loader.array(factors), source.loader.array(terms)

    def forward(step: Step, pixels: Pixels, into: Sequence[Epilogue]) -> None:
        x = patches(step, pixels)
        for sublayer in sublayers:
            sublayer(step, x)
        linear(step, "projection", merge_patches(step, x, mean=True, affine=affine), projection, into[0], norm)

    cutter = _cutter(source, source.patch * merge, most)
    return Tower(source, forward, patches, merge, most, cutter, _mode(source), axes)


def build_unified(source: TowerSource) -> Tower:
    """A token is one large patch, which goes through two linear layers and four norms."""
    side, width = source.patch * source.size("projector.scale_factor", _MERGE, 8), source.hidden_size
    projection, last_norm = _projection(source)
    matrix = source.matrix("v.patch_embd", width, 3 * side**2)
    patches, most = _patch_embedding(source, side, source.normalization(), matrix, 1)
    norms = [source.layer_norm(f"v.patch_norm.{at}", size) for at, size in enumerate((3 * side**2, width, width), 1)]
    norms = [replace(norm, epsilon=_UNIFIED_EPSILON) for norm in norms]

    def forward(step: Step, pixels: Pixels, into: Sequence[Epilogue]) -> None:
        values, x = patches.cut(step, pixels)
        branch = Residual.branch(step, x)
        linear(step, "patch embedding", values, matrix, epilogues.store(branch), norms[0])
        normalize(step, branch, norms[1], x, add=True)
        linear(step, "projection", tower.normalized(step, x, norms[2]), projection, into[0], last_norm)

    return Tower(source, forward, patches, 1, most, _cutter(source, side, most), PictureMode(both_ways="everywhere"))


class _Attention:
    """Attention both ways, with a norm on each query, key and value, and scores that are not scaled."""

    def __init__(self, source: TowerSource, block: str, heads: Heads, rope: Rope) -> None:
        # A head's quarters are [column, its partners, row, its partners]. RoPE takes [row, column, their partners].
        order = np.arange(heads.size).reshape(4, -1)[[2, 0, 3, 1]].ravel()
        width, inner = source.hidden_size, heads.count * heads.size

        def reordered(layer: str) -> ClippedMatrix:
            tensor = source.tensor(f"{layer}.weight", inner, width)
            data = tensor.data.reshape(heads.count, heads.size, -1)[:, order].ravel()
            return _clipped(source, layer, source.loader.stacked(replace(tensor, data=data)))

        def head_norm(name: str) -> Norm:
            return Norm(source.loader.array(source.floats(f"{name}.weight", heads.size)[order]), source.epsilon)

        self.norm, self.cache = source.norm(f"{block}.attn_norm"), source.layout.kv_cache(heads)
        self.inputs = [reordered(f"{block}.attn_q"), reordered(f"{block}.attn_k")]
        self.inputs.append(_read(source, f"{block}.attn_v", inner, width))
        self.output = _read(source, f"{block}.attn_output", width, inner)
        norms = head_norm(f"{block}.attn_q_norm"), head_norm(f"{block}.attn_k_norm")
        self.preparation = Preparation(rope, *norms, normalize_values=True)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        x, inner = tower.normalized(step, x, self.norm), self.output.matrix.columns
        projections = step.rows("projections", x.count, 3 * inner)
        for index, layer in enumerate(self.inputs):
            columns = replace(projections, buffer=projections.buffer.part(4 * index * inner))
            clipped_linear(step, "qkv", x, layer, epilogues.store(columns))
        mixed = attend(step, projections, self.preparation, self.cache, 1.0, causal=False)
        clipped_linear(step, "attention output", mixed, self.output, into)


class _Mlp:
    """down(gelu(gate(h)) * up(h)), where h = norm(x)."""

    def __init__(self, source: TowerSource, block: str) -> None:
        width, hidden = source.hidden_size, source.size("feed_forward_length")
        require(hidden % 2 == 0, f"its projector's MLP has an odd size, {hidden}")
        self.norm = source.norm(f"{block}.ffn_norm")
        self.gate, self.up = (_read(source, f"{block}.ffn_{name}", hidden, width) for name in ("gate", "up"))
        self.down = _read(source, f"{block}.ffn_down", width, hidden)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        x, hidden = tower.normalized(step, x, self.norm), step.rows("hidden", x.count, self.up.matrix.rows)
        clipped_linear(step, "up", x, self.up, epilogues.store(hidden))
        clipped_linear(step, "gate", x, self.gate, epilogues.gated(hidden, Activation.GELU, hidden))
        clipped_linear(step, "down", hidden, self.down, into)


def _read(source: TowerSource, layer: str, rows: int, columns: int) -> ClippedMatrix:
    return _clipped(source, layer, source.matrix(layer, rows, columns))


def _clipped(source: TowerSource, layer: str, matrix: Matrix) -> ClippedMatrix:
    def bounds(side: str) -> Vector | None:
        if f"{layer}.{side}_min" not in source:
            return None
        ends = [source.floats(f"{layer}.{side}_{end}", 1) for end in ("min", "max")]
        return source.loader.array(np.concatenate(ends))

    return ClippedMatrix(matrix, bounds("input"), bounds("output"))


def _patch_embedding(
    source: TowerSource, side: int, normalization: Vector, matrix: Matrix, merge: int
) -> tuple[PatchEmbedding, int]:
    """A position is the sum of an embedding of the column and one of the row. It also returns a view's most tokens."""
    most, known = min(_TOKENS, source.most_tokens), (1, *source.shape("v.position_embd.weight"))[-2]
    length = min(most * merge, known)
    table = source.floats("v.position_embd.weight", 2, known, source.hidden_size)[:, :length]

    def taps(row: Numbers, column: Numbers, *_: int) -> list[tuple[Numbers, float]]:
        return [(np.minimum(column, length - 1), 1.0), (length + np.minimum(row, length - 1), 1.0)]

    return PatchEmbedding(side, normalization, matrix, source.loader.array(table), taps), most


def _projection(source: TowerSource) -> tuple[Matrix, Norm]:
    norm = Norm(source.loader.array(np.ones(source.hidden_size, np.float32)), source.epsilon)
    return source.to_model("mm.input_projection", source.hidden_size), norm


def _cutter(source: TowerSource, cell: int, most: int) -> Cutter:
    source.token(_OPENING)
    return Cutter(_TOKEN, _OPENING, FixedArea(cell, most), _CLOSING, source.padding_token)


def _mode(source: TowerSource) -> PictureMode:
    """No key says whether attention goes both ways. The small models are known by their embeddings for each layer."""
    is_small = any(source.model_numbers("embedding_length_per_layer_input"))
    return PictureMode(both_ways="nowhere" if is_small else "in windows")
