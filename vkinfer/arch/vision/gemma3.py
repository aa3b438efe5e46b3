"""Gemma 3's projector: SigLIP on one square, the mean of each square of patches, a norm and a linear layer.

In the model, a picture's tokens all see each other. https://arxiv.org/abs/2503.19786
"""

from collections.abc import Sequence

from vkinfer.arch.vision.source import TowerSource
from vkinfer.arch.vision.tower import Siglip, Tower
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.linear import linear
from vkinfer.ops.picture_mode import PictureMode
from vkinfer.ops.pictures import Pixels, merge_patches
from vkinfer.ops.step import Step
from vkinfer.pictures.views import Cutter, Square

_OPENING, _CLOSING = "<start_of_image>", "<end_of_image>"


def build(source: TowerSource) -> Tower:
    merge = source.size("projector.scale_factor", 4, largest=64)
    source.require_width(source.shape("mm.input_projection.weight")[-1])
    transposed = source.floats("mm.input_projection.weight", source.hidden_size, source.model_width)
    projection = source.computed_matrix("mm.input_projection", transposed.T)
    siglip, norm = Siglip(source, merge), source.norm("mm.soft_emb_norm")

    def forward(step: Step, pixels: Pixels, into: Sequence[Epilogue]) -> None:
        linear(step, "projection", merge_patches(step, siglip(step, pixels), mean=True), projection, into[0], norm)

    square = Square(siglip.side, source.patch * merge)
    cutter = Cutter(_OPENING, f"\n\n{_OPENING}", square, f"{_CLOSING}\n\n", source.token(_OPENING))
    return Tower(source, forward, siglip.patches, merge, siglip.tokens, cutter, PictureMode(both_ways="everywhere"))
