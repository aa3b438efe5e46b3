"""Qwen2 and Qwen2.5: Llama's layers, with biases on queries, keys and values. https://arxiv.org/abs/2407.10671"""

from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import llama
from vkinfer.arch.source import Source


def build(source: Source) -> Decoder:
    return llama.build(source, split_pairs=True)
