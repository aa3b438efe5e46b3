"""The block of multi-head latent attention (MLA): section 2.1 of https://arxiv.org/abs/2405.04434."""

from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType

from vkinfer.arch.attention import LARGEST_HEAD
from vkinfer.arch.linears import read_linears, stack
from vkinfer.arch.source import Source, require
from vkinfer.files.gguf import Tensor
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.head_linear import divided, head_linear, row_per_head
from vkinfer.ops.heads import Rope
from vkinfer.ops.kv_cache import LatentHeads
from vkinfer.ops.latent_attention import LatentProjections, attend_to_latents
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix

LARGEST_ROTARY = 128


@dataclass(frozen=True)
class LatentShape:
    """The sizes of latent attention. A head's query and key have `plain` dimensions, and then `rotary` that turn."""

    heads: int
    latent: int
    plain: int
    rotary: int
    value: int


def read_latent_shape(source: Source) -> LatentShape:
    heads = source.size("attention.head_count", largest=1024)
    latent = source.size("attention.kv_lora_rank", largest=LARGEST_HEAD)
    rotary = source.size("rope.dimension_count", largest=LARGEST_ROTARY)
    # Older files give the heads' sizes under the usual names. Newer ones use those for the cache's.
    suffix = "_mla" if source.count("attention.key_length_mla") else ""
    key, value = (source.size(f"attention.{name}_length{suffix}", largest=LARGEST_HEAD) for name in ("key", "value"))
    source.skip_keys("attention.key_length", "attention.value_length")
    source.expect("attention.head_count_kv", 1, heads)
    require(key > rotary, f"RoPE turns {rotary} dimensions of keys that have {key}")
    require(key % 2 == value % 2 == 0, f"its keys and values have odd sizes, {key} and {value}")
    require(latent % 8 == 0, f"the size of its latents, {latent}, is not a multiple of 8")
    return LatentShape(heads, latent, key - rotary, rotary, value)


class LatentAttention:
    """Attention whose keys and values all come from one short vector for each token, the latent c. With h = norm(x):

        c, k_rotary = kv_a(h)
        q, q_rotary = q_b(norm(q_a(h))), or q(h) in a model that doesn't compress its queries
        score = scale * (q . k_b(norm(c)) + rope(q_rotary) . rope(k_rotary))
        result = output(softmax(score) @ v_b(norm(c)))

    Only norm(c) and rope(k_rotary) are cached, and all heads share them.
    """

    def __init__(self, source: Source, block: str, shape: LatentShape, rope: Rope, scale: float) -> None:
        self.shape, self.rope, self.scale = shape, rope, source.factor("attention.scale", scale)
        self.attn_norm = source.norm(f"{block}.attn_norm")
        query_rows, key_size = shape.heads * (shape.plain + shape.rotary), shape.latent + shape.rotary
        rank, self.q_b = source.count("attention.q_lora_rank"), None
        if f"{block}.attn_q.weight" in source:
            rows = {"attn_q": query_rows}
        else:
            require(rank > 0 and rank % 2 == 0, f"attention.q_lora_rank is {rank}")
            rows = {"attn_q_a": rank}
            self.q_a_norm = source.norm(f"{block}.attn_q_a_norm", rank)
            self.q_b = source.matrix(f"{block}.attn_q_b", query_rows, rank)
        self.inputs = stack(
            source, *read_linears(source, block, rows | {"attn_kv_a_mqa": key_size}, source.hidden_size)
        )
        self.kv_a_norm = source.norm(f"{block}.attn_kv_a_norm", shape.latent)
        self.k_b, self.v_b = _read_absorptions(source, block, shape)
        self.attn_output = source.matrix(f"{block}.attn_output", source.hidden_size, shape.heads * shape.value)
        self.cache = source.layout.of(block).kv_cache(LatentHeads(shape.heads, 1, key_size, latent=shape.latent))

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        projections = self._project(step, x)
        mixed = attend_to_latents(step, projections, self.k_b, self.kv_a_norm, self.rope, self.cache, self.scale)
        values = step.rows("values", x.count, self.attn_output.columns)
        head_linear(step, "value absorption", mixed, self.shape.heads, self.v_b, epilogues.store(values))
        linear(step, "attention output", values, self.attn_output, into)

    def _project(self, step: Step, x: Rows) -> LatentProjections:
        shape, keys = self.shape, step.rows("projections", x.count, self.cache.heads.size)
        plain = step.rows("plain queries", x.count * shape.heads, shape.plain)
        turning = step.rows("turning queries", x.count * shape.heads, shape.rotary)
        each_head = divided(shape.plain, epilogues.store(plain), epilogues.store(turning))
        queries = row_per_head(shape.heads, shape.plain + shape.rotary, each_head)

        def project_inputs(first: Epilogue) -> None:
            both = divided(self.inputs.rows - keys.columns, first, epilogues.store(keys))
            linear(step, "queries and latents", x, self.inputs, both, self.attn_norm)

        if self.q_b is None:
            project_inputs(queries)
        else:
            compressed = step.rows("compressed queries", x.count, self.q_b.columns)
            project_inputs(epilogues.store(compressed))
            linear(step, "queries", compressed, self.q_b, queries, self.q_a_norm)
        return LatentProjections(plain, turning, keys)


def _read_absorptions(source: Source, block: str, shape: LatentShape) -> tuple[Matrix, Matrix]:
    """For each head in turn, the matrix that takes its queries into the latents' space, and the one for its results."""
    if f"{block}.attn_k_b.weight" in source:
        source.skip_tensors(f"{block}.attn_kv_b.weight")  # some files keep it too
        keys = source.tensor(f"{block}.attn_k_b.weight", shape.heads, shape.latent, shape.plain)
        values = source.tensor(f"{block}.attn_v_b.weight", shape.heads, shape.value, shape.latent)
    else:
        keys, values = _separate(source, f"{block}.attn_kv_b.weight", shape)
    matrices = source.loader.stacked(keys), source.loader.stacked(values)
    require(all(len(matrix.parts) == 1 for matrix in matrices), f"the latent attention of {block} is too large")
    return matrices


def _separate(source: Source, name: str, shape: LatentShape) -> tuple[Tensor, Tensor]:
    """Cuts an older file's one matrix in two. Quantized rows can't be transposed, so the keys' part becomes F16."""
    whole = source.tensor(name, shape.heads * (shape.plain + shape.value), shape.latent)
    rows = whole.data.reshape(shape.heads, shape.plain + shape.value, -1)
    values = replace(whole, shape=(shape.heads, shape.value, shape.latent), data=rows[:, shape.plain :].reshape(-1))
    floats = source.floats(name, *whole.shape).reshape(shape.heads, -1, shape.latent)
    halves = np.ascontiguousarray(floats[:, : shape.plain].swapaxes(1, 2), np.float16)
    return replace(
        whole, type=GGMLQuantizationType.F16, shape=halves.shape, data=halves.view(np.uint8).reshape(-1)
    ), values
