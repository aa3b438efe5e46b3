"""The tiny models that the engine's tests share, and variations on them.

Each `.npz` holds 80 token ids, and the logits that transformers computes for them in float32.
"""

from pathlib import Path

import numpy as np
from gguf import GGUFReader, GGUFWriter

import vkinfer
from tests.rig import best_device
from vkinfer.gpu.memory import Block

DATA = Path(__file__).parents[1] / "data"


def fixture(name):
    with np.load(DATA / f"{name}.npz") as recorded:
        return DATA / f"{name}.gguf", recorded["tokens"].tolist(), recorded["logits"].astype(np.float64)


LLAMA, TOKENS, LOGITS = fixture("llama")

CONTEXT = 96
TOLERANCE = 1e-2
"""On the relative error at every position. A wrong norm, bias or RoPE moves the logits by 1.5e-2 or more."""


def load(path=LLAMA, ctx=CONTEXT, parallel=1, **options):
    """The device is named, so that a CPU draws no warning."""
    return vkinfer.load(path, ctx, best_device().index, parallel=parallel, **options)


def forget(model):
    """Empty the prefix cache."""
    model.engine.cancel_all()
    model.engine.runner.kv.reset()


def track_blocks(monkeypatch):
    """Returns a dictionary that from now on has each live block, with the device memory that it takes."""
    sizes, allocate, close = {}, Block.__init__, Block.close

    def noted(block, device, size, host):
        sizes[block] = 0 if host else size
        allocate(block, device, size, host)

    monkeypatch.setattr(Block, "__init__", noted)
    monkeypatch.setattr(Block, "close", lambda block: (sizes.pop(block, 0), close(block)))
    return sizes


def ids(pieces):
    return [piece.token for piece in pieces]


def llama_tensors(original=LLAMA):
    return {tensor.name: np.array(tensor.data) for tensor in GGUFReader(original).tensors}


def write_variation(path, tensors=None, metadata=None, original=LLAMA, kind=None):
    """The model with these arrays added or replaced, and other values for these keys. Bytes are blocks of `kind`."""
    fields = GGUFReader(original).fields
    writer = GGUFWriter(path, fields["general.architecture"].contents())
    for key, field in fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, (metadata or {}).get(key, field.contents()), *field.types)
    for name, values in (llama_tensors(original) | (tensors or {})).items():
        writer.add_tensor(name, values, raw_dtype=kind if values.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
