"""Records in conversions.json.gz the projectors that llama.cpp's converter makes of checkpoints like those of make.py.

python -m tests.data.pictures.make_conversions CONVERTER
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

from tests.data.pictures.make import RECIPES
from tests.files.recorded import summary, write_checkpoint


def record(name, folder):
    import conversion
    import gguf

    model, processor, _ = RECIPES[name]()
    model.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    config, prepared = (json.loads((folder / f"{file}config.json").read_text()) for file in ("", "preprocessor_"))
    shapes = {key: values.shape for key, values in load_file(folder / "model.safetensors").items()}
    write_checkpoint(folder, **(checkpoint := {"config": config, "shapes": shapes, "integers": {}}))
    kind = conversion.get_model_class(type(model).__name__, mmproj=True)
    kind(folder, gguf.LlamaFileType.MOSTLY_F16, folder / "mmproj.gguf").write()
    return {"checkpoint": checkpoint, "processor": prepared} | summary(gguf.GGUFReader(folder / "mmproj.gguf"))


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    records = {}
    for name in ("smolvlm", "qwen3vl", "qwen35"):
        with tempfile.TemporaryDirectory() as folder:
            records[name] = record(name, Path(folder))
    Path(__file__).with_name("conversions.json.gz").write_bytes(gzip.compress(json.dumps(records).encode(), mtime=0))
