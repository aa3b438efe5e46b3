"""Granite 3 and 4, dense or with experts: Llama's layers, with the four multipliers of µP.

    x = embedding_scale * embedding(token)
    x = x + residual_scale * attention(x), whose scores are attention.scale * q @ k.T
    x = x + residual_scale * feed_forward(x)
    logits = output(norm(x)) / logit_scale

The blocks apply `embedding_scale` and `attention.scale` in every family.
The multipliers: https://arxiv.org/abs/2408.13359. µP: https://arxiv.org/abs/2203.03466.
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Decoder, ScaledResidual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation

_MAMBA_SIZES = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"


def build(source: Source) -> Decoder:
    # Granite 4 shares its configuration with hybrid models, so its files have Mamba's sizes though no layer uses them.
    source.skip_keys(*(f"ssm.{size}" for size in _MAMBA_SIZES))
    rope = read_rope(source, read_heads(source, "blk.0").size, split_pairs=False)
    has_rope = source.flag("rope.scaling.finetuned", True)  # in this family, the key is RoPE's switch
    residual_scale = source.repeated(source.factor("residual_scale", 1), source.hidden_size)
    layers = []
    for block in source.blocks:
        attention = SelfAttention(source, block, read_heads(source, block), Preparation(rope if has_rope else None))
        mlp = feed_forward(source, block)
        layers.append([ScaledResidual(attention, residual_scale), ScaledResidual(mlp, residual_scale)])
    return Decoder(source, layers, logit_scale=1 / source.positive("logit_scale"))
