"""As much of a terminal as it takes to see what a stream of text and escape codes leaves on it."""

import re


def screen(output, height=25):
    """Its lines, with those that scrolled away, and without styles. Any escape code that we never send is an error."""
    lines, row, column = [""], 0, 0
    for part in re.findall(r"\x1b\[[\d;?]*[a-zA-Z]|[\s\S]", output):
        if part == "\n":
            row, column = row + 1, 0
            lines += [""] * (row + 1 - len(lines))
        elif part == "\r":
            column = 0
        elif part == "\x1b[1A":
            row = max(row - 1, len(lines) - height, 0)
        elif part == "\x1b[2K":
            lines[row] = ""
        elif not re.fullmatch(r"\x1b\[([\d;]*m|\?25[hl])", part):
            assert len(part) == 1 and part >= " " and not "\x7f" <= part <= "\x9f", repr(part)
            lines[row] = lines[row].ljust(column)[:column] + part + lines[row][column + 1 :]
            column += 1
    return "\n".join(line.rstrip() for line in lines).rstrip("\n").split("\n")
