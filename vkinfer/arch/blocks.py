"""The blocks that architectures are composed of. Each adds its result to the residual stream, in place."""

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.attention import attend
from vkinfer.ops.kv_cache import Heads, KvCache, project
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector

LARGEST_HEAD = 512


def read_heads(source: Source, width: int) -> Heads:
    count = source.size("attention.head_count", largest=1024)
    kv_count = source.size("attention.head_count_kv", count)
    size = source.size("attention.key_length", width // count, largest=LARGEST_HEAD)
    require(count % kv_count == 0, f"its {count} heads can't share {kv_count} KV heads")
    require(size % 2 == 0, f"its heads have an odd size, {size}")
    require(source.size("attention.value_length", size) == size, "its keys and values differ in size")
    return Heads(count, kv_count, size)


class SelfAttention:
    def __init__(self, source: Source, block: str, width: int, heads: Heads, rope: Vector) -> None:
        self.heads, self.rope = heads, rope
        query_rows, kv_rows = heads.count * heads.size, heads.kv_count * heads.size
        layers = {f"{block}.attn_q": query_rows, f"{block}.attn_k": kv_rows, f"{block}.attn_v": kv_rows}
        self.attn_norm = source.norm(f"{block}.attn_norm", width)
        self.attn_qkv = source.loader.stacked(
            *(source.tensor(f"{n}.weight", rows, width) for n, rows in layers.items())
        )
        self.qkv_bias = _bias(source, np.concatenate([source.bias(name, rows) for name, rows in layers.items()]))
        self.attn_output = source.loader.stacked(source.tensor(f"{block}.attn_output.weight", width, query_rows))
        self.output_bias = _bias(source, source.bias(f"{block}.attn_output", width))

    def __call__(self, step: Step, x: Rows, cache: KvCache) -> None:
        queries = project(step, x, self.attn_norm, self.attn_qkv, self.qkv_bias, self.rope, cache)
        mixed = attend(step, queries, cache, scale=self.heads.size**-0.5)
        linear(step, "attention output", mixed, self.attn_output, epilogues.accumulate(x).after_bias(self.output_bias))


class SwiGlu:
    """down(silu(gate(x)) * up(x))"""

    def __init__(self, source: Source, block: str, width: int) -> None:
        self.hidden = source.size("feed_forward_length")
        self.ffn_norm = source.norm(f"{block}.ffn_norm", width)
        gate, up = (source.tensor(f"{block}.{name}.weight", self.hidden, width) for name in ("ffn_gate", "ffn_up"))
        biases = [source.bias(f"{block}.{name}", self.hidden) for name in ("ffn_gate", "ffn_up")]
        if gate.type == up.type:
            both = source.loader.interleaved(gate, up)
            self.passes = [("gate and up", both, _bias(source, np.stack(biases, axis=1).ravel()), epilogues.swiglu)]
        else:
            self.passes = [
                ("gate", source.loader.stacked(gate), _bias(source, biases[0]), epilogues.store),
                ("up", source.loader.stacked(up), _bias(source, biases[1]), epilogues.gate_by),
            ]
        self.ffn_down = source.loader.stacked(source.tensor(f"{block}.ffn_down.weight", width, self.hidden))
        self.down_bias = _bias(source, source.bias(f"{block}.ffn_down", width))

    def __call__(self, step: Step, x: Rows) -> None:
        hidden = step.rows("hidden", x.count, self.hidden)
        for name, matrix, bias, epilogue in self.passes:
            linear(step, name, x, matrix, epilogue(hidden).after_bias(bias), self.ffn_norm)
        linear(step, "down", hidden, self.ffn_down, epilogues.accumulate(x).after_bias(self.down_bias))


def _bias(source: Source, values: NDArray[np.float32]) -> Vector | None:
    return source.loader.array(values) if values.any() else None
