#!/usr/bin/env python3
"""Time a mixture that doesn't fit, on vkinfer and on llama-server's two ways of running one, in the same GPU memory.

    race_offload.py SHAPE:RECIPE|FILE.gguf [--gib 8] [-p 4096] [-n 128] [--only ours|n-cpu-moe|moe-cache ...]

`--n-cpu-moe` gets as many whole layers of experts as fit beside the other weights, the KV cache and `--peer-mib` of
working memory. `--moe-cache-mib` gets the same bytes. vkinfer runs as `vkinfer bench`, which gives its hit rate too.
The speeds are the servers' own, and each is the last of its repetitions, when the caches are warm.
"""

import argparse
import json
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from load import post
from race import model_file, output
from traffic import random_tokens, server

from vkinfer.engine.survey import Survey
from vkinfer.files.gguf import read_gguf

ENGINES = ("ours", "n-cpu-moe", "moe-cache")


def context(args: argparse.Namespace) -> int:
    return int(max(args.p, args.n) + 8)


def ours(path: str, args: argparse.Namespace) -> str:
    flags = ["--max-memory", f"{int(args.gib * 1024)}M", "--ctx", context(args), "-p", args.p, "-n", args.n]
    tests = json.loads(
        output([sys.executable, "-m", "vkinfer", "bench", path, *flags, "-r", args.r, "-o", "json"], True)
    )
    return "   ".join(
        f"{'pp' if test['n_prompt'] else 'tg'} {test['samples_ts'][-1]:8.1f} "
        f"({test.get('expert_hit_rate', 1):.0%} hits, {test.get('bus_bytes_per_token', 0) / 2**20:.1f} MiB a token)"
        for test in tests
    )


def peer_flags(engine: str, path: str, args: argparse.Namespace) -> list[object]:
    """llama.cpp keeps the embeddings on the host, as vkinfer does."""
    file, experts, others = read_gguf(Path(path)), Counter[str](), 0
    for name, tensor in file.tensors.items():
        if "_exps." in name:
            experts[name.split(".")[1]] += tensor.data.size
        elif name != "token_embd.weight" or "output.weight" not in file.tensors:
            others += tensor.data.size
    survey = Survey(file, "f16")
    room = int(args.gib * 2**30) - others - survey.bytes(survey.pools(context(args), 512)) - (args.peer_mib << 20)
    if room <= 0:
        raise SystemExit("That leaves no memory for experts. Raise --gib.")
    if engine == "moe-cache":
        return ["--cpu-moe", "--moe-cache-mib", room >> 20]
    layers = range(max(map(int, experts)) + 2)
    fitting = (first for first in layers if sum(size for at, size in experts.items() if int(at) >= first) <= room)
    return ["--n-cpu-moe", next(fitting)]


def peer(engine: str, path: str, args: argparse.Namespace) -> str:
    """Without a mapped file its experts are in pinned memory, which is its best for prompts."""
    flags = peer_flags(engine, path, args)
    common = ["-c", context(args), "-np", 1, "-ngl", "all", "-fit", "off", "-fa", "on", "-cram", 0, "-lm", "none"]
    with server(["llama-server", "-m", path, *common, "-b", args.ub, "-ub", args.ub, "-t", args.t, *flags]) as port:

        def speed(prompt: int, generated: int, key: str) -> float:
            for _ in range(args.r + 1):
                body = {"prompt": random_tokens(prompt), "max_tokens": generated, "ignore_eos": True}
                with closing(post(port, "completions", body | {"cache_prompt": False})) as connection:
                    timings = json.load(connection.getresponse())["timings"]
            return float(timings[key])

        speeds = [f"pp {speed(args.p, 1, 'prompt_per_second'):8.1f}"] if args.p else []
        speeds += [f"tg {speed(1, args.n, 'predicted_per_second'):8.1f}"] if args.n else []
    return f"{'   '.join(speeds)}   with {' '.join(map(str, flags))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gib", type=float, default=8, help="the GPU memory that each may use")
    parser.add_argument("-p", type=int, default=4096, help="prompt tokens, 0 to skip")
    parser.add_argument("-n", type=int, default=128, help="generated tokens, 0 to skip")
    parser.add_argument("-r", type=int, default=2, help="repetitions, after one to warm up")
    parser.add_argument("-t", type=int, default=8, help="llama.cpp's threads")
    parser.add_argument("-ub", type=int, default=4096, help="llama.cpp's rows in a step")
    parser.add_argument("--peer-mib", type=int, default=512, help="what is set aside for llama.cpp's working memory")
    parser.add_argument("--only", nargs="+", choices=ENGINES, default=ENGINES)
    args = parser.parse_args()

    path = model_file(args.model)
    for engine in args.only:
        print(f"{engine:10} {ours(path, args) if engine == 'ours' else peer(engine, path, args)}", flush=True)


if __name__ == "__main__":
    main()
