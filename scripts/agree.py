#!/usr/bin/env python3
"""Compare vkinfer's logits with llama.cpp's on full-size files.

    agree.py [SHAPE:RECIPE | FILE.gguf ...] [--cpu]

The figures are the median and the largest |ours - theirs| / |theirs| of 63 positions, over logits less their mean. With
--cpu, they are also given for llama.cpp's own CPU backend, which shows how far rounding alone moves logits.
Needs `llama-perplexity`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from race import model_file, output

import vkinfer

TOKENS = 128  # llama-perplexity saves the logits of the second half


def peer_logits(path: str, *flags: str) -> tuple[list[int], NDArray[np.float32]]:
    """The tokens that llama.cpp read, and its log-probabilities, which it saves in 16 bits down to 16 below the top."""
    with tempfile.TemporaryDirectory() as folder:
        saved, text = Path(folder, "logits"), Path(__file__).parents[1] / "LICENSE"
        sizes = ["-c", str(TOKENS), "-b", str(TOKENS), "--chunks", "1"]
        command = ["llama-perplexity", "-m", path, "-f", str(text), "--save-all-logits", str(saved), *sizes, *flags]
        output(command, check=True)
        words = np.fromfile(saved, np.int32, offset=8)
    vocabulary, tokens, rows = words[1], words[3 : 3 + TOKENS], words[3 + TOKENS :].reshape(TOKENS // 2 - 1, -1)
    scales = rows[:, :1].copy().view(np.float32)
    return tokens.tolist(), rows[:, 2:].copy().view(np.uint16)[:, :vocabulary] * scales


def differences(logits: NDArray[np.float32], reference: NDArray[np.float32]) -> NDArray[np.float32]:
    clipped = [np.maximum(rows, rows.max(axis=1, keepdims=True) - 16) for rows in (logits, reference)]
    ours, theirs = (rows - rows.mean(axis=1, keepdims=True) for rows in clipped)
    return np.asarray(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["llama3-8b:q4_k_m"])
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()

    print(f"{'model':28} {'prefill':>13} {'decode':>13} {'their CPU':>13}")
    for name in args.models:
        path = model_file(name)
        tokens, reference = peer_logits(path, "-fa", "1")
        with vkinfer.load(path, ctx=TOKENS) as model:
            ours = [model.logits(tokens, chunk)[TOKENS // 2 : -1] for chunk in (None, 1)]
        others = [peer_logits(path, "--device", "none")[1]] if args.cpu else []
        errors = [differences(logits, reference) for logits in ours + others]
        print(f"{Path(name).name:28}", *(f"{np.median(each):.4f} {each.max():.4f}" for each in errors), flush=True)


if __name__ == "__main__":
    main()
