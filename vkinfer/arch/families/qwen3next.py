"""Qwen3-Next, the forerunner of Qwen3.5: https://huggingface.co/Qwen/Qwen3-Next-80B-A3B-Instruct.

Its files keep the checkpoint's order of heads, in which a delta net's value heads are grouped by their key head.
"""

from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import qwen35
from vkinfer.arch.source import Source


def build(source: Source) -> Decoder:
    return Decoder(source, qwen35.build_layers(source, source.blocks, grouped=True))


build_head = qwen35.build_head
