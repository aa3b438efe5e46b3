"""Qwen3.5 and later: three gated delta nets to each layer of gated attention, with an MLP or with experts.

Gated delta nets: https://arxiv.org/abs/2412.06464. Gated attention: https://arxiv.org/abs/2505.06708.
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Block, Decoder, Residual, Sublayer
from vkinfer.arch.delta_net import DeltaNet, is_delta_net
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.prediction_head import PredictionHead, head_block
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation


def build(source: Source) -> Decoder:
    """Builds a Qwen3.5.

    For text, the sections of its multimodal RoPE all have the same position, which makes it the usual one.
    """
    return Decoder(source, build_layers(source, source.blocks))


def build_head(source: Source, model: Decoder) -> Decoder:
    """Builds the prediction head, whose one layer is like the model's."""
    block = head_block(source)
    return PredictionHead(source, block, build_layers(source, [block])[0], model)


def build_layers(source: Source, blocks: list[str], grouped: bool = False) -> list[list[Sublayer]]:
    """With `grouped`, the value heads of a delta net that share a key head are neighbours."""
    made: list[list[Sublayer]] = []
    preparation = None
    for block in blocks:
        mixer: Block
        if is_delta_net(source, block):
            mixer = DeltaNet(source, block, source.norm(f"{block}.attn_norm"), grouped)
        else:
            source.require_tensors(f"{block}.attn_q_norm.weight")
            heads = read_heads(source, block)
            preparation = preparation or Preparation(read_rope(source, heads.size), gated=True)
            mixer = SelfAttention(source, block, heads, preparation)
        made.append([Residual(mixer), Residual(feed_forward(source, block, "post_attention_norm"))])
    return made
