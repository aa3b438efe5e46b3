"""GPT-2: learned positions, LayerNorm, and an MLP without a gate.

https://cdn.openai.com/better-language-models/language_models_are_unsupervised_multitask_learners.pdf
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import Mlp
from vkinfer.arch.feed_forward_weights import read_mlp
from vkinfer.arch.source import Source
from vkinfer.ops.embed import add_positions
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.heads import Preparation


def build(source: Source) -> Decoder:
    heads = read_heads(source, "blk.0")
    positions = source.table("position_embd", source.context.trained, source.hidden_size)
    source.context.longest = min(source.context.longest, source.context.trained)
    layers = []
    for block in source.blocks:
        attention = SelfAttention(source, block, heads, Preparation(), norm=source.layer_norm(f"{block}.attn_norm"))
        mlp = Mlp(read_mlp(source, block, gated=False), source.layer_norm(f"{block}.ffn_norm"), Activation.GELU)
        layers.append([Residual(attention), Residual(mlp)])
    norm = source.layer_norm("output_norm")
    return Decoder(source, layers, before=[lambda step, x: add_positions(step, positions, x)], norm=norm)
