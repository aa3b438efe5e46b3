"""Granite 4.0-H: Mamba-2, with attention in about one layer of ten, and the multipliers of `granite.py`.

Each layer ends in an MLP, or in experts beside a shared one. Attention has no position embedding, except in Bamba,
which has the same layers: https://huggingface.co/blog/bamba.
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Block, Decoder, ScaledResidual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.mamba import Mamba, has_mamba
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation


def build(source: Source) -> Decoder:
    has_rope = source.flag("rope.scaling.finetuned", True)  # in this family, the key is RoPE's switch
    residual_scale = source.repeated(source.factor("residual_scale", 1), source.hidden_size)
    layers, rope = [], None
    for block in source.blocks:
        mixer: Block
        if has_mamba(source, block):
            mixer = Mamba(source, block, source.norm(f"{block}.attn_norm"))
        else:
            heads = read_heads(source, block)
            rope = rope or read_rope(source, heads.size, split_pairs=False)
            mixer = SelfAttention(source, block, heads, Preparation(rope if has_rope else None))
        mlp = feed_forward(source, block)
        layers.append([ScaledResidual(mixer, residual_scale), ScaledResidual(mlp, residual_scale)])
    return Decoder(source, layers, logit_scale=1 / source.factor("logit_scale", 1))
