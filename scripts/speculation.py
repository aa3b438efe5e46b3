#!/usr/bin/env python3
"""Time greedy replies with and without drafts: an edit, which repeats its prompt, and a story, which doesn't.

speculation.py MODEL [--draft MODEL] [--length N] [--tokens 96] [--runs 4]
"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from vkinfer.engine.model import Model
from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import read_gguf
from vkinfer.loading import load_model

TEXT = (
    "Anna keeps bees on the roof of the library. Every Monday she climbs the back stairs with a smoker and a notebook, "
    "lifts each frame to the light, and writes down what she sees. In June the lime trees flower along the canal, and "
    "the hives grow so heavy that she needs help to move them. Anna sells the honey at the front desk."
)
TASKS = {
    "edit": f"Repeat this text, but change the name Anna to Maria:\n\n{TEXT}",
    "story": "Tell me a story about a lighthouse.",
}


def timed(model: Model, task: str, limit: int) -> tuple[float, list[str]]:
    """Tokens a second after the first."""
    reply = model.chat([{"role": "user", "content": task}], limit, temperature=0)
    first, start = next(reply), time.perf_counter()
    rest = [piece.text for piece in reply]
    return len(rest) / (time.perf_counter() - start), [first.text, *rest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", type=lambda path: read_gguf(Path(path)))
    parser.add_argument("--length", type=int, help="of every draft, in place of what the engine finds worth its cost")
    parser.add_argument("--runs", type=int, default=4, help="the best counts, since the first compiles")
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()

    with (
        patch("vkinfer.engine.speculation.best_length", lambda *_: args.length) if args.length else nullcontext(),
        load_model(read_gguf(args.model), LoadSettings(512)) as plain,
        load_model(read_gguf(args.model), LoadSettings(512, speculate=True, draft=args.draft)) as drafting,
    ):
        totals = drafting.engine.speculation
        assert totals
        for name, task in TASKS.items():
            totals.accepted = totals.drafted = totals.steps = 0
            runs = [[timed(model, task, args.tokens) for model in (plain, drafting)] for _ in range(args.runs)]
            (before, expected), (after, texts) = map(max, zip(*runs, strict=True))
            same = "the same text" if texts == expected else "another text"
            print(f"{name}: {before:.1f} to {after:.1f} tokens/s, {after / before:.2f} times, {same}")
            print(f"    {totals.accepted} of {totals.drafted} draft tokens accepted, in {totals.steps} steps in all")
            print(f"    {len(texts)} tokens: {''.join(texts)!r}", flush=True)


if __name__ == "__main__":
    main()
