"""SmolVLM and Idefics3: SigLIP on each tile of a picture, and a linear layer on squares of its patches.

https://arxiv.org/abs/2504.05299
"""

from collections.abc import Sequence

from vkinfer.arch.source import require
from vkinfer.arch.vision.source import TowerSource
from vkinfer.arch.vision.tower import Siglip, Tower
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.linear import linear
from vkinfer.ops.picture_mode import PictureMode
from vkinfer.ops.pictures import Pixels, merge_patches
from vkinfer.ops.step import Step
from vkinfer.pictures.views import Cutter, Tiles

_MARK = "<fake_token_around_image>"


def build(source: TowerSource) -> Tower:
    merge = source.size("projector.scale_factor", largest=16)
    projection = source.to_model("mm.model.fc", merge**2 * source.hidden_size)
    siglip = Siglip(source, merge)

    def forward(step: Step, pixels: Pixels, into: Sequence[Epilogue]) -> None:
        linear(step, "projection", merge_patches(step, siglip(step, pixels)), projection, into[0])

    longest = source.size("preproc_image_size", siglip.side, largest=4096)
    require(longest <= 8 * siglip.side, f"its projector cuts an edge of {longest} pixels into tiles of {siglip.side}")
    source.token(_MARK)
    cutter = Cutter("<image>", "", Tiles(siglip.side, source.patch * merge, longest), _MARK, source.token("<image>"))
    return Tower(source, forward, siglip.patches, merge, siglip.tokens, cutter, PictureMode())
