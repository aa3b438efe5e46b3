"""Copying by a kernel. Unlike a transfer command, it needs only the light barrier that stands between two kernels."""

from collections.abc import Iterable

from vkinfer.gpu.commands import Dispatch, Out, Stage
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up

_THREADS = 128  # which every device allows
_MOST_GROUPS = 1024  # 2 MiB on their way, which is far more than a bus needs to be busy


def copy_stage(name: str, pairs: Iterable[tuple[Buffer, Buffer]]) -> Stage:
    """Fills the second buffer of each pair from the start of the first. Its size is a multiple of 16 bytes."""
    dispatches = []
    for source, target in pairs:
        assert target.size % 16 == 0 and target.size <= source.size
        groups = min(divide_up(target.size // 16, _THREADS), _MOST_GROUPS)
        arguments = source, Out(target), target.size // 16, groups * _THREADS
        dispatches.append(Dispatch(kernel("copy_quads", THREADS=_THREADS), (groups,), arguments))
    return Stage(name, dispatches)
