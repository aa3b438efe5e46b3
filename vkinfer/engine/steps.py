"""The kinds of step that are recorded, and the buffers that each sequence has for them."""

from dataclasses import dataclass

from vkinfer.engine.history import History
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.attention import SHALLOW
from vkinfer.ops.sample import RESULT_SLOTS
from vkinfer.ops.step import LARGEST_BATCH

BATCH_SIZES = (1, 32, 128, LARGEST_BATCH)
"""Prompts are read by steps of these numbers of tokens. Each has its own tiles, and more would mean more to compile."""

JOINT_SIZES = (4, 8, 16, 32)
"""The same for steps that decode several sequences."""

MOST_PARALLEL = JOINT_SIZES[-1]
CHECKED_ROWS = RESULT_SLOTS  # a token, and the guesses at those after it


@dataclass(frozen=True)
class StepKind:
    count: int
    depth: int
    every_row: bool = False
    decodes: bool = False
    slot: int = 0
    joint: bool = False
    """Whether row i is the next token of the sequence in slot i."""
    checks: bool = False
    """Whether all rows but the first are guesses, so that a token is sampled after each."""

    @staticmethod
    def of(count: int, position: int, every_row: bool = False, slot: int = 0) -> "StepKind":
        return StepKind(next(size for size in BATCH_SIZES if size >= count), _depth(position), every_row, slot=slot)

    @staticmethod
    def decoding(positions: dict[int, int]) -> "StepKind":
        """For these slots, each at its position."""
        last, position = max(positions), max(positions.values())
        if len(positions) == 1:
            return StepKind.of(1, position, slot=last)
        return StepKind(joint_size(last + 1), _depth(position), True, True, joint=True)

    @staticmethod
    def checking(position: int, slot: int) -> "StepKind":
        return StepKind(CHECKED_ROWS, _depth(position), True, True, slot, checks=True)


def joint_size(slots: int) -> int:
    """The rows of the smallest joint step that covers this many slots."""
    return next(size for size in JOINT_SIZES if size >= slots)


def _depth(position: int) -> int:
    """One depth stands for all positions from half of it to twice it."""
    depth = SHALLOW // 2
    while 2 * depth <= position:
        depth *= 4
    return depth


@dataclass(frozen=True)
class Slot:
    """A sequence's own buffers, beside its layers' states. `results` and `mask` are in host memory."""

    batch: Buffer
    tokens: Buffer
    settings: Buffer
    results: Buffer
    mask: Buffer
    history: History
