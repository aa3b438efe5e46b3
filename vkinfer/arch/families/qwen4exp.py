"""Qwen4: Qwen3.5's delta nets and gated attention, on several residual streams.

Attention is sparse beyond a budget of tokens, and one layer may begin by looking n-grams up in a large table.
See https://huggingface.co/docs/transformers/model_doc/qwen4_exp.
"""

from vkinfer.arch.attention import read_heads
from vkinfer.arch.decoder import Block, Decoder, Sublayer
from vkinfer.arch.delta_net import DeltaNet, is_delta_net
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.ngrams import NgramMemory, ngram_block
from vkinfer.arch.prediction_head import PredictionHead, head_block
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source
from vkinfer.arch.sparse_attention import SparseAttention
from vkinfer.arch.streams import HyperConnection, read_mixer


def build(source: Source) -> Decoder:
    layers, first_blocks, table = _layers(source, source.blocks), list(range(len(source.blocks))), None
    if block := ngram_block(source):
        memory, index = NgramMemory(source, block), source.blocks.index(block)
        layers.insert(index, [memory])
        first_blocks.insert(index, index)
        table = memory.table if source.layout.of(block) is source.layout else None  # it may be on another device
    mixer = read_mixer(source, "output_hc", injects=False)
    return Decoder(source, layers, mixer=mixer, ngrams=table, first_blocks=first_blocks)


def build_head(source: Source, model: Decoder) -> Decoder:
    """Builds the prediction head, which has one layer of attention, and reads all the model's streams."""
    block = head_block(source)
    mixer = read_mixer(source, f"{block}.nextn.hc_head", injects=False)
    return PredictionHead(source, block, _layers(source, [block])[0], model, mixer)


def _layers(source: Source, blocks: list[str]) -> list[list[Sublayer]]:
    made: list[list[Sublayer]] = []
    rope = None
    for block in blocks:
        attention: Block
        if is_delta_net(source, block):
            attention = DeltaNet(source, block, norm=None, sigmoid_gates=True)
        else:
            heads = read_heads(source, block)
            rope = rope or read_rope(source, heads.size)
            attention = SparseAttention(source, block, heads, rope)
        parts = {"hc_attn": attention, "hc_ffn": feed_forward(source, block, norm=None)}
        made.append([HyperConnection(read_mixer(source, f"{block}.{name}"), part) for name, part in parts.items()])
    return made
