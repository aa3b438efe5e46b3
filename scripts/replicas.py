#!/usr/bin/env python3
"""Measure what `--replicas` costs beside a plain server, and how much of conversations' prompts it reuses.

    replicas.py MODEL [--replicas 2] [--requests 200] [--conversations 24] [--turns 6] [flags for `vkinfer serve`]

Both servers run at once and are timed in turns, so that a busy machine slows both alike.
"""

import argparse
import json
import random
import re
import statistics
import string
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from load import VKINFER, post

PARALLEL = 4
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"  # models with random weights have none


@contextmanager
def server(*arguments: str) -> Iterator[int]:
    """Gives its port."""
    command = [*VKINFER, "serve", *arguments, "--port", "0", "--parallel", f"{PARALLEL}", "--chat-template", TEMPLATE]
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        process = subprocess.Popen(command, stderr=file)
        try:
            while not (found := re.search(r":(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
            yield int(found[1])
        finally:
            process.terminate()
            process.wait()


def milliseconds(port: int, tokens: int) -> tuple[float, float]:
    """To the first and to the last token of a streamed reply."""
    start = time.perf_counter()
    body = {"prompt": [100], "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "seed": 1, "stream": True}
    with closing(post(port, "completions", body)) as connection:
        reply = connection.getresponse()
        reply.readline()
        first = time.perf_counter()
        reply.read()
    return 1000 * (first - start), 1000 * (time.perf_counter() - start)


def converse(port: int, turns: int, seed: int) -> tuple[int, int]:
    """The cached tokens of a conversation's prompts, and all of them."""
    letters, messages, cached, total = random.Random(seed), [], 0, 0
    for _ in range(turns):
        messages.append({"role": "user", "content": "".join(letters.choices(string.ascii_lowercase + " ", k=100))})
        body = {"messages": messages, "max_tokens": 8, "ignore_eos": True, "seed": seed}
        with closing(post(port, "chat/completions", body)) as connection:
            reply = json.load(connection.getresponse())
        messages.append(reply["choices"][0]["message"])
        cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        total += reply["usage"]["prompt_tokens"]
    return cached, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name, default in {"replicas": 2, "requests": 200, "conversations": 24, "turns": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given, flags = parser.parse_known_args()
    with server(given.model, *flags) as plain, server(given.model, *flags, "--replicas", f"{given.replicas}") as ray:
        print(f"{'':50}{'plain':>10}{'replicas':>10}")
        for tokens, requests in (1, given.requests), (64, max(given.requests // 10, 1)):
            times = [[milliseconds(port, tokens) for port in (plain, ray)] for _ in range(requests)]
            for which, name in enumerate(("first", "last")[: min(tokens, 2)]):
                medians = (statistics.median(pair[side][which] for pair in times) for side in range(2))
                print(f"{f'Median ms to the {name} token of {tokens}':50}", *(f"{each:9.1f}" for each in medians))
        for clients in PARALLEL, PARALLEL * given.replicas, 2 * PARALLEL * given.replicas:
            shares, seeds = [], range(clients * given.conversations, (clients + 1) * given.conversations)
            for port in plain, ray:
                with ThreadPoolExecutor(clients) as pool:
                    cached, total = map(sum, zip(*pool.map(partial(converse, port, given.turns), seeds), strict=True))
                shares.append(f"{cached / total:9.1%}")
            print(f"{f'Prompt tokens reused, with {clients} clients':50}", *shares)


if __name__ == "__main__":
    main()
