"""GPT-2: learned positions, LayerNorm, and an MLP without a gate.

https://cdn.openai.com/better-language-models/language_models_are_unsupervised_multitask_learners.pdf
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.source import Source
from vkinfer.ops import epilogues
from vkinfer.ops.embed import add_positions
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.heads import Preparation
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step


def build(source: Source) -> Decoder:
    heads = read_heads(source, "blk.0")
    positions = source.table("position_embd", source.context.trained, source.hidden_size)
    source.context.longest = min(source.context.longest, source.context.trained)
    layers = []
    for block in source.blocks:
        attention = SelfAttention(source, block, heads, Preparation(), norm=source.layer_norm(f"{block}.attn_norm"))
        layers.append([Residual(attention), Residual(Mlp(source, block))])
    norm = source.layer_norm("output_norm")
    return Decoder(source, layers, before=[lambda step, x: add_positions(step, positions, x)], norm=norm)


class Mlp:
    """down(gelu(up(norm(x))))"""

    def __init__(self, source: Source, block: str) -> None:
        width, hidden = source.hidden_size, source.size("feed_forward_length", block=block)
        self.norm = source.layer_norm(f"{block}.ffn_norm")
        self.up = source.matrix(f"{block}.ffn_up", hidden, width)
        self.down = source.matrix(f"{block}.ffn_down", width, hidden)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        hidden = step.rows("hidden", x.count, self.up.rows)
        linear(step, "up", x, self.up, epilogues.activate(hidden, Activation.GELU), self.norm)
        linear(step, "down", hidden, self.down, into)
