"""Gives each linear layer its share of the LoRA adapters, and refuses an adapter that changes anything else."""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from vkinfer.files.gguf import Tensor
from vkinfer.files.lora import Update, Updates
from vkinfer.ops.weights import LowRank, Matrix, WeightLoader

_OTHER_MODEL = "Use the model that it was trained on"


class Adapters:
    """The updates of all the adapters, and which of them a layer has asked for."""

    def __init__(self, updates: Updates) -> None:
        self._updates, self._read = dict(updates), set[str]()

    def of(self, layer: str, rows: int, columns: int) -> list[Update]:
        """A layer's updates, which must have its shape."""
        self._read.add(layer)
        for update in (updates := self._updates.get(layer, [])):
            rank = len(update.down)
            if (update.up.shape, update.down.shape) != ((rows, rank), (rank, columns)):
                shapes = f"{update.up.shape} times {update.down.shape}"
                raise update.refusal(f"by {shapes}, but this model's matrix is {(rows, columns)}. {_OTHER_MODEL}")
        return updates

    def skip(self, layer: str) -> None:
        self._read.add(layer)

    def rename(self, layer: str, to: str) -> None:
        self._updates[to] = self._updates.get(to, []) + self._updates.pop(layer, [])

    def refuse_unread(self, tensors: Container[str]) -> None:
        """`tensors` are the names of the model's."""
        for layer, updates in self._updates.items():
            if updates and layer not in self._read:
                if f"{layer}.weight" in tensors or "expert" in layer or "embed" in layer:
                    raise updates[0].refusal("which vkinfer can't adapt. Merge it into its model, and convert that")
                raise updates[0].refusal(f"which this model doesn't have. {_OTHER_MODEL}")


def adapted(loader: WeightLoader, matrix: Matrix, updates: Sequence[tuple[slice, Update]]) -> Matrix:
    """The matrix with updates to some of its rows, all joined into one product whose rank is the sum of theirs."""
    if not updates:
        return matrix
    down = np.concatenate([update.down for _, update in updates])
    up, rank = np.zeros((matrix.rows, len(down)), np.float16), 0
    for rows, update in updates:
        up[rows, rank : rank + len(update.down)] = update.up
        rank += len(update.down)
    factors = (loader.stacked(_tensor(f"{updates[0][1].layer}.adapter", values)) for values in (down, up))
    return replace(matrix, adapter=LowRank(*factors))


def _tensor(name: str, values: NDArray[np.float16]) -> Tensor:
    return Tensor(name, values.shape, GGMLQuantizationType.F16, values.ravel().view(np.uint8))
