"""Llama 2 and 3, Mistral, Mixtral and SmolLM2: pre-norm layers of rotary attention and SwiGLU.

Llama: https://arxiv.org/abs/2302.13971. Mistral's sliding window: https://arxiv.org/abs/2310.06825.
Mixtral's experts: https://arxiv.org/abs/2401.04088.
"""

from vkinfer.arch.attention import SelfAttention, read_heads, windowed
from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation


def build(source: Source, split_pairs: bool = False) -> Decoder:
    """Builds a Llama.

    Llama's converter reorders queries and keys so that RoPE turns neighbours. No other family's does.
    """
    rope = read_rope(source, read_heads(source, "blk.0").size, split_pairs)
    return Decoder(source, layers(source, dict.fromkeys(source.blocks, Preparation(rope))))


def layers(source: Source, preparations: dict[str, Preparation]) -> list[list[Residual]]:
    """Builds a layer of Llama for each of these blocks, with the block's own treatment of queries and keys."""
    made, pattern = [], source.in_pattern("attention.sliding_window_pattern", 0)
    for block, preparation in preparations.items():
        heads = read_heads(source, block)
        sliding = windowed(source, heads)
        attention = SelfAttention(source, block, sliding if pattern[source.blocks.index(block)] else heads, preparation)
        made.append([Residual(attention), Residual(feed_forward(source, block))])
    return made
