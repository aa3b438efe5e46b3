"""The part of a model that one of several devices runs: some consecutive layers, and the weights that those read."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkinfer.arch.decoder import Decoder
from vkinfer.files.gguf import Tensor
from vkinfer.ops.embed import note_tokens
from vkinfer.ops.pictures import embed_pictures
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Allocate, Experts, Matrix, Use, WeightLoader


@dataclass(frozen=True)
class Segment:
    """Consecutive blocks of a file. The first segment also embeds the tokens, and the last computes the logits."""

    blocks: range
    last: bool
    shares_embeddings: bool = False
    """Whether it needs the table of embeddings too, as an output matrix or for a prediction head."""

    def __str__(self) -> str:
        start, end = self.blocks[0] + 1, self.blocks[-1] + 1
        return f"layers {start} to {end}" if start < end else f"layer {start}"

    @property
    def first(self) -> bool:
        return self.blocks.start == 0

    def holds(self, name: str) -> bool:
        """Whether it has the tensor or the block of that name."""
        kind, _, rest = name.partition(".")
        if kind == "blk":
            return int(rest.partition(".")[0]) in self.blocks
        if kind.startswith("output"):
            return self.last
        return self.first or (kind == "token_embd" and self.shares_embeddings)

    def trim(self, network: Decoder) -> None:
        """Takes the other segments' layers out of a network."""
        pairs = zip(network.layers, network.first_blocks, strict=True)
        network.layers = [layer for layer, block in pairs if block in self.blocks]

    def forward(self, network: Decoder, step: Step) -> tuple[list[Rows], Rows]:
        """Adds its part of a pass. Returns the rows that go from one segment to the next, and its result."""
        x = network.embedding(step) if self.first else step.rows("residual", step.shape.rows, network.residual_width)
        carried = [x, *(step.rows(name, x.count, width) for name, width in network.carried.items())]
        if self.last:
            note_tokens(step)
            return carried, network.head(step, network.backbone(step, x))
        for depth, layer in enumerate(network.layers, 1):
            for sublayer in layer:
                sublayer(step, x)
            embed_pictures(step, x, depth)
        return carried, x


class SegmentLoader(WeightLoader):
    """Places a segment's matrices, and leaves the others to a loader that has no memory.

    Vectors are small, and layers share some, so every segment has them all.
    """

    def __init__(self, allocate: Allocate, part_bytes: int, segment: Segment, elsewhere: WeightLoader) -> None:
        super().__init__(allocate, part_bytes)
        self._segment, self._elsewhere = segment, elsewhere

    def stacked(self, *tensors: Tensor, use: Use = Use.MATRIX) -> Matrix:
        if not self._segment.holds(tensors[0].name):
            return self._elsewhere.stacked(*tensors, use=use)
        only_embeds = tensors[0].name == "token_embd.weight" and not self._segment.last
        return super().stacked(*tensors, use=Use.LOOKUP if only_embeds else use)

    def interleaved(self, even: Tensor, odd: Tensor) -> Matrix:
        place = super().interleaved if self._segment.holds(even.name) else self._elsewhere.interleaved
        return place(even, odd)

    def experts(self, runs: Sequence[Sequence[Tensor]], count: int) -> Experts:
        place = super().experts if self._segment.holds(runs[0][0].name) else self._elsewhere.experts
        return place(runs, count)
