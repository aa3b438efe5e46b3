"""SmolLM3: Llama's layers, of which every fourth has no position embedding (NoPE).

The model: https://huggingface.co/blog/smollm3. Mixing RoPE and NoPE: https://arxiv.org/abs/2501.18795.
"""

from vkinfer.arch.attention import read_heads
from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import llama
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation


def build(source: Source) -> Decoder:
    rope = read_rope(source, read_heads(source, "blk.0").size, split_pairs=False)
    pattern = zip(source.blocks, source.in_pattern("attention.rope_pattern", 4), strict=True)
    preparations = {block: Preparation(rope if has_rope else None) for block, has_rope in pattern}
    return Decoder(source, llama.layers(source, preparations))
