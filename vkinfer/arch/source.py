"""A model file as an architecture reads it: checked hyperparameters, and tensors of the shape that they imply."""

import math

import numpy as np
from gguf.quants import dequantize
from numpy.typing import NDArray

from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, Tensor
from vkinfer.ops.linear import Norm
from vkinfer.ops.weights import WeightLoader, format_of

LARGEST_DIMENSION = 1 << 17
LARGEST_VOCABULARY = 1 << 20


class Source:
    """Kernels check no bounds, so every size that reaches one is checked here."""

    def __init__(self, file: GgufFile, loader: WeightLoader) -> None:
        self.loader, self.metadata = loader, file.metadata
        self._tensors = file.tensors
        self._prefix = file.metadata.string("general.architecture")

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._tensors

    def size(self, key: str, default: int | None = None, largest: int = LARGEST_DIMENSION) -> int:
        value = self.metadata.integer(f"{self._prefix}.{key}", default)
        require(1 <= value <= largest, f"{key} is {value}, not from 1 to {largest}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.metadata.number(f"{self._prefix}.{key}", default)
        require(0 < value < math.inf, f"{key} is {value}")
        return value

    def number(self, key: str, default: float) -> float:
        return self.metadata.number(f"{self._prefix}.{key}", default)

    def string(self, key: str, default: str) -> str:
        return self.metadata.string(f"{self._prefix}.{key}", default)

    def vocabulary(self) -> int:
        size = self._find("token_embd.weight").shape[0]
        require(1 <= size <= LARGEST_VOCABULARY, f"it has {size} tokens, not from 1 to {LARGEST_VOCABULARY}")
        return size

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name)
        require(tensor.shape == shape, f"{name!r} has the shape {tensor.shape}, but the metadata implies {shape}")
        format_of(tensor)
        return tensor

    def vector(self, name: str, length: int) -> NDArray[np.float32]:
        tensor = self.tensor(name, length)
        return np.asarray(dequantize(tensor.data, tensor.type), np.float32)

    def bias(self, layer: str, length: int) -> NDArray[np.float32]:
        """Zeros if the layer has none."""
        name = f"{layer}.bias"
        return self.vector(name, length) if name in self else np.zeros(length, np.float32)

    def norm(self, name: str, width: int) -> Norm:
        weights = self.loader.array(self.vector(f"{name}.weight", width))
        return Norm(weights, self.positive("attention.layer_norm_rms_epsilon"))

    def _find(self, name: str) -> Tensor:
        require(name in self, f"the tensor {name!r} is missing")
        return self._tensors[name]


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise VkinferError(f"This model can't be run: {otherwise}. Download or convert it again.")
