"""Tables as plain text or Markdown. In an alignment, `<` puts a column's cells on the left and `>` on the right."""

from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def plain_table(rows: Rows, alignment: str) -> str:
    return "".join("  ".join(row).rstrip() + "\n" for row in _padded(rows, alignment))


def markdown_table(rows: Rows, alignment: str) -> str:
    """The first row is the heading."""
    heading, *body = _padded([[cell.replace("|", r"\|") for cell in row] for row in rows], alignment)
    rule = [
        "-" * (len(cell) - 1) + (":" if side == ">" else "-") for cell, side in zip(heading, alignment, strict=True)
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, rule, *body))


def byte_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


def _padded(rows: Rows, alignment: str) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignment, widths, strict=True)]
    return [list(map(format, row, formats)) for row in rows]
