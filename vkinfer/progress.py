"""How long work reports its progress without knowing about terminals."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called as `progress(task, done, total)`. A task ends at `done == total`."""


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
