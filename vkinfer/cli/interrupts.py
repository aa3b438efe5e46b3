"""Ctrl-C that Python would lose."""

import _thread
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interrupts_kept() -> Iterator[None]:
    """Python drops what is raised in a finalizer, and every import runs one."""
    report = sys.unraisablehook

    def raise_again(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            # It must arrive after this hook has returned, and `threading` would wait here for its thread to start.
            _thread.start_new_thread(_thread.interrupt_main, ())
        else:
            report(dropped)

    sys.unraisablehook = raise_again
    try:
        yield
    finally:
        sys.unraisablehook = report
