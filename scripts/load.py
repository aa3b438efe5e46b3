#!/usr/bin/env python3
"""Start `vkinfer serve`, time one client beside `vkinfer bench`, and then put the server under load. For Linux.

    load.py MODEL [--requests 500] [--clients 32] [--parallel 8] [--tokens 128]

The load mixes chats and completions, streamed or not, with schemas, log-probabilities, bad requests and clients that
leave. The exit status is 1 if any other reply is not whole.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

VKINFER = [sys.executable, "-m", "vkinfer"]
REPEATS = 6
TEMPLATE = "{{ messages[0].content }}"  # models with random weights have none
COLOURS = ["red", "green"]
EXTRAS: dict[str, dict[str, Any]] = {
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": COLOURS}}}},
    "logprobs": {"logprobs": True, "top_logprobs": 3},
    "bad": {"temperature": -1},
}


def post(port: int, route: str, body: dict[str, Any]) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", f"/v1/{route}", json.dumps(body))
    return connection


def one_client(port: int, tokens: int) -> float:
    """Tokens a second from the request to the last byte, so the prompt's one token counts against it."""
    start = time.perf_counter()
    body = {"prompt": [100], "max_tokens": tokens, "seed": 1, "stream": True, "stream_options": {"include_usage": True}}
    with closing(post(port, "completions", body)) as connection:
        usage = events(connection.getresponse().read())[-1]["usage"]
    return float(usage["completion_tokens"] / (time.perf_counter() - start))


def events(stream: bytes) -> list[Any]:
    *chunks, done, _ = stream.split(b"\n\n")
    assert done == b"data: [DONE]", done
    return [json.loads(chunk.removeprefix(b"data: ")) for chunk in chunks]


def mixed_request(port: int, number: int) -> str:
    rng = random.Random(number)
    kind = rng.choices(["chat", "completion", "schema", "logprobs", "bad", "left"], [5, 3, 1, 1, 1, 2])[0]
    text = f"Request {number}:" + " and so on" * rng.choice([0, 1, 3, 12])
    body: dict[str, Any] = {"stream": rng.random() < 0.5, "max_tokens": rng.randint(12, 40), "seed": number}
    body |= {"prompt": text} if kind == "completion" else {"messages": [{"role": "user", "content": text}]}
    body |= EXTRAS.get(kind, {})
    with closing(post(port, "completions" if kind == "completion" else "chat/completions", body)) as connection:
        if kind == "left":
            if body["stream"]:
                connection.getresponse().readline()
            return kind
        response = connection.getresponse()
        reply = response.read()
    assert response.status == (400 if kind == "bad" else 200), reply
    if kind != "bad":
        choices = [chunk["choices"][0] for chunk in (events(reply) if body["stream"] else [json.loads(reply)])]
        assert choices[-1]["finish_reason"] in ("stop", "length"), reply
        if kind == "schema" and choices[-1]["finish_reason"] == "stop":
            answer = "".join(choice["delta" if body["stream"] else "message"].get("content", "") for choice in choices)
            assert json.loads(answer) in COLOURS, reply
    return kind


def resident_mib(process: int) -> float:
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{process}/status").read_text()))) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--parallel", default="8")
    parser.add_argument("--tokens", type=int, default=128, help="for the one client")
    args = parser.parse_args()

    flags = ["-p", "0", "-n", str(args.tokens), "-r", str(REPEATS), "-o", "json"]
    (bench,) = json.loads(subprocess.check_output([*VKINFER, "bench", args.model, *flags]))
    command = [*VKINFER, "serve", args.model, "--port", "0", "--ctx", "256", "--parallel", args.parallel]
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, "--chat-template", "/dev/stdin"], stdin=pipe, stderr=pipe, text=True) as server:
        assert server.stdin and server.stderr
        server.stdin.write(TEMPLATE)
        server.stdin.close()
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r":(\d+)/v1", line)))
            warm = time.monotonic() + 3  # the GPU's clock
            while one_client(port, args.tokens) and time.monotonic() < warm:
                pass
            ours = statistics.median(one_client(port, args.tokens) for _ in range(REPEATS))
            direct = statistics.median(bench["samples_ts"])
            print(f"One client: {ours:.1f} tokens/s, {ours / direct:.0%} of bench's {direct:.1f}", flush=True)

            kinds: Counter[str] = Counter()
            with ThreadPoolExecutor(args.clients) as pool:
                for kind in pool.map(partial(mixed_request, port), range(args.requests)):
                    kinds[kind] += 1
                    if kinds.total() % max(args.requests // 5, 1) == 0:
                        print(f"{kinds.total():6} requests: {resident_mib(server.pid):.1f} MiB", flush=True)
            print(dict(kinds))
        finally:
            server.terminate()
            sys.stderr.write(server.stderr.read())
    sys.exit(server.returncode)


if __name__ == "__main__":
    main()
