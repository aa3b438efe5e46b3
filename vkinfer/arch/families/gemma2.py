"""Gemma 2: a sliding window on every other layer, a norm after every block too, and capped scores and logits.

https://arxiv.org/abs/2408.00118
"""

from vkinfer.arch.attention import SelfAttention, read_heads, windowed
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.heads import Preparation

_WIDTH_OF_27B = 4608


def build(source: Source) -> Decoder:
    heads = read_heads(source, "blk.0")
    sliding, preparation = windowed(source, heads, required=True), Preparation(read_rope(source, heads.size))
    # The 27B model alone scales scores by width / heads, and its file doesn't say.
    scale = (source.hidden_size / heads.count if source.hidden_size == _WIDTH_OF_27B else heads.size) ** -0.5
    softcap, layers = source.number("attn_logit_softcapping", 0), []
    for block, slides in zip(source.blocks, source.in_pattern("attention.sliding_window_pattern", 2), strict=True):
        attention = SelfAttention(source, block, sliding if slides else heads, preparation, scale, softcap=softcap)
        mlp = feed_forward(source, block, activation=Activation.GELU)
        norms = source.norm(f"{block}.post_attention_norm"), source.norm(f"{block}.post_ffw_norm")
        layers.append([Residual(attention, norms[0]), Residual(mlp, norms[1])])
    return Decoder(source, layers, scale=source.hidden_size**0.5)
