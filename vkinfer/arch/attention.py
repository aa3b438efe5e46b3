"""The attention block."""

import math
from dataclasses import replace

import numpy as np

from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.attention import attend
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.heads import Preparation
from vkinfer.ops.kv_cache import Heads, KvCache
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step

LARGEST_HEAD = 512


def read_heads(source: Source, block: str, suffix: str = "") -> Heads:
    """`suffix` names another pair of keys for the head's size."""
    count = source.size("attention.head_count", largest=1024, block=block)
    kv_count = source.size("attention.head_count_kv", count, block=block)
    size = source.size(f"attention.key_length{suffix}", source.width // count, largest=LARGEST_HEAD)
    require(count % kv_count == 0, f"its {count} heads can't share {kv_count} KV heads")
    require(size % 2 == 0, f"its heads have an odd size, {size}")
    require(source.size(f"attention.value_length{suffix}", size) == size, "its keys and values differ in size")
    return Heads(count, kv_count, size)


def windowed(source: Source, heads: Heads) -> Heads:
    window = source.count("attention.sliding_window", largest=1 << 30)
    return replace(heads, window=window if window < source.trained_context else 0)


class SelfAttention:
    """Biases, the norms of queries and keys, and sinks are used wherever the file has them.

    With `shared`, the layer has no keys and values of its own, and reads that cache.
    """

    def __init__(
        self,
        source: Source,
        block: str,
        heads: Heads,
        preparation: Preparation,
        scale: float | None = None,
        shared: list[KvCache] | None = None,
    ) -> None:
        self.scale = scale or heads.size**-0.5
        self.attn_norm = source.norm(f"{block}.attn_norm")
        self.preparation = replace(preparation, has_keys=shared is None)
        if f"{block}.attn_q_norm.weight" in source:
            query_norm = source.norm(f"{block}.attn_q_norm", heads.size)
            key_norm = None if shared else source.norm(f"{block}.attn_k_norm", heads.size)
            self.preparation = replace(self.preparation, query_norm=query_norm, key_norm=key_norm)
        self.sinks = None
        if f"{block}.attn_sinks.weight" in source:
            sinks = source.floats(f"{block}.attn_sinks.weight", heads.count)
            self.sinks = source.loader.array(sinks * np.float32(math.log2(math.e)))

        query_rows, kv_rows = heads.count * heads.size, heads.kv_count * heads.size
        names = "q" if shared else "qk" if preparation.keys_are_values else "qkv"
        layers = {f"{block}.attn_{n}": query_rows * (1 + preparation.gated) if n == "q" else kv_rows for n in names}
        if f"{block}.attn_qkv.weight" in source:
            layers = {f"{block}.attn_qkv": sum(layers.values())}
        self.attn_qkv = source.stacked(layers, source.width)
        self.attn_output = source.matrix(f"{block}.attn_output", source.width, query_rows)

        self.caches = shared or source.keep(
            lambda: KvCache(source.loader.allocate, heads, source.kv_format, source.ctx)
        )
        require(self.caches[0].heads == heads, f"{block} shares the cache of a layer of another shape")

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        projections = step.rows("projections", x.count, self.attn_qkv.rows)
        linear(step, "qkv", x, self.attn_qkv, epilogues.store(projections), self.attn_norm)
        mixed = step.each_sequence(
            lambda one: attend(
                one, one.own(projections), self.preparation, self.caches[one.slot], self.scale, self.sinks
            )
        )
        linear(step, "attention output", mixed, self.attn_output, into)
