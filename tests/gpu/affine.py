"""A kernel that is quick to compile, and whose calls don't commute."""

from pathlib import Path

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import Kernel

SOURCE = Path(__file__).with_suffix(".slang")


def affine(source, target, addend, factor=3, path=SOURCE):
    count = source.size // 4
    return Dispatch(Kernel(path, (("FACTOR", factor),)), (-(-count // 128),), (source, count, Out(target), addend))
