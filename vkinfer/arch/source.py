"""A model file as an architecture reads it: checked hyperparameters, and tensors of the shape that they imply."""

import reprlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.adapters import Adapters, adapted
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, Tensor
from vkinfer.files.hadamard import rotation_keys
from vkinfer.files.metadata import Value
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.norm import Norm
from vkinfer.ops.weights import Matrix, Use, Vector, WeightLoader, format_of

LARGEST_DIMENSION = 1 << 17
LARGEST_VOCABULARY = 1 << 20
MOST_LAYERS = 1024


@dataclass
class Context:
    """The lengths of sequence that matter to a model."""

    trained: int
    longest: int = 1 << 21
    """The longest context that can be run. An architecture lowers it if positions have a table."""
    long_rope: int | None = None
    """The length beyond which LongRoPE takes its long factors."""
    scratch_per_position: float = 0
    """The bytes that a step needs for each of its rows and each position of the context."""


class Source:
    """The keys and tensors of a model file, behind getters that check them and note which have been read.

    Kernels check no bounds, so every size that reaches one is checked here. Keys are named without the architecture's
    prefix. What is never read is judged by `unread.py`.
    """

    def __init__(self, file: GgufFile, loader: WeightLoader, kv_format: KvFormat, with_heads: bool = False) -> None:
        self.loader, self.layout = loader, CacheLayout(kv_format)
        self.architecture = file.metadata.string("general.architecture")
        self._file, self._metadata, self._tensors = file, file.metadata, file.rotated_tensors()
        self.read_keys = rotation_keys(file.metadata)
        self.read_tensors: set[str] = set()
        """The keys and the tensors that have been read, by their names in the file."""
        self.adapters = Adapters({})

        self.hidden_size = self.size("embedding_length")
        self.context = Context(self.size("context_length", largest=1 << 40))
        self.vocabulary = self._find("token_embd.weight").shape[0]
        require(self.vocabulary <= LARGEST_VOCABULARY, f"it has {self.vocabulary} tokens, over {LARGEST_VOCABULARY}")
        # Trailing blocks that predict further tokens are read only for a prediction head.
        count, heads = self.size("block_count", largest=MOST_LAYERS), self.count("nextn_predict_layers")
        require(not with_heads or 0 < heads <= count, f"it has {heads} prediction layers")
        count -= 0 if with_heads else heads
        require(count > 0, "it has no layers")
        self.blocks = [f"blk.{index}" for index in range(count)]

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._tensors

    def size(self, key: str, default: int | None = None, largest: int = LARGEST_DIMENSION, block: str = "") -> int:
        """Reads a key that is a whole number from 1 to `largest`.

        With a `block`, the value may be an array that has one for each.
        """
        full = self._key(key)
        if block and self._metadata.is_array(full):
            value = self.of_each_block(key)[self.blocks.index(block)]
        else:
            value = self._metadata.integer(full, default)
        require(1 <= value <= largest, f"{key} is {value}, not from 1 to {largest}")
        return value

    def count(self, key: str, largest: int = LARGEST_DIMENSION, block: str = "") -> int:
        """Reads a `size` that may be 0, and counts as 0 if it is missing."""
        in_array = block and self._metadata.is_array(self._key(key))
        value = self.of_each_block(key)[self.blocks.index(block)] if in_array else self.number(key, 0)
        return self.size(key, largest=largest, block=block) if value else 0

    def integer(self, key: str, largest: int) -> int:
        """Reads a whole number from 0 to `largest`, which must be there."""
        value = self._metadata.integer(self._key(key))
        require(0 <= value <= largest, f"{key} is {value}, not from 0 to {largest}")
        return value

    def integers(self, key: str) -> NDArray[np.int64]:
        """Reads an array of whole numbers that aren't negative. It counts as empty if it is missing."""
        values = self._metadata.array(self._key(key), np.zeros(0, np.int64))
        require(values.dtype.kind in "iu" and bool((values.astype(np.int64) >= 0).all()), f"{key} holds other numbers")
        return values.astype(np.int64)

    def of_each_block(self, key: str) -> list[int]:
        values = self._metadata.array(self._key(key))
        require(values.dtype.kind in "biu" and len(values) >= len(self.blocks), f"{key} has no value for each layer")
        return [int(value) for value in values[: len(self.blocks)]]

    def in_pattern(self, key: str, period: int) -> list[bool]:
        """Which layers are of the usual kind: the key lists them, or says that every so many, one is not.

        With a period of 0, all are.
        """
        if self._metadata.is_array(self._key(key)):
            return [bool(flag) for flag in self.of_each_block(key)]
        period = self._metadata.integer(self._key(key), period)
        require(period >= 0, f"{key} is {period}")
        return [not period or (index + 1) % period > 0 for index in range(len(self.blocks))]

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._metadata.number(self._key(key), default)
        require(1e-30 < value < 1e30, f"{key} is {value}")
        return value

    def factor(self, key: str, default: float) -> float:
        """A multiplier that exporters leave out, or write as 0, where the model has the usual one."""
        return self.positive(key) if self.number(key, 0) else default

    def number(self, key: str, default: float) -> float:
        return self._metadata.number(self._key(key), default)

    def string(self, key: str, default: str) -> str:
        return self._metadata.string(self._key(key), default)

    def flag(self, key: str, default: bool) -> bool:
        return self._metadata.flag(self._key(key), default)

    def expect(self, key: str, *implemented: float | str) -> None:
        """Refuses a file that has the key with any other value."""
        if (full := self._key(key)) in self._metadata:
            value = dict(self._metadata.items())[full]
            if not all(one in implemented for one in np.ravel(value).tolist()):
                raise not_implemented([setting(full, value)])

    def skip_keys(self, *keys: str) -> None:
        """Marks keys as having no effect on this model."""
        self.read_keys.update(map(self._key, keys))

    def skip_tensors(self, *names: str) -> None:
        """Marks tensors as having no effect on this model."""
        self.read_tensors.update(names)
        for name in names:
            self.adapters.skip(name.removesuffix(".weight"))

    def require_tensors(self, *names: str) -> None:
        """Refuses a file without these tensors, which a block would do without, but which the family always has."""
        for name in names:
            require(name in self, f"the tensor {name!r} is missing")

    def rename(self, layer: str, to: str) -> None:
        """Makes a layer's tensors known by the name that other families use."""
        self.adapters.rename(layer, to)
        for kind in ("weight", "bias", "scale"):
            if f"{layer}.{kind}" in self:
                self._tensors[f"{to}.{kind}"] = self._tensors.pop(f"{layer}.{kind}")

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Finds a tensor and checks its shape. Exporters differ on whether to keep a leading dimension of 1."""
        tensor = self._find(name)
        same = tensor.shape in (shape, (1, *shape)) or (1, *tensor.shape) == shape
        require(same, f"{tensor.name!r} has the shape {tensor.shape}, but the metadata implies {shape}")
        format_of(tensor)
        return replace(tensor, shape=shape)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def mapped(self, name: str, *shape: int) -> Tensor:
        """Finds a tensor that stays in the file, where the host reads a row here and there."""
        tensor = self.tensor(name, *shape)
        require(tensor.rotation is None, f"{name!r} has a Hadamard rotation, which a table in the file can't have")
        self._file.expect_random_reads(tensor.data)
        return tensor

    def matrix(self, layer: str, rows: int, columns: int) -> Matrix:
        """A linear layer, with any bias, scale and adapters."""
        matrix = self.with_adapters(layer, self.loader.stacked(self.tensor(f"{layer}.weight", rows, columns)))
        scales = self.scales(layer, 1).repeat(rows)
        return replace(matrix, bias=self.unless(0, self.biases(layer, rows)), scales=self.unless(1, scales))

    def with_adapters(self, layer: str, matrix: Matrix) -> Matrix:
        updates = self.adapters.of(layer, matrix.rows, matrix.columns)
        return adapted(self.loader, matrix, [(slice(None), update) for update in updates])

    def table(self, layer: str, rows: int, columns: int, use: Use = Use.LOOKUP) -> Matrix:
        """Reads a table of embeddings. A lookup applies no bias or scale, so none is read."""
        return self.loader.stacked(self.tensor(f"{layer}.weight", rows, columns), use=use)

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self.tensor(name, *shape).floats()

    def biases(self, layer: str, *shape: int) -> NDArray[np.float32]:
        """Reads a layer's biases, which are zeros if it has none."""
        name = f"{layer}.bias"
        return self.floats(name, *shape) if name in self else np.zeros(shape, np.float32)

    def scales(self, layer: str, count: int) -> NDArray[np.float32]:
        """Reads a layer's scales, which are ones if it has none."""
        name = f"{layer}.scale"
        return self.floats(name, count) if name in self else np.ones(count, np.float32)

    def unless(self, neutral: float, values: NDArray[np.float32]) -> Vector | None:
        """The values on the device, or None if they would change nothing."""
        return None if (values == neutral).all() else self.loader.array(values)

    def repeated(self, factor: float, count: int) -> Vector | None:
        """A factor for each of so many outputs, or None if it is 1."""
        return self.unless(1, np.full(count, factor, np.float32))

    def norm(self, name: str, width: int | None = None) -> Norm:
        """Reads the weights of an RMSNorm."""
        weights = self.loader.array(self.floats(f"{name}.weight", width or self.hidden_size))
        return Norm(weights, self.positive("attention.layer_norm_rms_epsilon"))

    def layer_norm(self, name: str) -> Norm:
        weights = self.loader.array(self.floats(f"{name}.weight", self.hidden_size))
        bias = self.loader.array(self.biases(name, self.hidden_size))
        return Norm(weights, self.positive("attention.layer_norm_epsilon"), bias)

    def _key(self, key: str) -> str:
        full = f"{self.architecture}.{key}"
        self.read_keys.add(full)
        return full

    def _find(self, name: str) -> Tensor:
        self.require_tensors(name)
        self.read_tensors.add(self._tensors[name].name)
        return self._tensors[name]


def setting(key: str, value: Value) -> str:
    """A key and its value, short enough for a message."""
    return f"{key[:100]!r} = {reprlib.repr(value[:8].tolist() if isinstance(value, np.ndarray) else value)}"


def not_implemented(things: list[str]) -> VkinferError:
    listed = ", ".join(things[:4]) + (f" and {len(things) - 4:,} more" if len(things) > 4 else "")
    return VkinferError(
        f"This model can't be run: its results depend on what vkinfer doesn't implement: {listed}. "
        "Use another file of the model, or the program that this one was made for."
    )


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise VkinferError(f"This model can't be run: {otherwise}. Download or convert it again.")
