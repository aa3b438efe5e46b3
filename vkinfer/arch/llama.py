"""Llama 2 and 3, Mistral and SmolLM2: pre-norm blocks of rotary attention and SwiGLU."""

from collections.abc import Sequence

from vkinfer.arch.blocks import SelfAttention, SwiGlu, read_heads
from vkinfer.arch.rope import rope_frequencies
from vkinfer.arch.source import Source
from vkinfer.errors import VkinferError
from vkinfer.ops import epilogues
from vkinfer.ops.embed import embed, wanted_rows
from vkinfer.ops.kv_cache import KvCache, turns
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step


class Llama:
    def __init__(self, source: Source) -> None:
        if source.number("expert_count", 0):
            raise VkinferError("This model is a mixture of experts. vkinfer runs only dense llama models.")
        width, self.vocabulary = source.size("embedding_length"), source.vocabulary()
        self.trained_context = source.size("context_length", largest=1 << 40)
        heads = read_heads(source, width)
        rope = source.loader.array(turns(rope_frequencies(source, heads.size), heads.size))

        self.token_embd = source.loader.stacked(source.tensor("token_embd.weight", self.vocabulary, width))
        self.blocks = [
            (SelfAttention(source, f"blk.{index}", width, heads, rope), SwiGlu(source, f"blk.{index}", width))
            for index in range(source.size("block_count", largest=1024))
        ]
        self.layer_heads = [heads] * len(self.blocks)
        self.output_norm = source.norm("output_norm", width)
        self.output = self.token_embd
        if "output.weight" in source:
            self.output = source.loader.stacked(source.tensor("output.weight", self.vocabulary, width))

    def forward(self, step: Step, caches: Sequence[KvCache]) -> Rows:
        x = embed(step, self.token_embd)  # [tokens, width]
        for (attention, feed_forward), cache in zip(self.blocks, caches, strict=True):
            attention(step, x, cache)
            if cache is caches[-1]:
                x = wanted_rows(step, x)
            feed_forward(step, x)
        logits = step.rows("logits", x.count, self.vocabulary)
        linear(step, "output", x, self.output, epilogues.store(logits), self.output_norm)
        return logits
