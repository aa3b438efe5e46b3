"""EmbeddingGemma: Gemma 3's layers, with attention both ways. https://arxiv.org/abs/2509.20354"""

from dataclasses import replace
from functools import partial

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.encoder import Backbone, hidden_states
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope, read_window_rope
from vkinfer.arch.source import Source
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.heads import Preparation


def build_backbone(source: Source) -> Backbone:
    heads = read_heads(source, "blk.0")
    reach = source.size("attention.sliding_window") // 2  # the window is centred on its query
    kinds = {
        False: (heads, Preparation(read_rope(source, heads.size))),
        True: (replace(heads, window=reach + 1), Preparation(read_window_rope(source, heads.size))),
    }
    layers = []
    for block, slides in zip(source.blocks, source.in_pattern("attention.sliding_window_pattern", 6), strict=True):
        source.require_tensors(f"{block}.attn_q_norm.weight")
        attention = SelfAttention(source, block, *kinds[slides], causal=False)
        mlp = feed_forward(source, block, activation=Activation.GELU)
        norms = source.norm(f"{block}.post_attention_norm"), source.norm(f"{block}.post_ffw_norm")
        layers.append([Residual(attention, norms[0]), Residual(mlp, norms[1])])
    return partial(hidden_states, Decoder(source, layers, scale=source.hidden_size**0.5))
