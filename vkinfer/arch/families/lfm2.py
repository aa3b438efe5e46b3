"""LFM2 and LFM2.5, dense or with experts: gated short convolutions, with attention in a few layers.

https://arxiv.org/abs/2511.23404
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Block, Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops import epilogues
from vkinfer.ops.convolution import MOST_TAPS, Convolution, short_convolution
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.heads import Preparation
from vkinfer.ops.linear import linear
from vkinfer.ops.routing import Gating
from vkinfer.ops.step import Rows, Step


def build(source: Source) -> Decoder:
    source.rename("token_embd_norm", "output_norm")  # whatever its name says, it follows the last layer
    layers, preparation = [], None
    for block in source.blocks:
        mixer: Block
        if f"{block}.shortconv.conv.weight" in source:
            mixer = ShortConvolution(source, block)
        else:
            source.require_tensors(f"{block}.attn_q_norm.weight")
            heads = read_heads(source, block)
            preparation = preparation or Preparation(read_rope(source, heads.size))
            mixer = SelfAttention(source, block, heads, preparation)
        layers.append([Residual(mixer), Residual(feed_forward(source, block, gating=Gating(sigmoid=True)))])
    return Decoder(source, layers)


class ShortConvolution:
    """output(c * convolution(b * h)), where b, c and h are projections of norm(x)."""

    def __init__(self, source: Source, block: str) -> None:
        width, layer = source.hidden_size, f"{block}.shortconv"
        self.attn_norm = source.norm(f"{block}.attn_norm")
        self.in_proj = source.matrix(f"{layer}.in_proj", 3 * width, width)
        taps = source.floats(f"{layer}.conv.weight", width, source.size("shortconv.l_cache", largest=MOST_TAPS))
        self.convolution = Convolution.load(
            source.loader, source.layout.of(block), taps, source.biases(f"{layer}.conv", width)
        )
        self.out_proj = source.matrix(f"{layer}.out_proj", width, width)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        projections = step.rows("projections", x.count, self.in_proj.rows)
        linear(step, "convolution input", x, self.in_proj, epilogues.store(projections), self.attn_norm)
        linear(step, "convolution output", short_convolution(step, projections, self.convolution), self.out_proj, into)
