"""Reads linear layers that share an input, whether a file has them merged or apart, and joins them for one dispatch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.adapters import adapted
from vkinfer.arch.source import Source
from vkinfer.files.gguf import Tensor
from vkinfer.files.lora import Update
from vkinfer.ops.weights import Experts, Matrix

MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
}
"""Tensors that hold the rows of several layers, one layer after the other."""


@dataclass(frozen=True)
class Linear:
    """A linear layer that is still in its file: `scales * (x @ weights) + biases`, maybe once for each expert."""

    weights: list[Tensor]
    """Runs of the layer's rows. There are several only if it is cut out of merged experts, or of groups."""
    biases: NDArray[np.float32]
    """[rows], or [experts, rows]."""
    scales: NDArray[np.float32]
    """[1], or [experts]."""
    updates: Sequence[Update] = ()
    """What LoRA adapters add to it."""


def read_linear(source: Source, block: str, name: str, rows: dict[str, int], columns: int, experts: int = 0) -> Linear:
    """Reads one of the layers that share an input. `rows` has them all, since any may share a tensor with it."""
    leading = (experts,) if experts else ()

    holders = []  # the merged layers that could hold it, each with its number of rows, and which are ours
    for merged, parts in MERGED.items():
        if name in parts and rows.keys() >= set(parts):
            first = sum(rows[part] for part in parts[: parts.index(name)])
            holders.append((f"{block}.{merged}", sum(rows[part] for part in parts), slice(first, first + rows[name])))
    alone = f"{block}.{name}", rows[name], slice(None)

    def locate(kind: str) -> tuple[str, int, slice]:
        """The layer that holds this kind of tensor. Each kind merges alone."""
        for holder in holders:
            if f"{holder[0]}.{kind}" in source:
                source.read_tensors.add(f"{block}.{name}.{kind}")
                return holder
        return alone

    # An adapter may have its layers merged where the model has them apart, or the other way round.
    adaptable = [] if experts else [alone, *holders]
    updates = [
        each.rows(ours) for layer, total, ours in adaptable for each in source.adapters.of(layer, total, columns)
    ]
    layer, total, ours = locate("weight")
    tensor = source.tensor(f"{layer}.weight", *leading, total, columns)
    weights = [tensor]
    if total > rows[name]:
        matrices = tensor.data.reshape(experts or 1, total, -1)
        weights = [replace(tensor, shape=(rows[name], columns), data=data[ours].reshape(-1)) for data in matrices]
    layer, total, ours = locate("bias")
    biases = source.biases(layer, *leading, total)[..., ours]
    return Linear(weights, biases, source.scales(locate("scale")[0], experts or 1), updates)


def read_linears(source: Source, block: str, rows: dict[str, int], columns: int, experts: int = 0) -> list[Linear]:
    """All the layers that read an input, from the number of rows of each."""
    return [read_linear(source, block, name, rows, columns, experts) for name in rows]


def read_grouped(source: Source, layer: str, rows: list[int], groups: int, columns: int) -> list[Linear]:
    """Reads layers of these numbers of rows from a tensor that has a share of each for one group after the other."""
    tensor, edges = source.tensor(f"{layer}.weight", sum(rows), columns), np.cumsum([0, *rows]) // groups
    data, biases = tensor.data.reshape(groups, edges[-1], -1), source.biases(layer, sum(rows)).reshape(groups, -1)
    updates, numbers = source.adapters.of(layer, sum(rows), columns), np.arange(sum(rows)).reshape(groups, -1)
    return [
        Linear(
            [replace(tensor, shape=(end - start, columns), data=group[start:end].reshape(-1)) for group in data],
            biases[:, start:end].ravel(),
            source.scales(layer, 1),
            [update.rows(numbers[:, start:end].ravel()) for update in updates],
        )
        for start, end in pairwise(edges.tolist())
    ]


def stack(source: Source, *layers: Linear) -> Matrix:
    """One matrix with the rows of each layer in turn."""
    matrix = source.loader.stacked(*(tensor for layer in layers for tensor in layer.weights))
    biases = np.concatenate([layer.biases for layer in layers])
    scales = np.concatenate([layer.scales.repeat(len(layer.biases)) for layer in layers])
    spans = pairwise(accumulate((len(layer.biases) for layer in layers), initial=0))
    updates = [(slice(*span), update) for span, layer in zip(spans, layers, strict=True) for update in layer.updates]
    matrix = adapted(source.loader, matrix, updates)
    return replace(matrix, bias=source.unless(0, biases), scales=source.unless(1, scales))


def interleave(source: Source, even: Linear, odd: Linear) -> Matrix:
    """One matrix whose rows alternate between two layers of one shape and type."""
    matrix = source.loader.interleaved(*even.weights, *odd.weights)
    biases = np.stack([even.biases, odd.biases], axis=-1)
    scales = np.tile(np.concatenate([even.scales, odd.scales]), len(even.biases))
    updates = [(slice(first, None, 2), update) for first, layer in enumerate((even, odd)) for update in layer.updates]
    matrix = adapted(source.loader, matrix, updates)
    return replace(matrix, bias=source.unless(0, biases), scales=source.unless(1, scales))


def interleave_experts(source: Source, *layers: Linear) -> Experts:
    """A matrix for each expert, of one layer, or with rows that alternate between two."""
    runs = list(zip(*(layer.weights for layer in layers), strict=True))
    experts = source.loader.experts(runs, len(layers[0].scales))
    biases = np.stack([layer.biases for layer in layers], axis=-1)
    scales = np.stack([layers[0].scales, layers[-1].scales], axis=-1)
    return replace(experts, biases=source.unless(0, biases), scales=source.unless(1, scales))
