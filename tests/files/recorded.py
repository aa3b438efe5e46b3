"""What the converter's tests and `tests/data/make_conversions.py` share: weights from their names, and a summary.

Only NumPy is needed, so both can run in environments of their own.
"""

import json
from zlib import crc32

import numpy as np
from safetensors.numpy import save_file


def _random(name, shape):
    """`RandomState` gives the same numbers in every version of NumPy."""
    return np.random.RandomState(crc32(name.encode())).standard_normal(shape)


def write_checkpoint(folder, config, shapes, integers):
    weights = {name: _random(name, shape).astype(np.float16).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights | {name: np.array(values) for name, values in integers.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def summary(reader):
    """A GGUF file's architecture and its keys, and each tensor's type, shape and product with a random one."""
    architecture = reader.fields["general.architecture"].contents()
    keys = {
        key.partition(".")[2]: [field.types[-1].name, field.contents()]
        for key, field in reader.fields.items()
        if key.startswith(f"{architecture}.")
    }
    tensors = {}
    for tensor in reader.tensors:
        product = tensor.data.ravel().astype(np.float64) @ _random(tensor.name, tensor.data.size)
        tensors[tensor.name] = [tensor.tensor_type.name, tensor.shape.tolist(), round(float(product), 4)]
    return {"architecture": architecture, "keys": keys, "tensors": tensors}
