#!/usr/bin/env python3
"""Time vkinfer and llama.cpp at embedding the same mixed texts, in one run, and print the speeds as CSV.

    race_embed.py [FILE.gguf] [--texts 10000] [--no-peer] [--no-server] [--profile]

Without a file, the model has all-MiniLM-L6-v2's shapes, with random weights and made-up words. Each figure is the best
of a few passes, after the model has been loaded, and includes tokenizing. `llama-server`, which must be on PATH, is
tried with several sizes of batch. The last column is the least cosine between a row and that of `model.embed`.
"""

import argparse
import base64
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from gguf import GGUFWriter, PoolingType, TokenType

import vkinfer
from vkinfer.engine.embedder import Embedder, Floats
from vkinfer.gpu.program import Program
from vkinfer.text.framing import Framer

WIDTH, HIDDEN, HEADS, LAYERS, POSITIONS, VOCABULARY = 384, 1536, 12, 6, 512, 30522
PEER_BATCHES = (512, 16), (2048, 64), (8192, 256)  # tokens and sequences
CLIENTS, TEXTS_A_REQUEST = 8, 250

_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def made_up_words(count: int) -> list[str]:
    rng, words = np.random.default_rng(0), dict.fromkeys(ascii_lowercase)
    while len(words) < count:
        words["".join(ascii_lowercase[letter] for letter in rng.integers(26, size=rng.integers(2, 9)))] = None
    return list(words)


def write_model(path: Path, words: list[str]) -> None:
    rng, writer = np.random.default_rng(0), GGUFWriter(path, "bert")
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*specials, "▁.", *ascii_lowercase, *(f"▁{word}" for word in words)][:VOCABULARY]
    for key, value in {"block_count": LAYERS, "context_length": POSITIONS, "embedding_length": WIDTH}.items():
        writer.add_uint32(f"bert.{key}", value)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in specials else TokenType.NORMAL for token in tokens])
    writer.add_token_type_count(2)
    for token, role in enumerate(("padding", "unknown", "bos", "seperator", "mask")):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)

    def layer(name: str, rows: int, columns: int = 0) -> None:
        """A linear layer, or with no columns a norm."""
        weights = rng.normal(0, 0.02, (rows, columns)).astype(np.float16) if columns else np.ones(rows, np.float32)
        writer.add_tensor(f"{name}.weight", weights)
        writer.add_tensor(f"{name}.bias", rng.normal(0, 0.02, rows).astype(np.float32))

    writer.add_tensor("token_embd.weight", rng.normal(0, 1, (VOCABULARY, WIDTH)).astype(np.float16))
    for name, rows in {"position_embd": POSITIONS, "token_types": 2}.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.2, (rows, WIDTH)).astype(np.float32))
    layer("token_embd_norm", WIDTH)
    for block in range(LAYERS):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            layer(f"blk.{block}.{name}", WIDTH, WIDTH)
        layer(f"blk.{block}.ffn_up", HIDDEN, WIDTH)
        layer(f"blk.{block}.ffn_down", WIDTH, HIDDEN)
        layer(f"blk.{block}.attn_output_norm", WIDTH)
        layer(f"blk.{block}.layer_output_norm", WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def mixed_texts(count: int, words: list[str]) -> list[str]:
    """From queries of a few words to passages of hundreds. A word's frequency follows Zipf's law."""
    rng = np.random.default_rng(1)
    lengths = np.clip(rng.lognormal(3.6, 1, count), 1, 400).astype(int)
    chosen = np.exp(rng.uniform(0, np.log(VOCABULARY - 100), lengths.sum())).astype(int)
    return [
        " ".join(words[word] for word in text).capitalize() + "." for text in np.split(chosen, lengths.cumsum()[:-1])
    ]


def best_pass(work: Callable[[], Floats], passes: int) -> tuple[float, Floats]:
    seconds = []
    for _ in range(passes):
        began, rows = time.perf_counter(), work()
        seconds.append(time.perf_counter() - began)
    return min(seconds), rows


@contextmanager
def server(command: Sequence[object]) -> Iterator[str]:
    """Starts a server on a free port of loopback, and yields its address once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with suppress(OSError), _LOCAL.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        except OSError as error:
            log.seek(0)
            print(f"{command[0]} failed: {error}\n{log.read()[-1500:].decode(errors='replace')}", file=sys.stderr)
        finally:
            process.terminate()
            process.wait()


def over_http(url: str, texts: list[str]) -> Floats:
    def ask(first: int) -> bytes:
        body = json.dumps({"input": texts[first : first + TEXTS_A_REQUEST], "encoding_format": "base64"}).encode()
        request = urllib.request.Request(f"{url}/v1/embeddings", body, {"Content-Type": "application/json"})
        with _LOCAL.open(request) as reply:
            return b"".join(base64.b64decode(item["embedding"]) for item in json.load(reply)["data"])

    with ThreadPoolExecutor(CLIENTS) as pool:
        data = b"".join(pool.map(ask, range(0, len(texts), TEXTS_A_REQUEST)))
    return np.frombuffer(data, np.float32).reshape(len(texts), -1)


def profile(model: Embedder, texts: list[str]) -> None:
    """Prints the host's time for tokenizing, and each stage's in one full step."""
    began = time.perf_counter()
    framed = Framer(model.prompter.metadata, model.tokenizer, model.ctx).texts(texts)
    print(f"# tokenizing alone: {time.perf_counter() - began:.3f} s")
    batches, runner = list(model.runner.batches(framed)), model.runner
    runner.results(runner.queue(batches[0]))
    program, stages = Program(model.device, runner.build(runner.sizes[-1])[0].stages, timed=True), Counter[str]()
    program.run()
    for stage, seconds in zip(program.stages, program.seconds(), strict=True):
        stages[stage.name] += round(seconds * 1e6)
    program.close()
    print(f"# one of {len(batches)} steps: {stages.total()} us:", *(f"{n} {us}," for n, us in stages.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument(
        "-r", type=int, default=3, help="passes of each server; the Python API gets three times as many"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--no-server", action="store_true", help="leave vkinfer's server out")
    parser.add_argument("--profile", action="store_true", help="show where vkinfer's time goes")
    args = parser.parse_args()
    words = made_up_words(VOCABULARY)
    texts, path = mixed_texts(args.texts, words), args.model or Path(tempfile.gettempdir(), "minilm-shapes.gguf")
    if not args.model:
        write_model(path, words)

    def report(engine: str, seconds: float, rows: Floats) -> None:
        print(f"{engine},{seconds:.3f},{len(texts) / seconds:.0f},{(rows * ours).sum(axis=1).min():.5f}", flush=True)

    with vkinfer.load(path) as model:
        assert isinstance(model, Embedder)
        print(f"# {len(texts)} texts of {sum(len(model.tokenizer.encode(text)) + 2 for text in texts)} tokens")
        seconds, ours = best_pass(partial(model.embed, texts), 3 * args.r)
        if args.profile:
            profile(model, texts)
    print("engine,seconds,texts a second,cosine")
    report("vkinfer model.embed", seconds, ours)
    servers: dict[str, list[object]] = {}
    if not args.no_server:
        servers["vkinfer serve"] = [sys.executable, "-m", "vkinfer", "serve", path]
    for tokens, sequences in () if args.no_peer else PEER_BATCHES:
        flags = ["-b", tokens, "-ub", tokens, "-np", sequences, "-c", sequences * POSITIONS, "-fa", "on", "-cram", 0]
        servers[f"llama-server -ub {tokens} -np {sequences}"] = ["llama-server", "-m", path, "--embeddings", *flags]
    for engine, command in servers.items():
        with server(command) as url:
            report(engine, *best_pass(partial(over_http, url, texts), args.r))


if __name__ == "__main__":
    main()
