"""Qwen3, dense or with experts: Llama's layers, with a norm on each query and key. https://arxiv.org/abs/2505.09388"""

from vkinfer.arch.attention import read_heads
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.families import llama
from vkinfer.arch.prediction_head import PredictionHead, head_block
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation


def build(source: Source) -> Decoder:
    return Decoder(source, _layers(source, source.blocks))


def build_head(source: Source, model: Decoder) -> Decoder:
    """Builds the prediction head, whose one layer is like the model's."""
    block = head_block(source)
    return PredictionHead(source, block, _layers(source, [block])[0], model)


def _layers(source: Source, blocks: list[str]) -> list[list[Residual]]:
    source.require_tensors(*(f"{block}.attn_q_norm.weight" for block in blocks))
    rope = read_rope(source, read_heads(source, blocks[0]).size)
    return llama.layers(source, dict.fromkeys(blocks, Preparation(rope)))
