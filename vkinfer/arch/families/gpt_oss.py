"""gpt-oss: attention with sinks, in a window on every other layer, and experts with biases and a clamped SwiGLU.

https://arxiv.org/abs/2508.10925
"""

from vkinfer.arch.attention import SelfAttention, read_heads, windowed
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.heads import Preparation


def build(source: Source) -> Decoder:
    heads = read_heads(source, "blk.0")
    sliding = windowed(source, heads, required=True)
    preparation = Preparation(read_rope(source, heads.size, whole_ramp=False))
    layers = []
    for block, slides in zip(source.blocks, source.in_pattern("attention.sliding_window_pattern", 2), strict=True):
        source.require_tensors(f"{block}.attn_sinks.weight")
        attention = SelfAttention(source, block, sliding if slides else heads, preparation)
        experts = feed_forward(source, block, "post_attention_norm", Activation.CLAMPED_SILU)
        layers.append([Residual(attention), Residual(experts)])
    return Decoder(source, layers)
