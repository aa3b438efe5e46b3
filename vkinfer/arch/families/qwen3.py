"""Qwen3, dense or with experts: Llama's layers, with a norm on each query and key. https://arxiv.org/abs/2505.09388"""

from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import llama
from vkinfer.arch.source import Source


def build(source: Source) -> Decoder:
    source.require_tensors(*(f"{block}.attn_q_norm.weight" for block in source.blocks))
    return llama.build(source, split_pairs=True)
