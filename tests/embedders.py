"""Tiny embedders and rerankers, with what transformers makes of them. `data/embedders/make_embedders.py` wrote them."""

import json
import zipfile
from pathlib import Path

import numpy as np

import vkinfer
from tests.rig import best_device
from vkinfer.files.convert import convert

EMBEDDERS = "bert", "xlm-roberta", "nomic-bert", "qwen3", "gemma"
RERANKERS = "bert-reranker", "xlm-roberta-reranker"


class Tiny:
    """One checkpoint, unpacked into a folder."""

    def __init__(self, name, root):
        with zipfile.ZipFile(Path(__file__).parent / "data" / "embedders" / "embedders.zip") as archive:
            archive.extractall(root, [file for file in archive.namelist() if file.startswith(f"{name}/")])
        self.folder = root / name
        self.expected = dict(np.load(self.folder / "expected.npz"))
        self.texts, self.query = self.expected["texts"].tolist(), str(self.expected.get("query"))

    @property
    def unit_rows(self):
        return unit(self.expected["rows"])

    def edit(self, file, change):
        path = self.folder / file
        path.write_text(json.dumps(change(json.loads(path.read_text()))))
        return self

    def gguf(self, type="f16"):
        convert(str(self.folder), path := self.folder.with_suffix(".gguf"), type, force=True)
        return path

    def load(self, type="f16", **settings):
        return vkinfer.load(self.gguf(type), device=best_device().index, **settings)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def distance(rows, expected):
    """The furthest that any row is from its own."""
    assert np.shape(rows) == np.shape(expected)
    return np.linalg.norm(np.array(rows) - expected, axis=-1).max()
