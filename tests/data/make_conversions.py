"""Records in conversions.json.gz what llama.cpp's converter makes of tiny checkpoints.

    python -m tests.data.make_conversions CONVERTER_FOLDER CHECKPOINT...

Only a checkpoint's config.json, its shapes and its integers count. Each is recorded under its folder's name, and
other records stay. It needs torch, transformers, and the folder of llama.cpp's that holds `conversion/`.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

from tests.files.recorded import summary, write_checkpoint

RECORDS = Path(__file__).with_name("conversions.json.gz")


def record(checkpoint, folder):
    import conversion
    import gguf

    config, weights = json.loads((checkpoint / "config.json").read_text()), load_file(checkpoint / "model.safetensors")
    # transformers renames the kinds of layers when it saves a model, and the converter knows only the published names.
    text, published = config.get("text_config", config), {"indexed_attention": "full_attention"}
    if config["model_type"] == "granitemoehybrid":
        published = {"full_attention": "attention", "linear_attention": "mamba"}
    if "layer_types" in text:
        text["layer_types"] = [published.get(kind, kind) for kind in text["layer_types"]]
    inputs = {
        "config": config,
        "shapes": {name: values.shape for name, values in weights.items() if values.dtype.kind == "f"},
        "integers": {name: values.tolist() for name, values in weights.items() if values.dtype.kind == "i"},
    }
    write_checkpoint(folder, **inputs)

    kind = conversion.get_model_class(config["architectures"][0])
    kind = getattr(kind, "Ministral3Model", kind)  # Mistral 3's class only passes the work on to this one
    kind.set_vocab, kind.no_mtp = lambda self: None, not any("mtp." in name or "eh_proj" in name for name in weights)
    kind(folder, gguf.LlamaFileType.MOSTLY_F16, folder / "model.gguf", hparams=json.loads(json.dumps(config))).write()
    return {"checkpoint": inputs} | summary(gguf.GGUFReader(folder / "model.gguf"))


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    records = json.loads(gzip.decompress(RECORDS.read_bytes())) if RECORDS.exists() else {}
    for checkpoint in map(Path, sys.argv[2:]):
        with tempfile.TemporaryDirectory() as folder:
            records[checkpoint.name] = record(checkpoint, Path(folder))
    RECORDS.write_bytes(gzip.compress(json.dumps(records, sort_keys=True).encode(), mtime=0))
