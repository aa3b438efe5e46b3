"""A model file as an architecture reads it: checked hyperparameters, and tensors of the shape that they imply."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from gguf.quants import dequantize
from numpy.typing import NDArray

from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, Tensor
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import LayerState
from vkinfer.ops.weights import Matrix, Use, Vector, WeightLoader, format_of

LARGEST_DIMENSION = 1 << 17
LARGEST_VOCABULARY = 1 << 20
MOST_LAYERS = 1024

State = TypeVar("State", bound=LayerState)


class Source:
    """Kernels check no bounds, so every size that reaches one is checked here."""

    def __init__(self, file: GgufFile, loader: WeightLoader, kv_format: KvFormat, ctx: int, slots: int = 1) -> None:
        self.loader, self.kv_format, self.ctx = loader, kv_format, ctx
        self.states: list[list[LayerState]] = [[] for _ in range(slots)]
        """Those of each sequence."""
        self.architecture = file.metadata.string("general.architecture")
        self._metadata, self._tensors = file.metadata, file.tensors

        self.width = self.size("embedding_length")
        self.trained_context = self.size("context_length", largest=1 << 40)
        self.longest_context = 1 << 21
        """An architecture lowers it if positions have a table."""
        self.vocabulary = self._find("token_embd.weight").shape[0]
        require(self.vocabulary <= LARGEST_VOCABULARY, f"it has {self.vocabulary} tokens, over {LARGEST_VOCABULARY}")
        # Trailing blocks that predict further tokens are of no use in generating one at a time.
        count = self.size("block_count", largest=MOST_LAYERS) - self.count("nextn_predict_layers")
        require(count > 0, "it has no layers")
        self.blocks = [f"blk.{index}" for index in range(count)]

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._tensors

    def keep(self, make: Callable[[], State]) -> list[State]:
        """A layer's state, once for each sequence."""
        made = [make() for _ in self.states]
        for states, state in zip(self.states, made, strict=True):
            states.append(state)
        return made

    def size(self, key: str, default: int | None = None, largest: int = LARGEST_DIMENSION, block: str = "") -> int:
        """With a `block`, the value may be an array that has one for each."""
        full = f"{self.architecture}.{key}"
        if block and self._metadata.is_array(full):
            value = self.of_each_block(key)[self.blocks.index(block)]
        else:
            value = self._metadata.integer(full, default)
        require(1 <= value <= largest, f"{key} is {value}, not from 1 to {largest}")
        return value

    def count(self, key: str, largest: int = LARGEST_DIMENSION) -> int:
        """0 if it is missing."""
        return self.size(key, largest=largest) if self.number(key, 0) else 0

    def of_each_block(self, key: str) -> list[int]:
        values = self._metadata.array(f"{self.architecture}.{key}")
        require(values.dtype.kind in "biu" and len(values) >= len(self.blocks), f"{key} has no value for each layer")
        return [int(value) for value in values[: len(self.blocks)]]

    def in_pattern(self, key: str, period: int) -> list[bool]:
        """Which layers are of the usual kind: the key lists them, or says that every so many, one is not."""
        if self._metadata.is_array(f"{self.architecture}.{key}"):
            return [bool(flag) for flag in self.of_each_block(key)]
        period = self.size(key, period)
        return [(index + 1) % period > 0 for index in range(len(self.blocks))]

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._metadata.number(f"{self.architecture}.{key}", default)
        require(1e-30 < value < 1e30, f"{key} is {value}")
        return value

    def number(self, key: str, default: float) -> float:
        return self._metadata.number(f"{self.architecture}.{key}", default)

    def string(self, key: str, default: str) -> str:
        return self._metadata.string(f"{self.architecture}.{key}", default)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Exporters differ on whether to keep a leading dimension of 1."""
        tensor = self._find(name)
        same = tensor.shape in (shape, (1, *shape)) or (1, *tensor.shape) == shape
        require(same, f"{name!r} has the shape {tensor.shape}, but the metadata implies {shape}")
        format_of(tensor)
        return replace(tensor, shape=shape)

    def matrix(self, layer: str, rows: int, columns: int, use: Use = Use.MATRIX) -> Matrix:
        return self.stacked({layer: rows}, columns, use)

    def stacked(self, layers: dict[str, int], columns: int, use: Use = Use.MATRIX) -> Matrix:
        """Linear layers that share an input, each with its number of rows, as one."""
        tensors = [self.tensor(f"{layer}.weight", rows, columns) for layer, rows in layers.items()]
        biases = np.concatenate([self.biases(layer, rows) for layer, rows in layers.items()])
        scales = np.concatenate([self.scales(layer, 1).repeat(rows) for layer, rows in layers.items()])
        return replace(
            self.loader.stacked(*tensors, use=use), bias=self.unless(0, biases), scales=self.unless(1, scales)
        )

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        tensor = self.tensor(name, *shape)
        return np.asarray(dequantize(tensor.data, tensor.type), np.float32).reshape(shape)

    def biases(self, layer: str, *shape: int) -> NDArray[np.float32]:
        """Zeros if the layer has none."""
        name = f"{layer}.bias"
        return self.floats(name, *shape) if name in self else np.zeros(shape, np.float32)

    def scales(self, layer: str, count: int) -> NDArray[np.float32]:
        """Ones if the layer has none."""
        name = f"{layer}.scale"
        return self.floats(name, count) if name in self else np.ones(count, np.float32)

    def unless(self, neutral: float, values: NDArray[np.float32]) -> Vector | None:
        return None if (values == neutral).all() else self.loader.array(values)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weights = self.loader.array(self.floats(f"{name}.weight", width or self.width))
        if self.architecture != "gpt2":
            return Norm(weights, self.positive("attention.layer_norm_rms_epsilon"))
        bias = self.loader.array(self.biases(name, width or self.width))
        return Norm(weights, self.positive("attention.layer_norm_epsilon"), bias)

    def _find(self, name: str) -> Tensor:
        require(name in self, f"the tensor {name!r} is missing")
        return self._tensors[name]


def split(tensor: Tensor, parts: int) -> list[Tensor]:
    """Equal runs of its rows."""
    shape = (math.prod(tensor.shape[:-1]) // parts, tensor.shape[-1])
    return [replace(tensor, shape=shape, data=data) for data in tensor.data.reshape(parts, -1)]


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise VkinferError(f"This model can't be run: {otherwise}. Download or convert it again.")
