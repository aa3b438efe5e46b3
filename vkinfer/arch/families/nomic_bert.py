"""Nomic's BERT: RoPE in place of learned positions, and SwiGLU. https://arxiv.org/abs/2402.01613"""

from vkinfer.arch.attention import read_heads
from vkinfer.arch.encoder import Backbone
from vkinfer.arch.families import bert
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source


def build_backbone(source: Source) -> Backbone:
    return bert.build_backbone(source, read_rope(source, read_heads(source, "blk.0").size), "silu", gated=True)
