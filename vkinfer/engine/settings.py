"""The choices that a user makes when a model is loaded."""

import math
import os
import re
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING

from vkinfer.errors import VkinferError

if TYPE_CHECKING:
    from vkinfer.files.gguf import GgufFile

_SHARE = r" *(\d+(\.\d*)?|\.\d+) *"


@dataclass(frozen=True)
class LoadSettings:
    ctx: int | None = None
    """How many tokens the context holds. 0 is all of the model's length that fits, and None up to 32,768 of it."""
    kv_type: str = "f16"
    max_memory: int | None = None
    """The most bytes of memory to use on each device."""
    parallel: int | None = 1
    """How many sequences can be generated at once. None is as many as suit the device."""
    speculate: bool = False
    chat_template: str | None = None
    """Jinja source to use in place of the file's."""
    draft: "GgufFile | None" = None
    """A small model that drafts tokens. It implies `speculate`."""
    mmproj: str | os.PathLike[str] | bool | None = False
    """The projector that reads pictures: a file, or True for the model's own. None takes that only if there is one."""
    adapters: tuple[tuple[Path, float], ...] = ()
    """LoRA adapters, each with its scale."""
    tensor_split: tuple[float, ...] | None = None
    """Each device's share of the layers. With None, the shares follow their free memory."""

    def __post_init__(self) -> None:
        for value, kind, rule in (
            (self.ctx, Integral | None, "The context must be a whole number of tokens"),
            (self.kv_type, str, "The KV cache type must be a name such as 'q8_0'"),
            (self.max_memory, Real | None, "The most memory to use must be a number of bytes or a size such as '6G'"),
            (self.parallel, Integral | None, "The number of sequences must be a whole number"),
            (self.speculate, bool, "`speculate` must be True or False"),
            (self.mmproj, str | os.PathLike | bool | None, "The projector must be a path, or True or False"),
            (self.chat_template, str | None, "The chat template must be a string of Jinja source"),
        ):
            if not isinstance(value, kind):
                raise VkinferError(f"{rule}, not {value!r}.")
        for name in ("ctx", "max_memory", "parallel"):
            if isinstance(value := getattr(self, name), Integral):  # NumPy's integers overflow, and compare otherwise
                object.__setattr__(self, name, int(value))


def parse_size(text: str) -> int:
    """The number of bytes in a size such as 6G or 500MiB. Each unit is 1,024 times the one before."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) ?(?:([KMGT])i?B?|B?)", text.strip(), re.IGNORECASE | re.ASCII)
    if not match:
        raise VkinferError(f"{text!r} is not a size such as 6G or 500MiB.")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def parse_shares(given: object) -> tuple[float, ...]:
    """The devices' shares of a model's layers, from a text such as 3,1 or from a list of numbers."""
    shares = given
    if isinstance(given, str) and re.fullmatch(rf"{_SHARE}(,{_SHARE})*", given, re.ASCII):
        shares = [float(share) for share in given.split(",")]
    if not isinstance(shares, list | tuple) or not all(isinstance(n, Real) and 0 < float(n) < 1e15 for n in shares):
        raise VkinferError(f"The tensor split must be a number above 0 for each device, such as 3,1, not {given!r}.")
    return tuple(map(float, shares))


def parse_adapter(given: object) -> tuple[Path, float]:
    """A LoRA adapter's path and its scale, from a path, from `PATH:SCALE` or from a pair of the two."""
    path, scale = given if isinstance(given, tuple) and len(given) == 2 else (given, 1)
    if not isinstance(path, str | os.PathLike) or not isinstance(scale, Real) or not math.isfinite(scale):
        raise VkinferError(f"A LoRA adapter is a path, or a pair of a path and a number, not {given!r}.")
    name = os.fspath(path)
    scaled = re.fullmatch(r"(.+):([-+]?(?:\d{1,9}\.?\d*|\.\d+))", name, re.ASCII)
    if scaled and not os.path.lexists(name):
        name, scale = scaled[1], float(scaled[2])
    if not os.path.lexists(name):
        raise VkinferError(f"There is no LoRA adapter at {name!r}. Give a GGUF file or a PEFT folder, as PATH[:SCALE].")
    return Path(name), float(scale)
