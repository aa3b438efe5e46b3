"""LoRA adapters, which change some of a model's matrices by products of two thin ones: https://arxiv.org/abs/2106.09685."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, read_gguf


class Factors(NamedTuple):
    """An adapter's two matrices for one layer, with GGUF's name for that layer and the adapter's own."""

    layer: str
    name: str
    down: NDArray[np.float32]
    up: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Update:
    """What one adapter adds to one matrix: `up @ down`."""

    origin: Path
    layer: str
    """GGUF's name for the layer."""
    name: str
    """The adapter's own name for the matrix."""
    down: NDArray[np.float16]
    """[rank, columns]"""
    up: NDArray[np.float16]
    """[rows, rank], with the adapter's scale in it."""

    def rows(self, chosen: slice | NDArray[np.intp]) -> "Update":
        return replace(self, up=self.up[chosen])

    def refusal(self, reason: str) -> VkinferError:
        return VkinferError(f"The adapter {self.origin} can't be used: it changes {self.name[:100]!r}, {reason}.")


Updates = dict[str, list[Update]]
"""By GGUF's name for the layer, such as `blk.0.attn_q`."""


def read_adapters(adapters: Iterable[tuple[Path, float]], model: GgufFile) -> Updates:
    """Reads adapters, each a GGUF file or a PEFT folder, and multiplies each by its scale."""
    updates: Updates = {}
    for path, scale in adapters:
        from vkinfer.files.peft import read_peft  # most loads have no adapter, and needn't wait for safetensors

        folder = path.parent if path.name in ("adapter_model.safetensors", "adapter_config.json") else path
        found = list(read_peft(folder, model.metadata) if folder.is_dir() else _read_gguf(path, model))
        if not found:
            raise VkinferError(f"The adapter {path} changes nothing. Give one that has been trained.")
        for layer, name, down, up in found:
            with np.errstate(over="ignore"):
                factors = down.astype(np.float16), (up * np.float64(scale)).astype(np.float16)
            update = Update(path, layer, name, *factors)
            if not (np.isfinite(update.down).all() and np.isfinite(update.up).all()):
                raise update.refusal("by values that are NaN or too large. Check the file and its scale")
            updates.setdefault(layer, []).append(update)
    return updates


def _read_gguf(path: Path, model: GgufFile) -> Iterator[Factors]:
    """Such a file has a `lora_a` and a `lora_b` for each matrix, whose product is multiplied by alpha / rank."""
    file = read_gguf(path)
    metadata, tensors = file.metadata, file.tensors
    if metadata.string("adapter.type", "") != "lora":
        raise VkinferError(f"{path} is not a LoRA adapter. Give a GGUF adapter or a PEFT folder.")
    if "adapter.alora.invocation_tokens" in metadata:
        raise VkinferError(f"{path} is an activated LoRA (aLoRA), which vkinfer doesn't implement.")
    theirs, ours = (each.metadata.string("general.architecture") for each in (file, model))
    alpha = metadata.number("adapter.lora.alpha", 0)
    for name in tensors:
        matrix, _, kind = name.rpartition(".")
        if theirs != ours:
            raise VkinferError(
                f"The adapter {path} changes {matrix[:100]!r} of a {theirs[:100]!r} model, but this one is {ours!r}. "
                "Use the model that it was trained on."
            )
        down, up = (tensors.get(f"{matrix}.lora_{letter}") for letter in "ab")
        if down is None or up is None or kind not in ("lora_a", "lora_b"):
            raise VkinferError(f"{path} has the tensor {name[:100]!r}, which is not one of a LoRA's pairs.")
        if kind == "lora_a":
            factor = alpha / up.shape[-1] if alpha else 1
            yield Factors(matrix.removesuffix(".weight"), matrix, down.floats(), up.floats() * factor)
    file.require_unchanged()
