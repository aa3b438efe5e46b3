#!/usr/bin/env python3
"""Draw docs/race.svg from docs/race.csv, which holds what race.py printed. Each pair of bars has its own scale."""

import csv
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ENGINES = {"vkinfer": "#d9480f", "llama.cpp": "#868e96"}
DEVICE = "H100"
SHOWN = {
    ("llama3-8b:q4_k_m", "tg128"): "Llama 3 8B Q4_K_M",
    ("llama3-8b:q4_k_m", "pp512"): "Llama 3 8B Q4_K_M",
    ("qwen3-30b-a3b:q4_k_m", "tg128"): "Qwen3 30B-A3B Q4_K_M",
    ("qwen3-30b-a3b:q4_k_m", "pp512"): "Qwen3 30B-A3B Q4_K_M",
    ("llama3-8b:q4_k_m", "tg128 x16"): "16 sequences of Llama 3 8B Q4_K_M",
}
WIDTH, LEFT, LONGEST, PAIR, BAR = 640, 90, 400, 76, 20


def pair(row: dict[str, str], top: int) -> list[str]:
    speeds = {engine: float(row[engine]) for engine in ENGINES}
    work = "generating" if row["test"].startswith("tg") else "reading a prompt"
    name = SHOWN[row["model"], row["test"]]
    title = f"{name} on {DEVICE}, {work}: {speeds['vkinfer'] / speeds['llama.cpp']:.1f}×"
    shapes = [f'<text x="10" y="{top}" font-weight="bold">{escape(title)}</text>']
    for index, (engine, speed) in enumerate(speeds.items()):
        y, length = top + 8 + index * (BAR + 2), round(LONGEST * speed / max(speeds.values()))
        shapes += [
            f'<text x="10" y="{y + 15}">{engine}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR}" fill="{ENGINES[engine]}"/>',
            f'<text x="{LEFT + length + 6}" y="{y + 15}">{speed:,.{int(speed < 100)}f} tokens/s</text>',
        ]
    return shapes


def main() -> None:
    table = csv.DictReader((DOCS / "race.csv").read_text("utf-8").splitlines())
    by_test = {(row["model"], row["test"]): row for row in table}
    rows = [by_test[test] for test in SHOWN]
    size = f'width="{WIDTH}" height="{len(rows) * PAIR + 10}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">']
    lines += [f'<rect {size} fill="white"/>', *(s for i, row in enumerate(rows) for s in pair(row, 22 + i * PAIR))]
    (DOCS / "race.svg").write_text("\n".join([*lines, "</svg>\n"]), "utf-8")


if __name__ == "__main__":
    main()
