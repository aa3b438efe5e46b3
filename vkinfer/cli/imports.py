"""Starting and ending without the garbage collector, whose searches take a tenth of that time and find nothing."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

atexit.register(gc.freeze)  # the interpreter's last collections then have nothing to look at


@contextmanager
def uncollected() -> Iterator[None]:
    """For imports, which make many objects that all last."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
