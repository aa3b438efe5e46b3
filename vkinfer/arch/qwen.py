"""Qwen2 and Qwen3: Llama's layers. The blocks find Qwen2's biases, Qwen3's head norms and any experts in the file."""

from vkinfer.arch import llama
from vkinfer.arch.decoder import Decoder
from vkinfer.arch.source import Source


def build(source: Source) -> Decoder:
    return llama.build(source, split_pairs=True)
