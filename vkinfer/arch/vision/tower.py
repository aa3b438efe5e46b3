"""What every vision tower is, and the parts that towers share: the vision transformer (ViT) and its patches.

https://arxiv.org/abs/2010.11929
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.attention import SelfAttention
from vkinfer.arch.decoder import Residual, Sublayer
from vkinfer.arch.feed_forward import Mlp
from vkinfer.arch.feed_forward_weights import MlpWeights
from vkinfer.arch.source import require
from vkinfer.arch.vision.source import TowerSource
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import Heads
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.picture_mode import Axes, PictureMode
from vkinfer.ops.pictures import Pixels, cut_patches
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix, Vector
from vkinfer.pictures.views import Cutter

_MOST_PATCHES = 1 << 15

Numbers = NDArray[np.int64]
Weights = NDArray[np.float64]
Taps = Callable[[Numbers, Numbers, int, int], Sequence[tuple[Numbers, Weights | float]]]
"""From patches' rows and columns, and how many of each there are, to rows of a table of positions and their weights."""


@dataclass(frozen=True)
class PatchEmbedding:
    """projection(the pixels of a patch) + the embedding of its position."""

    side: int
    normalization: Vector
    projection: Matrix
    table: Vector
    taps: Taps

    def cut(self, step: Step, pixels: Pixels) -> tuple[Rows, Rows]:
        """Returns the patches' pixels, and the residual stream with only their positions in it."""
        x = step.rows("residual", step.shape.rows, self.projection.rows)
        return cut_patches(step, pixels, self.side, self.normalization, self.table, x), x

    def __call__(self, step: Step, pixels: Pixels) -> Rows:
        values, x = self.cut(step, pixels)
        linear(step, "patch embedding", values, self.projection, epilogues.accumulate(x))
        return x


@dataclass(frozen=True)
class Tower:
    """From a view's pixels to the language model's embeddings for its tokens.

    A token comes of a square of patches, `merge` a side, and a step has the patches of each token in turn.
    """

    source: TowerSource
    forward: Callable[[Step, Pixels, Sequence[Epilogue]], None]
    """Adds the tower to a step, and hands each level of the embeddings to its epilogue."""
    patches: PatchEmbedding
    merge: int
    most_tokens: int
    """Of one view."""
    cutter: Cutter
    mode: PictureMode
    """How the language model is to treat the tokens."""
    axes: Axes | None = None
    """Those of the tower's own RoPE."""

    def __post_init__(self) -> None:
        require(0 < self.most_patches <= _MOST_PATCHES, f"its projector reads {self.most_patches} patches at once")

    @property
    def most_patches(self) -> int:
        return self.most_tokens * self.merge**2


def read_heads(source: TowerSource) -> Heads:
    require(bool(source.blocks), "its projector has no layers")
    count = source.size("attention.head_count", largest=1024)
    size = source.size("attention.head_dim", source.hidden_size // count, largest=512)
    require(size % 2 == source.hidden_size % 2 == 0, "its projector's heads have an odd size")
    source.expect("attention.head_count_kv", count)
    return Heads(count, count, size)


def axial_rope(source: TowerSource, head: int, base: float) -> tuple[Rope, Axes]:
    """RoPE in two dimensions: half of a head's pairs turn with a patch's row, and half with its column."""
    require(head % 4 == 0, f"its projector's heads of {head} can't be shared between rows and columns")
    frequencies = base ** -(np.arange(head // 4) / (head // 4))
    return Rope.load(source.loader, np.tile(frequencies, 2), head, True), Axes(head // 4, head // 4, False)


def vit_layer(source: TowerSource, block: str, heads: Heads, rope: Rope | None = None) -> list[Sublayer]:
    """Attention both ways and an MLP with GELU, each after a LayerNorm."""
    norms = [source.layer_norm(f"{block}.{name}_norm") for name in ("attn", "ffn")]
    attention = SelfAttention(source, block, heads, Preparation(rope), norm=norms[0], causal=False)
    up, down, width = f"{block}.ffn_up", f"{block}.ffn_down", source.hidden_size
    if source.shape(f"{up}.weight")[-1] != width:  # early converters swapped the two names
        up, down = down, up
    hidden = source.shape(f"{up}.weight")[0]
    require(hidden % 2 == 0, f"its projector's MLP has an odd size, {hidden}")
    weights = MlpWeights(None, source.matrix(up, hidden, width), source.matrix(down, width, hidden))
    return [Residual(attention), Residual(Mlp(weights, norms[1], Activation.GELU))]


def convolution(source: TowerSource, name: str = "v.patch_embd.weight") -> NDArray[np.float32]:
    """Reads the weights that turn a patch into a row."""
    return source.floats(name, source.hidden_size, 3, source.patch, source.patch)


def normalized(step: Step, x: Rows, norm: Norm) -> Rows:
    y = step.rows("normalized", x.count, x.columns)
    normalize(step, x, norm, y)
    return y


class Siglip:
    """The tower of SigLIP, which reads squares of one size. https://arxiv.org/abs/2303.15343"""

    def __init__(self, source: TowerSource, merge: int) -> None:
        self.side = source.size("image_size", largest=4096)
        across, heads = self.side // source.patch, read_heads(source)
        require(across % merge == 0, f"its projector can't merge {across} patches by {merge}")
        self.tokens = (across // merge) ** 2
        self.patches = PatchEmbedding(
            source.patch,
            source.normalization(),
            source.computed_matrix("v.patch_embd", convolution(source)),
            source.loader.array(source.floats("v.position_embd.weight", across**2, source.hidden_size)),
            lambda row, column, _, columns: [(row * columns + column, 1.0)],
        )
        self.sublayers = [sublayer for block in source.blocks for sublayer in vit_layer(source, block, heads)]
        self.norm = source.layer_norm("v.post_ln")

    def __call__(self, step: Step, pixels: Pixels) -> Rows:
        x = self.patches(step, pixels)
        for sublayer in self.sublayers:
            sublayer(step, x)
        return normalized(step, x, self.norm)
