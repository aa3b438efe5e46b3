"""BERT, RoBERTa and XLM-RoBERTa: attention both ways, learned positions, and a LayerNorm after each residual sum.

BERT: https://arxiv.org/abs/1810.04805. XLM-RoBERTa: https://arxiv.org/abs/1911.02116.
"""

from dataclasses import dataclass

import numpy as np

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Block
from vkinfer.arch.encoder import Backbone
from vkinfer.arch.feed_forward import Mlp
from vkinfer.arch.feed_forward_weights import read_mlp
from vkinfer.arch.source import Source
from vkinfer.ops import epilogues
from vkinfer.ops.embed import add_positions, embed
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.formats import GROUP
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.pooling import add_token_types
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector

_ACTIVATIONS = {
    "gelu": Activation.EXACT_GELU,
    "gelu_new": Activation.GELU,
    "gelu_pytorch_tanh": Activation.GELU,
    "silu": Activation.SILU,
}


@dataclass(frozen=True)
class PostNorm:
    """x = norm(x + block(x))."""

    block: Block
    norm: Norm

    def __call__(self, step: Step, x: Rows) -> None:
        self.block(step, x, epilogues.accumulate(x))
        normalize(step, x, self.norm, x)


def build_backbone(source: Source, rope: Rope | None = None, activation: str = "gelu", gated: bool = False) -> Backbone:
    """Builds a BERT. With `rope`, it has no table of positions."""
    source.expect("hidden_activation", *_ACTIVATIONS)
    function, heads = _ACTIVATIONS[source.string("hidden_activation", activation)], read_heads(source, "blk.0")
    tokens = source.table("token_embd", source.vocabulary, source.hidden_size)
    positions = None if rope else source.table("position_embd", source.context.trained, source.hidden_size)
    types, first_norm, sublayers = _read_types(source), source.layer_norm("token_embd_norm"), []
    for block in source.blocks:
        attention = SelfAttention(source, block, heads, Preparation(rope), causal=False, pre_norm=False)
        mlp = Mlp(read_mlp(source, block, gated), None, function)
        sublayers.append(PostNorm(attention, source.layer_norm(f"{block}.attn_output_norm")))
        sublayers.append(PostNorm(mlp, source.layer_norm(f"{block}.layer_output_norm")))

    def backbone(step: Step) -> Rows:
        x = embed(step, tokens, note=False)
        if positions:
            add_positions(step, positions, x)
        if types:
            add_token_types(step, types, x)
        normalize(step, x, first_norm, x)
        for sublayer in sublayers:
            sublayer(step, x)
        return x

    return backbone


def _read_types(source: Source) -> Vector | None:
    """The embeddings of a pair's first and second text. RoBERTa has one for both."""
    if "token_types.weight" not in source:
        return None
    *rows, _ = source.shape("token_types.weight")
    table = source.floats("token_types.weight", rows[0] if rows else 1, source.hidden_size)
    both = table.take([0, 1], axis=0, mode="clip")
    return source.loader.array(np.pad(both, [(0, 0), (0, -source.hidden_size % GROUP)]))
