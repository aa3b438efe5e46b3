"""The name of one variant of a shader."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vkinfer.paths import SHADERS

Constant = bool | int | float | str

_provided_types: dict[str, Callable[[], str]] = {}


@dataclass(frozen=True)
class Kernel:
    """A Slang file, and a value for each of its `extern` declarations.

    A number or flag fills an `extern static const`; a string names the type that fills an `extern struct`.
    Slang links them in, so the driver sees a program with no variants left in it.
    """

    path: Path
    constants: tuple[tuple[str, Constant], ...]
    subgroup_size: int = 0
    """One of `Capabilities.subgroup_sizes`, or 0 for the device's usual size. It is the shader's `SUBGROUP_SIZE`."""
    sliced: bool = False
    """Whether it is built for dispatches that begin at another workgroup than the first."""

    @property
    def can_count(self) -> bool:
        """Whether the shader can wait for a counter in place of a barrier."""
        return "\nextern struct Dependency " in _source(self.path)

    @property
    def counted(self) -> bool:
        return "Dependency" in dict(self.constants)

    def definitions(self) -> str:
        """The module that defines the constants. It sees the same modules as the kernel, and provided types."""
        source = _source(self.path)
        imports = re.findall(r"^import [\w.]+;", source, re.MULTILINE)
        interfaces = dict(re.findall(r"^extern struct (\w+) : (\w+)\b", source, re.MULTILINE))
        names = re.findall(r"\w+", " ".join(value for _, value in self.constants if isinstance(value, str)))
        return "\n".join(
            imports
            + [_provided_types[name]() for name in dict.fromkeys(names) if name in _provided_types]
            + [
                f"export struct {name} : {interfaces[name]} = {value};"
                if isinstance(value, str)
                else define(name, value)
                for name, value in self.constants
            ]
        )


@cache
def _source(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def kernel(name: str, subgroup_size: int = 0, /, **constants: Constant) -> Kernel:
    """A variant of `shaders/kernels/<name>.slang`."""
    return Kernel(SHADERS / "kernels" / f"{name}.slang", tuple(constants.items()), subgroup_size)


def provide_type(name: str, declaration: Callable[[], str]) -> None:
    """Let constants name a type that kernels don't import. Its Slang is written and compiled only where they do."""
    _provided_types[name] = cache(declaration)


def define(name: str, value: bool | int | float) -> str:
    kind = {bool: "bool", int: "uint", float: "float"}[type(value)]
    return f"export static const {kind} {name} = {str(value).lower()};"
