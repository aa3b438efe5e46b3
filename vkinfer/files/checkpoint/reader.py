"""A safetensors checkpoint: its JSON files, and its tensors, read one at a time."""

import json
import math
import re
import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from vkinfer.errors import VkinferError

Json = dict[str, Any]
Floats = NDArray[np.float32]

# Old versions of transformers saved RoPE's frequencies and GPT-2's causal mask. Today's computes them when it loads.
_BUFFER = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")
# The constants of Qwen4's n-gram hash are the only tensors that hold integers.
_INTEGERS = re.compile(r"\.ple_embedding\.(layer_multipliers|ngram_heads_offsets|ngram_heads_vocab_sizes)$")
# In a model that also takes pictures: the encoder, and the ways of saying that a tensor is the language model's.
_ENCODER = re.compile(r"(model\.)?(visual|vision_tower|vision_model|multi_modal_projector|connector)\.")
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)(language|text)_model\.|^model\.(?=mtp\.)")


@dataclass(frozen=True)
class Weight:
    """A tensor whose shape is known before its values are read, so that a GGUF header can be written first."""

    shape: tuple[int, ...]
    read: Callable[[], Floats]
    pieces: Sequence["Weight"] = ()
    """Runs of its rows that can be read one at a time, if it was joined from several tensors."""

    def map(self, function: Callable[[Floats], Floats]) -> "Weight":
        return Weight(self.shape, lambda: function(self.read()))

    def reshaped(self, *shape: int) -> "Weight":
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"a tensor of the shape {self.shape} cannot be divided into {shape}")
        return Weight(shape, lambda: self.read().reshape(shape))

    def transposed(self) -> "Weight":
        """With the rows and columns of each matrix swapped."""
        return Weight((*self.shape[:-2], *self.shape[:-3:-1]), lambda: self.read().swapaxes(-1, -2).copy())

    def take(self, indices: Sequence[int] | NDArray[np.intp], axis: int = 0) -> "Weight":
        shape = list(self.shape)
        shape[axis] = len(indices)
        return Weight(tuple(shape), lambda: self.read().take(indices, axis))


def joined(pieces: Sequence[Weight]) -> Weight:
    """One tensor with the rows of each piece in turn."""
    shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
    return Weight(shape, lambda: np.concatenate([piece.read() for piece in pieces]), pieces)


@dataclass(frozen=True)
class Checkpoint:
    """Files are asked for only when needed, so a model that cannot be converted is refused before it is downloaded."""

    name: str
    folder: Path
    files: Collection[str]  # the names at the top of the folder, even of files that have yet to be downloaded
    fetch: Callable[[str], Path]
    commit: str = ""  # of a Hub repository
    list_unfetched: Callable[[str], dict[str, Weight]] | None = None  # lists a file's tensors instead of fetching it
    _used: set[str] = field(default_factory=set)

    def find(self, file: str) -> Path | None:
        """A local copy of the named file, if the checkpoint has one."""
        return self.fetch(file) if file in self.files else None

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise VkinferError(f"{self.name} has no {file}. Give a whole checkpoint in the safetensors format.")

    def json(self, file: str) -> Json:
        """A JSON file's object, or an empty one if the checkpoint has no such file."""
        path = self.find(file)
        try:
            return dict(json.loads(path.read_bytes(), parse_constant=_infinity)) if path else {}
        except (ValueError, TypeError) as error:
            raise VkinferError(f"{path} is not a JSON object ({error}). Download it again.") from error

    @cached_property
    def config(self) -> Json:
        """If the model also takes pictures, the settings of its language model are brought to the top."""
        self.require("config.json")
        outer = self.json("config.json")
        if not isinstance(inner := outer.get("text_config"), dict):
            return outer
        tied = {"tie_word_embeddings": True} if outer.get("tie_word_embeddings") else {}
        return outer | inner | tied | {"model_type": outer.get("model_type")}

    def expect(self, key: str, *allowed: object) -> None:
        """Refuses other values of a setting that GGUF has no key for. If it is absent, it is taken to be allowed."""
        if key in self.config and self.config[key] not in allowed:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        value = self.config.get(key)
        raise VkinferError(
            f"{self.name} has {key} = {value if isinstance(value, str) else reprlib.repr(value)}, "
            "which a GGUF of its family cannot describe, so it cannot be converted."
        )

    def leave_out(self, prefix: str) -> None:
        """Lets the tensors of a part that the model runs without go unused."""
        self._used.update(name for name in self.weights if name.startswith(prefix))

    def weight(self, name: str, *shape: int) -> Weight:
        """The named tensor, which must have the shape that the configuration implies."""
        weight = self.weights.get(name)
        if weight is None:
            raise VkinferError(f"{self.name} lacks the tensor {name}. Give the checkpoint of a whole language model.")
        if weight.shape != shape:
            raise VkinferError(
                f"{name} in {self.name} has the shape {weight.shape}, but config.json implies {shape}. "
                "Check that the files come from one model."
            )
        self._used.add(name)
        return weight

    def output_matrix(self, embedding: Weight, tied: bool) -> dict[str, Weight]:
        """The matrix that gives the logits, unless the embedding serves as it.

        As in transformers, a checkpoint's own `lm_head` counts if it differs, even where the two are said to be tied.
        """
        if tied and "lm_head.weight" not in self.weights:
            return {}
        head = self.weight("lm_head.weight", *embedding.shape)
        return {} if tied and np.array_equal(head.read(), embedding.read()) else {"output.weight": head}

    def refuse_unused_weights(self) -> None:
        """A tensor that nothing has asked for belongs to another model than the one that is being written."""
        if unused := [name for name in self.weights if name not in self._used and not _BUFFER.search(name)]:
            raise VkinferError(
                f"{self.name} has tensors that the model in config.json would not use, such as {min(unused)}. "
                "Check that the files come from one model, or use a GGUF of it."
            )

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Those of the language model."""
        if "text_config" not in self.config and not str(self.config.get("model_type")).endswith("_text"):
            return self._stored
        return {_WRAPPER.sub("", name): weight for name, weight in self._stored.items() if not _ENCODER.match(name)}

    @property
    def encoder_weights(self) -> dict[str, Weight]:
        """Those of the vision tower, if there is one."""
        return {name: weight for name, weight in self._stored.items() if _ENCODER.match(name)}

    @cached_property
    def _stored(self) -> dict[str, Weight]:
        """Where there is a single file as well as shards, transformers takes the single file."""
        index = {} if "model.safetensors" in self.files else self.json("model.safetensors.index.json")
        weights: dict[str, Weight] = {}
        for file in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
            if self.list_unfetched and file in self.files and not (self.folder / file).is_file():
                shard = self.list_unfetched(file)
            else:
                shard = list_weights(self.require(file))
            if twice := shard.keys() & weights.keys():
                raise VkinferError(f"{self.name} has {min(twice)} in two shards. Check that they come from one model.")
            weights |= shard
        return weights


def _infinity(constant: str) -> float:
    """Python writes these into JSON. Tokenizers give an infinite length, but no setting can be NaN."""
    if constant == "NaN":
        raise ValueError("it holds NaN")
    return float(constant)


def list_weights(path: Path) -> dict[str, Weight]:
    """The library checks the file, but cannot hand bfloat16 to NumPy, so the tensors are read from their offsets."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, names = file.tell(), checked.keys()
    except SafetensorError as error:
        raise VkinferError(
            f"{path} is truncated or not safetensors ({error}). Download it again, or run `git lfs pull` in a clone."
        ) from error
    return {name: Weight(tuple(header[name]["shape"]), partial(_read, path, start, name, header)) for name in names}


def _read(path: Path, start: int, name: str, header: Json) -> Floats:
    entry = header[name]
    if entry["dtype"] not in (("I64",) if _INTEGERS.search(name) else ("F32", "F16", "BF16")):
        raise VkinferError(f"{path} has {entry['dtype']} weights. Convert the model's f32, f16 or bf16 checkpoint.")
    begin, end = entry["data_offsets"]
    data = np.fromfile(path, np.uint8, end - begin, offset=start + begin)
    if data.size < end - begin:
        raise VkinferError(f"{path} was cut short while it was being read. Convert it again once it is whole.")
    if entry["dtype"] == "I64":
        return data.view("<i8")
    values = dequantize(data.reshape(*entry["shape"][:-1], -1), GGMLQuantizationType[entry["dtype"]])
    if not np.isfinite(values).all():
        raise VkinferError(f"{name} in {path} holds NaN or infinity. Use an earlier checkpoint, or download it again.")
    return values
