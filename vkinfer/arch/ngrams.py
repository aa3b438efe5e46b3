"""A memory of n-grams, which one layer looks up and adds to the residual streams. GGUF calls it "ple".

It follows Engram, https://arxiv.org/abs/2601.07372.
"""

import numpy as np

from vkinfer.arch.linears import read_linears, stack
from vkinfer.arch.source import Source, require
from vkinfer.arch.streams import read_streams
from vkinfer.ops import epilogues
from vkinfer.ops.codebooks import grid_words
from vkinfer.ops.linear import linear
from vkinfer.ops.ngrams import NgramTable, NgramWeights, add_ngrams, embed_ngrams
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import format_of

_TABLE = "per_layer_token_embd.weight"


class NgramMemory:
    """Each stream of x += v + silu(convolution(norm(v))), where v = gate * value(e), and e embeds a token's n-grams.

    A stream's gate is the sigmoid of the signed square root of norm(key(e)) . norm(stream) / sqrt(width).
    """

    def __init__(self, source: Source, block: str) -> None:
        self.table, width = _read_table(source), read_streams(source) * source.hidden_size
        rows = {"ple_key": width, "ple_value": source.hidden_size}
        self.projection = stack(source, *read_linears(source, block, rows, self.table.columns))
        key, query, value = (source.norm(f"{block}.ple_norm_{name}", width) for name in ("key", "query", "conv"))
        count, dilation = source.size("ple.conv_kernel", largest=8), self.table.reach + 1
        taps = source.loader.array(source.floats(f"{block}.ple_conv1d.weight", width, count))
        offset = source.layout.of(block).recurrent_state(4 * width * max((count - 1) * dilation, 1))
        self.weights = NgramWeights(key, query, value, taps, count, dilation, offset)

    def __call__(self, step: Step, x: Rows) -> None:
        projections = step.rows("projections", x.count, self.projection.rows)
        linear(step, "n-gram input", embed_ngrams(step, self.table), self.projection, epilogues.store(projections))
        add_ngrams(step, projections, self.weights, x)


def ngram_block(source: Source) -> str | None:
    """The block that has the memory, if any has."""
    layers = source.integers("ple.layers").tolist()
    require(all(layer < len(source.blocks) for layer in layers), f"ple.layers is {layers[:8]}, beyond its layers")
    source.expect("ple.layers", *layers[:1])  # files have room for the hashes of only one
    return source.blocks[layers[0]] if layers else None


def _read_table(source: Source) -> NgramTable:
    longest, heads = source.size("ple.ngram_size", largest=8), source.size("ple.heads_per_ngram", largest=64)
    multipliers, starts, sizes = (
        source.integers(f"ple.{key}") for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes")
    )
    complete = longest == len(multipliers) > 1 and len(starts) == len(sizes) == (longest - 1) * heads
    require(complete, f"its hashes don't suit {heads} heads for each n-gram of up to {longest} tokens")

    count, width = source.shape(_TABLE)[0], source.shape(_TABLE)[-1]
    source.expect("embedding_length_per_layer_input", width)
    require(
        bool(((sizes > 0) & (sizes <= count - starts)).all()), f"its n-grams need more than the {count} rows it has"
    )
    require(width * len(sizes) <= 1 << 15, f"its n-gram embeddings are {width * len(sizes)} wide")
    tensor = source.mapped(_TABLE, count, width)
    format, boundary = format_of(tensor), source.integer("ple.eos_token_id", source.vocabulary - 1)
    codebook = source.loader.array(grid_words(format.name)) if format.has_codebook else None
    starts, sizes = np.reshape([starts, sizes], (2, longest - 1, heads))
    rows = tensor.data.reshape(count, -1)
    return NgramTable(rows, format, width * sizes.size, multipliers, starts, sizes, boundary, codebook)
