"""The `gguf` package's codebooks, in the forms that shaders use them in."""

from collections.abc import Sequence

import numpy as np
from gguf import quants
from numpy.typing import NDArray


def grid_words(format: str) -> NDArray[np.uint32]:
    """The points of a grid, as `shaders/formats/grids.slang` reads them: a byte for each coordinate.

    The ternary grid is the largest, so it is halved to stay in a GPU's first cache: a nibble for each coordinate
    plus one, with a point's last four above its first four.
    """
    quant = getattr(quants, format)
    quant.init_grid()
    points = quant.grid.reshape(quant.grid_shape)
    if points.min() < 0:
        points = (points[:, :4] + 1) + 16 * (points[:, 4:] + 1)
    return np.ascontiguousarray(points, np.uint8).view(np.uint32).ravel()


def table_type(format: str) -> str:
    """The Slang of an `ITable`: for each bit of the 16 values, the circuit that computes it from the index."""
    values = getattr(quants, "IQ4_NL" if format == "IQ4_XS" else format).kvalues
    bits = ", ".join(_circuit([value >> bit & 1 for value in values]) for bit in range(8))
    return f"struct {format}_Table : ITable {{ static uint[8] lookUp(uint4 index) {{ return {{ {bits} }}; }} }}"


def _circuit(outputs: Sequence[int]) -> str:
    """A truth table as an expression: the index's top bit chooses between the expressions for its two halves."""
    if len(outputs) == 1:
        return "~0u" if outputs[0] else "0u"
    half = len(outputs) // 2
    clear, set = _circuit(outputs[:half]), _circuit(outputs[half:])
    condition = f"index[{half.bit_length() - 1}]"
    shortcuts = {(clear, clear): clear, ("0u", "~0u"): condition, ("~0u", "0u"): f"~{condition}"}
    return shortcuts.get((clear, set), f"choose({condition}, {clear}, {set})")
