#!/usr/bin/env python3
"""Time the encoding of a picture in vkinfer and in llama.cpp, with Qwen3-VL-8B's tower, and print the times as CSV.

    race_pictures.py [--sides 512,1024,1536] [-r 8] [--no-peer] [--profile] [--layers N]

The weights are random, and the language model has only four layers. Both times run from scaled pixels in host memory to
embeddings in host memory, and each is the median of the later half of the repetitions. Needs `llama-mtmd-cli` on PATH.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import synth
from gguf import GGMLQuantizationType, GGUFWriter, TokenType
from PIL import Image
from shapes import SHAPES, metadata, tensors

import vkinfer
from vkinfer.engine.picture_encoder import PictureEncoder
from vkinfer.files.checkpoint.decoder import add_keys
from vkinfer.gpu.memory import Arena
from vkinfer.gpu.program import Program
from vkinfer.pictures.views import View

WIDTH, HIDDEN, HEADS, PATCH, MERGE, POSITIONS, OUTPUT = 1152, 4304, 16, 16, 2, 48, 4096
MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|im_start|>", "<|im_end|>"]
TEXT = replace(SHAPES["qwen3-0.6b"], layers=4, width=OUTPUT, vocab=512)

Tensors = dict[str, tuple[int, ...]]


def write(writer: GGUFWriter, shapes: Tensors) -> None:
    for name, shape in shapes.items():
        is_norm = len(shape) == 1 and name.endswith(".weight")
        kind = GGMLQuantizationType.F32 if len(shape) == 1 or "position" in name else GGMLQuantizationType.F16
        data = synth.data(TEXT, "norm.weight" if is_norm else name, shape, kind)
        writer.add_tensor(name, data.ravel().view("f4" if kind == GGMLQuantizationType.F32 else "f2").reshape(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path: Path, deep: int) -> None:
    writer = GGUFWriter(path, "qwen3vl")
    add_keys(writer, metadata(TEXT) | {"n_deepstack_layers": deep, "rope.dimension_sections": [24, 20, 20, 0]})
    tokens = ["<unk>", "<s>", "</s>", *MARKS, *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * (2 + len(MARKS)) + [TokenType.BYTE] * 256
    fillers = TEXT.vocab - len(tokens)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"▁t{index}" for index in range(fillers)])
    writer.add_token_scores([0.0] * TEXT.vocab)
    writer.add_token_types(types + [TokenType.NORMAL] * fillers)
    writer.add_chat_template("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}")
    write(writer, tensors(TEXT))


def write_projector(path: Path, layers: int, deep: list[int]) -> None:
    merged = WIDTH * MERGE**2
    layer: Tensors = {"ln1": (WIDTH,), "attn_qkv": (3 * WIDTH, WIDTH), "attn_out": (WIDTH, WIDTH), "ln2": (WIDTH,)}
    layer |= {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    merger: Tensors = {"norm": (merged,), "fc1": (merged, merged), "fc2": (OUTPUT, merged)}
    biased: Tensors = {"v.patch_embd": (WIDTH, 3, PATCH, PATCH), "v.post_ln": (WIDTH,)}
    biased |= {"mm.0": merger["fc1"], "mm.2": merger["fc2"]}
    biased |= {f"v.blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    biased |= {f"v.deepstack.{index}.{name}": shape for index in deep for name, shape in merger.items()}
    shapes = {f"{name}.weight": shape for name, shape in biased.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    shapes |= {"v.patch_embd.weight.1": biased["v.patch_embd"], "v.position_embd.weight": (POSITIONS**2, WIDTH)}

    keys: dict[str, Any] = {"projection_dim": OUTPUT, "image_size": POSITIONS * PATCH, "patch_size": PATCH}
    keys |= {"embedding_length": WIDTH, "feed_forward_length": HIDDEN, "block_count": layers}
    keys |= {"attention.head_count": HEADS, "attention.layer_norm_epsilon": 1e-6, "spatial_merge_size": MERGE}
    keys |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "is_deepstack_layers": [i in deep for i in range(layers)]}
    writer = GGUFWriter(path, "clip")
    add_keys(writer, {"has_vision_encoder": True, "projector_type": "qwen3vl_merger", "use_gelu": True})
    add_keys(writer, {f"vision.{name}": value for name, value in keys.items()})
    write(writer, shapes)


def picture(side: int, seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8))


def ours(encoder: PictureEncoder, view: View, repetitions: int) -> list[float]:
    """It first runs for two seconds, since an idle GPU has a low clock."""
    times: list[float] = []
    with closing(Arena(encoder.device, host=True)) as host:
        into = [host.allocate(view.tokens * encoder.token_bytes)]
        encoder.encode(view, into)
        while len(times) < repetitions or sum(times) < 2000:
            start = time.perf_counter()
            encoder.encode(view, into)
            times.append(1000 * (time.perf_counter() - start))
        if not np.isfinite(into[0].view(np.float32)).all():
            raise SystemExit("The embeddings are not finite.")
    return times


def peer(model: Path, projector: Path, side: int, repetitions: int) -> list[float]:
    files = [model.with_name(f"{side}-{seed}.png") for seed in range(repetitions)]
    for seed, file in enumerate(files):
        picture(side, seed).save(file, compress_level=0)
    context = repetitions * ((side // PATCH // MERGE) ** 2 + 16) + 512
    command = ["llama-mtmd-cli", "-m", model, "--mmproj", projector, "--image", ",".join(map(str, files)), "-v"]
    command += ["-p", "Hi", "-n", 1, "-c", context, "-fa", "on", "--chat-template", "chatml"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    times = re.findall(r"(?:slice encoded|batch encoding done) in (\d+) ms", log := done.stdout + done.stderr)
    if not times:
        print(log[-1500:], file=sys.stderr)
    return [float(each) * len(times) / repetitions for each in times]  # it may encode several pictures at once


def profile(encoder: PictureEncoder, tokens: int) -> None:
    """The step's inputs are those of the view that was last encoded."""
    step = encoder.build(next(size for size in encoder.sizes if size >= tokens))[0]
    seconds, flops = Counter[str](), Counter[str]()
    with closing(Program(encoder.device, step.stages, timed=True)) as program:
        program.run()
        for stage, took in zip(step.stages, program.seconds(), strict=True):
            seconds[stage.name] += round(took * 1e6)
            flops[stage.name] += stage.flops
    for name, took in seconds.most_common():
        print(f"{name:32} {took / 1000:8.2f} ms {flops[name] / max(took, 1) / 1e6:6.0f} TFLOPS", file=sys.stderr)


def settled(times: list[float]) -> str:
    return f"{statistics.median(times[len(times) // 2 :]):.1f}" if times else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sides", default="512,1024,1536", help="of square pictures, in multiples of 32 pixels")
    parser.add_argument("-r", type=int, default=8, help="repetitions")
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--profile", action="store_true", help="show each kernel's time too")
    args = parser.parse_args()
    sides, deep = [int(side) for side in args.sides.split(",")], [at for at in (8, 16, 24) if at < args.layers]
    with tempfile.TemporaryDirectory() as folder:
        model, projector = Path(folder, "model.gguf"), Path(folder, "mmproj.gguf")
        write_model(model, len(deep))
        write_projector(projector, args.layers, deep)
        views, times = {side: View.of(picture(side, 0), PATCH * MERGE) for side in sides}, {}
        with vkinfer.load(model, ctx=8192, parallel=1, mmproj=projector) as loaded:
            assert loaded.engine.runner.pictures
            encoder = loaded.engine.runner.pictures.encoder
            for side, view in views.items():
                if view.tokens > encoder.tower.most_tokens:
                    raise SystemExit(f"On this GPU a picture has at most {encoder.tower.most_tokens} tokens.")
                times[side] = ours(encoder, view, args.r)
                if args.profile:
                    profile(encoder, view.tokens)
        print("pixels,tokens,vkinfer ms,llama.cpp ms")
        for side, view in views.items():
            theirs = [] if args.no_peer else peer(model, projector, side, args.r)
            print(f"{side}x{side},{view.tokens},{settled(times[side])},{settled(theirs)}", flush=True)


if __name__ == "__main__":
    main()
