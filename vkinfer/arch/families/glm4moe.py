"""GLM-4.5, 4.6 and 4.7: grouped-query attention in which RoPE turns half of each head, and DeepSeek-V3's experts.

https://arxiv.org/abs/2508.06471
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.prediction_head import PredictionHead, head_block
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation
from vkinfer.ops.routing import Gating


def build(source: Source) -> Decoder:
    return Decoder(source, _layers(source, source.blocks))


def build_head(source: Source, model: Decoder) -> Decoder:
    """Builds the prediction head, whose one layer is like the model's."""
    block = head_block(source)
    return PredictionHead(source, block, _layers(source, [block])[0], model)


def _layers(source: Source, blocks: list[str]) -> list[list[Residual]]:
    heads, layers = read_heads(source, blocks[0]), []
    preparation = Preparation(read_rope(source, heads.size))
    for block in blocks:
        attention = SelfAttention(source, block, heads, preparation)
        experts = feed_forward(source, block, "post_attention_norm", gating=Gating(sigmoid=True, normalized=False))
        layers.append([Residual(attention), Residual(experts)])
    return layers
