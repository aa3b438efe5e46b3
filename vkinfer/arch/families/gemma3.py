"""Gemma 3: five sliding-window layers to each global one, GELU gates, and a norm after every block too.

https://arxiv.org/abs/2503.19786
"""

from vkinfer.arch.attention import SelfAttention, read_heads, windowed
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope, read_window_rope
from vkinfer.arch.source import Source
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.heads import Preparation

_LAYERS_OF_27B, _WIDTH_OF_27B = 62, 5376


def build(source: Source) -> Decoder:
    heads = read_heads(source, "blk.0")
    # The 27B model alone scales scores by width / heads, and its file doesn't say. Pruned, it still has its width.
    is_27b = len(source.blocks) == _LAYERS_OF_27B or source.hidden_size == _WIDTH_OF_27B
    scale = (source.hidden_size / heads.count if is_27b else heads.size) ** -0.5
    kinds = {
        False: (heads, Preparation(read_rope(source, heads.size))),
        True: (windowed(source, heads), Preparation(read_window_rope(source, heads.size))),
    }
    has_window, layers = source.number("attention.sliding_window", 0) > 0, []
    for block, slides in zip(source.blocks, source.in_pattern("attention.sliding_window_pattern", 6), strict=True):
        source.require_tensors(f"{block}.attn_q_norm.weight")
        attention = SelfAttention(source, block, *kinds[slides and has_window], scale)
        mlp = feed_forward(source, block, activation=Activation.GELU)
        norms = source.norm(f"{block}.post_attention_norm"), source.norm(f"{block}.post_ffw_norm")
        layers.append([Residual(attention, norms[0]), Residual(mlp, norms[1])])
    return Decoder(source, layers, scale=source.hidden_size**0.5)
