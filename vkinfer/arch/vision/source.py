"""A projector's file as a vision tower reads it."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from vkinfer.arch.adapters import Adapters
from vkinfer.arch.source import MOST_LAYERS, Context, Source, not_implemented, require, setting
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, Tensor
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.norm import Norm
from vkinfer.ops.weights import Matrix, Vector, WeightLoader
from vkinfer.ops.whole_batch import PassingLayout

_DECODERS_NAMES = {"ln1": "attn_norm", "ln2": "ffn_norm", "attn_out": "attn_output"}
_OF_SOUND = re.compile(r"a\..*|mm\.a\..*")
_HARMLESS_KEYS = ("projector_type", "projection_dim", "image_size", "feed_forward_length", "attention.head_count")


class TowerSource(Source):
    """A `Source` whose layers have the names of a decoder's, so that the same blocks can read them.

    It also knows the `model` that the projector is to serve.
    """

    def __init__(self, file: GgufFile, model: GgufFile, loader: WeightLoader, most_tokens: int) -> None:
        self.loader, self.layout, self.most_tokens = loader, PassingLayout(KV_FORMATS["f16"]), most_tokens
        self.architecture, self.context = "clip.vision", Context(1 << 16)
        self._file, self._metadata, self._model = file, file.metadata, model
        self._tensors = {_decoders_name(name): tensor for name, tensor in file.tensors.items()}
        self.read_keys, self.read_tensors, self.adapters = set(), set(), Adapters({})
        self.skip_keys(*_HARMLESS_KEYS)  # the tensors show the sizes as well

        self.model_architecture = model.metadata.string("general.architecture")
        self.model_width = model.metadata.integer(f"{self.model_architecture}.embedding_length")
        self.hidden_size, self.patch = self.size("embedding_length"), self.size("patch_size", largest=64)
        self.blocks = [f"blk.{index}" for index in range(self.count("block_count", MOST_LAYERS))]
        self.epsilon = self.positive("attention.layer_norm_epsilon")
        if file.metadata.flag("clip.use_silu", False):
            raise not_implemented([setting("clip.use_silu", True)])

    def require_fit(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise VkinferError(
                f"The projector {self._file.path} does not belong to {self._model.path.name}: {otherwise}. "
                "Give the model's own with --mmproj."
            )

    def require_width(self, width: int) -> None:
        self.require_fit(width == self.model_width, f"it makes embeddings of {width} numbers, not {self.model_width}")

    def model_numbers(self, key: str) -> list[int]:
        """Reads a whole number or an array of them from the model's file. It is empty if the key is missing."""
        full, metadata = f"{self.model_architecture}.{key}", self._model.metadata
        if metadata.is_array(full):
            return [int(value) for value in metadata.array(full)]
        return [metadata.integer(full)] if full in metadata else []

    def token(self, spelling: str) -> int:
        """The id of a token that marks pictures."""
        self.require_fit(spelling in self._tokens, f"that has no token {spelling}")
        return self._tokens.index(spelling)

    @property
    def padding_token(self) -> int:
        return self._model.metadata.integer("tokenizer.ggml.padding_token_id", 0)

    def normalization(self, factor: float = 1, term: float = 0) -> Vector:
        """For each channel the factor on its bytes, and then for each the term. These two follow the file's own."""
        mean, deviation = (self._metadata.array(self._key(key)) for key in ("image_mean", "image_std"))
        require(len(mean) == len(deviation) == 3 and bool((deviation > 1e-6).all()), "its pixels' statistics are wrong")
        values = np.concatenate([factor / 255 / deviation, term - factor * mean / deviation])
        return self.loader.array(values.astype(np.float32))

    def flags(self, key: str) -> list[bool]:
        """Reads a flag for each layer. All are off if the key is missing."""
        if self._key(key) not in self._metadata:
            return [False] * len(self.blocks)
        return [bool(flag) for flag in self.of_each_block(key)]

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(self.loader.array(self.floats(f"{name}.weight", width or self.hidden_size)), self.epsilon)

    def layer_norm(self, name: str, width: int | None = None) -> Norm:
        return replace(self.norm(name, width), bias=self.loader.array(self.biases(name, width or self.hidden_size)))

    def computed_matrix(self, layer: str, weights: NDArray[Any]) -> Matrix:
        """A linear layer with its own biases, and with weights that were made from the file's."""
        halves = np.ascontiguousarray(weights.reshape(len(weights), -1), np.float16)
        tensor = Tensor(f"{layer}.weight", halves.shape, GGMLQuantizationType.F16, halves.view(np.uint8).ravel())
        return replace(self.loader.stacked(tensor), bias=self.unless(0, self.biases(layer, len(weights))))

    def to_model(self, layer: str, columns: int) -> Matrix:
        """Reads a linear layer whose results are the model's embeddings."""
        self.require_width(self.shape(f"{layer}.weight")[0])
        return self.matrix(layer, self.model_width, columns)

    def refuse_unread(self) -> None:
        """Whatever concerns pictures and was never read asks for maths that isn't implemented."""
        values = {key: value for key, value in self._metadata.items() if key.startswith("clip.vision.")}
        keys = [setting(key, value) for key, value in values.items() if key not in self.read_keys and _is_on(value)]
        unread = (name for name in self._file.tensors if name not in self.read_tensors)
        if things := keys + [f"the tensor {name[:100]!r}" for name in unread if not _OF_SOUND.fullmatch(name)]:
            raise not_implemented(things)

    @cached_property
    def _tokens(self) -> list[str]:
        return self._model.metadata.strings("tokenizer.ggml.tokens")


def _decoders_name(name: str) -> str:
    match name.split("."):
        case ["v", "blk", index, layer, kind]:
            return f"blk.{index}.{_DECODERS_NAMES.get(layer, layer)}.{kind}"
    return name


def _is_on(value: object) -> bool:
    return bool(value.any() if isinstance(value, np.ndarray) else value)
