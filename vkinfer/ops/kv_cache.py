"""An attention layer's keys and values, and the projection that fills them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.linear import Norm, linear
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix
from vkinfer.ops.workspace import Workspace


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer."""

    count: int
    kv_count: int
    size: int
    window: int = 0
    """How many positions a query sees, ending with its own; 0 for all."""

    def bytes_per_position(self, format: KvFormat) -> int:
        return 2 * self.kv_count * format.row_bytes(self.size)


@dataclass(frozen=True)
class KvCache:
    heads: Heads
    format: KvFormat
    capacity: int
    keys: Buffer
    values: Buffer

    @staticmethod
    def allocate(workspace: Workspace, heads: Heads, format: KvFormat, capacity: int) -> "KvCache":
        size, padded = heads.bytes_per_position(format) * capacity // 2, format.dims(heads.size) != heads.size
        return KvCache(heads, format, capacity, workspace.allocate(size, padded), workspace.allocate(size, padded))

    @property
    def dims(self) -> int:
        return self.format.dims(self.heads.size)


def turns(frequencies: NDArray[np.float64], head_size: int) -> NDArray[np.uint32]:
    """RoPE's radians per position as `Rotate` takes them. The rest of a head's pairs don't turn."""
    fixed = np.round(frequencies / (2 * np.pi) % 1 * 2**32).astype(np.uint64).astype(np.uint32)
    return np.pad(fixed, (0, head_size // 2 - fixed.size))


def project(
    step: Step, x: Rows, norm: Norm | None, qkv: Matrix, bias: Buffer | None, rope: Buffer, cache: KvCache
) -> Buffer:
    """Compute and rotate queries, keys and values. The keys and values go into the cache; returns the queries."""
    heads, dims = cache.heads, cache.dims
    queries = step.workspace.scratch(f"queries of {heads.size}", x.count * heads.count * dims * 4, zeroed=True)

    def rotate_into(sink: str, *arguments: Out | int) -> None:
        slang_type = f"Rotate<{sink}, {heads.size}, {dims}, {heads.count}, {heads.kv_count}>"
        epilogue = Epilogue(slang_type, (step.batch, rope, Out(queries), *arguments))
        linear(step, "qkv", x, qkv, epilogue.after_bias(bias), norm)

    if cache.format.narrow_float:
        sink = f"IntoCache<{cache.format.narrow_float}, {dims}, {heads.kv_count}>"
        rotate_into(sink, Out(cache.keys), Out(cache.values), cache.capacity)
    else:
        rows = step.workspace.scratch(f"keys of {heads.size}", x.count * 2 * heads.kv_count * dims * 4, zeroed=True)
        rotate_into(f"IntoRows<{dims}, {heads.kv_count}>", Out(rows))
        write_cache(step, rows, cache)
    return queries


def write_cache(step: Step, rows: Buffer, cache: KvCache) -> None:
    """`rows` are floats, as [token][key heads, then value heads][dims]."""
    threads, kv_heads = step.threads(128), cache.heads.kv_count
    dispatch = Dispatch(
        kernel("cache_write", THREADS=threads, Kv=cache.format.slang_type, KV_HEADS=kv_heads, DIMS=cache.dims),
        (divide_up(2 * kv_heads * cache.dims // 8, threads), step.count),
        (step.batch, rows, Out(cache.keys), Out(cache.values), cache.capacity),
    )
    step.add("cache write", dispatch, bytes=rows.size)
