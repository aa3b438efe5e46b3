"""A GGUF file's key-value pairs, behind getters that check each value's kind."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkinfer.errors import VkinferError

Value = bool | int | float | str | list[str] | NDArray[Any]

Deferred = Callable[[], list[str]]
"""A list of strings that is decoded when first asked for: most readers of a file never look at its vocabulary."""


class Metadata:
    """Each getter raises `VkinferError` if the value is of another kind, or is missing and has no default.

    Exporters disagree about integer widths, so a getter asks for a kind of value and never for a width.
    """

    def __init__(self, values: Mapping[str, Value | Deferred]) -> None:
        self._values = dict(values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def items(self) -> Iterator[tuple[str, Value]]:
        """Every pair, in the file's order."""
        return ((key, self._get(key, None)) for key in self._values)

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(key), np.ndarray)

    def integer(self, key: str, default: int | None = None) -> int:
        """An integer, or a per-layer array that gives every layer the same one."""
        value = self._scalar(key, default)
        if isinstance(value, int) and not isinstance(value, bool):
            return value
        raise _wrong_kind(key, value, "one integer")

    def number(self, key: str, default: float | None = None) -> float:
        """A float or an integer, or a per-layer array that gives every layer the same one."""
        value = self._scalar(key, default)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value)
        raise _wrong_kind(key, value, "one number")

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._get(key, default)
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
        raise _wrong_kind(key, value, "true or false")

    def string(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if isinstance(value, str):
            return value
        raise _wrong_kind(key, value, "a string")

    def strings(self, key: str, default: list[str] | None = None) -> list[str]:
        value = self._get(key, default)
        if isinstance(value, list):
            return list(value)
        raise _wrong_kind(key, value, "a list of strings")

    def array(self, key: str, default: NDArray[Any] | None = None) -> NDArray[Any]:
        """A read-only array of numbers or flags, in the type that the file gives them."""
        value = self._get(key, default)
        if isinstance(value, np.ndarray):
            return value
        raise _wrong_kind(key, value, "an array of numbers")

    def _get(self, key: str, default: Value | None) -> Value:
        value = self._values.get(key, default)
        if value is None:
            raise VkinferError(f"The model's metadata lacks {key!r}. Download or convert the model again.")
        if callable(value):
            value = self._values[key] = value()
        return value

    def _scalar(self, key: str, default: Value | None) -> Value:
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and value.size and (value == value[0]).all():
            common: Value = value[0].item()
            return common
        return value


def _wrong_kind(key: str, value: Value, expected: str) -> VkinferError:
    shown = reprlib.repr(value[:8].tolist() if isinstance(value, np.ndarray) else value)
    return VkinferError(
        f"The model's {key!r} should be {expected} but is {shown}. Download or convert the model again."
    )
