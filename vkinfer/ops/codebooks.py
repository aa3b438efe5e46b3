"""The `gguf` package's codebooks, in the forms that shaders use them in."""

from collections.abc import Sequence

from gguf import quants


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
