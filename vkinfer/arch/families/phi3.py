"""Phi-3 and Phi-4: Llama's layers with merged projections, LongRoPE, and in some a window on every layer.

https://arxiv.org/abs/2404.14219
"""

from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import llama
from vkinfer.arch.source import Source


def build(source: Source) -> Decoder:
    for block in source.blocks:
        if f"{block}.ffn_gate.weight" not in source and f"{block}.ffn_up.weight" in source:
            source.rename(f"{block}.ffn_up", f"{block}.ffn_gate_up")  # its first half is the gate
    return llama.build(source, split_pairs=True)
