"""Telling a forked child from the process that started Vulkan. The driver's threads don't survive a fork."""

import ctypes
import os
import sys

from vkinfer.errors import VkinferError

_owner: int | None = None


def forked() -> bool:
    """Whether Vulkan was started by an ancestor. Any call into the driver may then hang, even one that only frees."""
    return _owner not in (None, os.getpid())


def claim_vulkan() -> None:
    """Make Vulkan this process's own, or raise if it is an ancestor's."""
    global _owner
    if _owner == os.getpid():
        return
    if forked():
        raise VkinferError(
            "A forked process can't use the GPU once its parent has. Start processes with 'spawn', as in "
            "multiprocessing.get_context('spawn'), and load the model in each."
        )
    _owner = os.getpid()


def _skip_native_exit_handlers() -> None:
    """Makes a forked child exit without running native exit handlers.

    Those of a driver or a layer may wait for its threads. Python's own run before them, and are not affected.
    """
    if forked() and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # the latest handler runs first, and is given the exit status


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_skip_native_exit_handlers)
