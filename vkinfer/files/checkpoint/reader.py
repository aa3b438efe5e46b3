"""A safetensors checkpoint: its JSON files, and its tensors, read one at a time."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from vkinfer.errors import VkinferError

Json = dict[str, Any]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Weight:
    """A tensor whose shape is known before its values are read, so that a GGUF header can be written first."""

    shape: tuple[int, ...]
    read: Callable[[], Floats]


@dataclass(frozen=True)
class Checkpoint:
    """Files are asked for only when needed, so a model that cannot be converted is refused before it is downloaded."""

    name: str
    find: Callable[[str], Path | None]  # a local copy of the named file, if the checkpoint has one

    def require(self, file: str) -> Path:
        if Path(file).name == file and (path := self.find(file)):
            return path
        raise VkinferError(f"{self.name} has no {file}. Give a whole checkpoint in the safetensors format.")

    def json(self, file: str) -> Json:
        """A JSON file's object, or an empty one if the checkpoint has no such file."""
        path = self.find(file)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise VkinferError(f"{path} is not a JSON object ({error}). Download it again.") from error

    @cached_property
    def config(self) -> Json:
        self.require("config.json")
        return self.json("config.json")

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
        return weight

    @cached_property
    def weights(self) -> dict[str, Weight]:
        index = self.json("model.safetensors.index.json")
        files = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
        return {name: weight for file in files for name, weight in _list_weights(self.require(file)).items()}


def _list_weights(path: Path) -> dict[str, Weight]:
    """The library checks the file, but cannot hand bfloat16 to NumPy, so the tensors are read from their offsets."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, names = file.tell(), checked.keys()
    except SafetensorError as error:
        raise VkinferError(
            f"{path} is truncated or not safetensors ({error}). Download it again, or run `git lfs pull` in a clone."
        ) from error
    return {name: Weight(tuple(header[name]["shape"]), partial(_read, path, start, header[name])) for name in names}


def _read(path: Path, start: int, entry: Json) -> Floats:
    if entry["dtype"] not in ("F32", "F16", "BF16"):
        raise VkinferError(f"{path} has {entry['dtype']} weights. Convert the model's f32, f16 or bf16 checkpoint.")
    begin, end = entry["data_offsets"]
    rows = np.fromfile(path, np.uint8, end - begin, offset=start + begin).reshape(*entry["shape"][:-1], -1)
    return dequantize(rows, GGMLQuantizationType[entry["dtype"]])
