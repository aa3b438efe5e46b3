"""Mistral Small 3.1 and later, Ministral 3 and Devstral 2: Llama's layers, whose queries grow with their position.

https://arxiv.org/abs/2601.08584
"""

from vkinfer.arch.attention import read_heads
from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import llama
from vkinfer.arch.rope import read_rope, yarn_magnitude
from vkinfer.arch.source import Source
from vkinfer.ops.heads import Preparation, Temperature


def build(source: Source) -> Decoder:
    # The log multiplier takes YaRN's factor back: wholly if it is 1, as in the published models, and not at all if 0.
    taken_back = yarn_magnitude(source, 0.1 * source.number("rope.scaling.yarn_log_multiplier", 0))
    gain = yarn_magnitude(source) / taken_back
    rope = read_rope(source, read_heads(source, "blk.0").size, split_pairs=False, yarn_gain=gain)
    temperature = Temperature()
    if scale := source.factor("attention.temperature_scale", 0):
        period = source.size("rope.scaling.original_context_length", source.context.trained, largest=1 << 40)
        temperature = Temperature(scale, min(period, source.context.longest))
    preparation = Preparation(rope, temperature=temperature)
    return Decoder(source, llama.layers(source, dict.fromkeys(source.blocks, preparation)))
