"""The attention block: causal grouped-query attention (GQA), https://arxiv.org/abs/2305.13245."""

import math
from dataclasses import replace

import numpy as np

from vkinfer.arch.linears import read_linear, stack
from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.attention import attend
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.heads import Preparation
from vkinfer.ops.kv_cache import Heads, KvCache
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step

LARGEST_HEAD = 512


def read_heads(source: Source, block: str, suffix: str = "") -> Heads:
    """Reads the number and size of a layer's heads. `suffix` names another pair of keys for the size."""
    count = source.size("attention.head_count", largest=1024, block=block)
    kv_count = source.size("attention.head_count_kv", count, block=block)
    size = source.size(f"attention.key_length{suffix}", source.hidden_size // count, largest=LARGEST_HEAD)
    require(count % kv_count == 0, f"its {count} heads can't share {kv_count} KV heads")
    require(size % 2 == 0, f"its heads have an odd size, {size}")
    require(source.size(f"attention.value_length{suffix}", size) == size, "its keys and values differ in size")
    return Heads(count, kv_count, size)


def windowed(source: Source, heads: Heads, required: bool = False) -> Heads:
    """The heads with the file's sliding window, which is `required` in families that always have one."""
    window = (source.size if required else source.count)("attention.sliding_window", largest=1 << 32)
    return replace(heads, window=window if window < source.context.trained else 0)


class SelfAttention:
    """output(softmax(scale * q @ k.T) @ v), where q, k and v are projections of norm(x).

    Biases, the norms of queries and keys, and sinks are used wherever the file has them. With `shared`, the layer has
    no keys and values of its own, and reads that cache. `norm` is for families whose norm is not RMSNorm. A `softcap`
    bounds the scores. An encoder's attention is not `causal`, and BERT's is not `pre_norm`: its input comes normalized.
    """

    def __init__(
        self,
        source: Source,
        block: str,
        heads: Heads,
        preparation: Preparation,
        scale: float | None = None,
        shared: KvCache | None = None,
        norm: Norm | None = None,
        softcap: float = 0,
        causal: bool = True,
        pre_norm: bool = True,
    ) -> None:
        require(0 <= softcap < 1e30, f"its attention scores are capped at {softcap}")
        self.softcap, self.causal = softcap, causal
        self.scale = source.factor("attention.scale", scale or heads.size**-0.5)
        self.attn_norm = (norm or source.norm(f"{block}.attn_norm")) if pre_norm else None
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
        rows = {"attn_q": 2 * query_rows if preparation.gated else query_rows, "attn_k": kv_rows, "attn_v": kv_rows}
        names = ["attn_q"] if shared else ["attn_q", "attn_k"] if preparation.keys_are_values else list(rows)
        self.attn_qkv = stack(source, *(read_linear(source, block, name, rows, source.hidden_size) for name in names))
        self.attn_output = source.matrix(f"{block}.attn_output", source.hidden_size, query_rows)

        self.cache = shared or source.layout.of(block).kv_cache(heads)
        require(self.cache.heads == heads, f"{block} shares the cache of a layer of another shape")

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        qkv = step.rows("projections", x.count, self.attn_qkv.rows)
        linear(step, "qkv", x, self.attn_qkv, epilogues.store(qkv), self.attn_norm)
        mixed = attend(step, qkv, self.preparation, self.cache, self.scale, self.sinks, self.causal, self.softcap)
        linear(step, "attention output", mixed, self.attn_output, into)
