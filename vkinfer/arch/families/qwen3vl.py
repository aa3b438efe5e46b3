"""The text side of Qwen3-VL, dense or with experts. https://arxiv.org/abs/2511.21631

Its multimodal RoPE deals a head's pairs in turn to time, height and width. A token of text has the same position on
all three, which makes that the usual RoPE, and the model a Qwen3. Only pictures add to the first layers (DeepStack).
"""

from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import qwen3
from vkinfer.arch.source import Source


def build(source: Source) -> Decoder:
    return qwen3.build(source)
