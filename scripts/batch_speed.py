#!/usr/bin/env python3
"""Time `vkinfer run --batch` and `vkinfer serve` on the same prompts, with as many at once.

    batch_speed.py SHAPE:RECIPE|FILE.gguf [--prompts 256] [--parallel 128] [-n 256]

Each is timed twice: from its start to the last reply, and from when the model is ready. For the batch, the second is
the first less the time of a batch of one token.
"""

import argparse
import json
import random
import string
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from load import post
from race import model_file
from traffic import server

Record = dict[str, Any]


def through_batch(model: list[str], records: list[Record]) -> tuple[int, float]:
    """The tokens that were generated, and the seconds that it took."""
    lines, start = "\n".join(map(json.dumps, records)), time.perf_counter()
    command = [sys.executable, "-m", "vkinfer", "run", *model, "--raw", "--batch", "-"]
    replies = subprocess.run(command, input=lines, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    return sum(json.loads(line)["completion_tokens"] for line in replies.splitlines()), time.perf_counter() - start


def ask(port: int, record: Record) -> int:
    with closing(post(port, "completions", record)) as connection:
        return int(json.load(connection.getresponse())["usage"]["completion_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--parallel", type=int, default=128)
    parser.add_argument("-n", type=int, default=256, help="tokens in each reply")
    args = parser.parse_args()
    model = [model_file(args.model), "--parallel", str(args.parallel), "--ctx", str(args.n + 256)]
    prompts = ("".join(random.choices(string.ascii_letters, k=120)) for _ in range(args.prompts))
    records = [{"prompt": prompt, "max_tokens": args.n, "ignore_eos": True} for prompt in prompts]

    def report(name: str, tokens: int, whole: float, loading: float) -> None:
        print(f"{name:6} {whole:5.1f} s from the start, {tokens / (whole - loading):6.0f} tokens/s once loaded")

    start = time.perf_counter()
    with server([sys.executable, "-m", "vkinfer", "serve", *model]) as port, ThreadPoolExecutor(args.parallel) as pool:
        loading = time.perf_counter() - start
        tokens = sum(pool.map(lambda record: ask(port, record), records))
        report("server", tokens, time.perf_counter() - start, loading)
    report("batch", *through_batch(model, records), through_batch(model, [records[0] | {"max_tokens": 1}])[1])


if __name__ == "__main__":
    main()
