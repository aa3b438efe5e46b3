"""Phi-3 and Phi-4: Llama's layers with fused projections, LongRoPE, and in some a window on every layer."""

from vkinfer.arch.attention import SelfAttention, read_heads, windowed
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation


def build(source: Source) -> Decoder:
    heads = windowed(source, read_heads(source, "blk.0"))
    preparation = Preparation(read_rope(source, heads.size))
    layers = [
        [Residual(SelfAttention(source, block, heads, preparation)), Residual(feed_forward(source, block))]
        for block in source.blocks
    ]
    return Decoder(source, layers)
