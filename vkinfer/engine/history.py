"""Going back to an earlier position of the sequence.

A full KV cache can go on from any position. A sliding window's ring can only go back a little, and a recurrent state
not at all, so those are saved at *checkpoints*. These are in host memory, where they take nothing from the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vkinfer.gpu.commands import Copy, Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.program import run_once
from vkinfer.ops.step import LayerState

CHECKPOINTS = 2  # the last two prompts: enough to retry a turn, or to take one back


@dataclass
class _Checkpoint:
    copies: list[Buffer]
    position: int = 0
    reached: int = 0


class History:
    def __init__(self, device: Device, host: Arena, states: Sequence[LayerState]) -> None:
        self._device, self._host, self._states = device, host, states
        self._buffers = [buffer for state in states for buffer in state.overwritten]
        self._checkpoints: list[_Checkpoint] = []
        self._end = self._reached = 0

    @property
    def needs_checkpoints(self) -> bool:
        return bool(self._buffers)

    def can_take_back(self, count: int) -> bool:
        """Whether the last `count` tokens of a batch can be overwritten by others, with no checkpoint."""
        return all(state.can_resume(1, 1 + count, 1 + count) for state in self._states)

    def advance(self, end: int) -> None:
        """A step that ends at this position has been queued."""
        self._end, self._reached = end, max(self._reached, end)

    def save(self) -> None:
        """Replaces the earliest checkpoint."""
        if not self._buffers or any(checkpoint.position == self._end for checkpoint in self._checkpoints):
            return
        if len(self._checkpoints) < CHECKPOINTS:
            self._checkpoints.append(_Checkpoint([self._host.allocate(buffer.size) for buffer in self._buffers]))
        checkpoint = min(self._checkpoints, key=lambda checkpoint: checkpoint.position)
        checkpoint.position = 0  # until the copy is whole
        self._copy(self._buffers, checkpoint.copies)
        checkpoint.position, checkpoint.reached = self._end, self._reached

    def resume(self, wanted: int) -> int:
        """Go back to the last position that the layers can go on from, at most `wanted`, and return it."""
        for checkpoint in self._checkpoints:
            if checkpoint.position > wanted:
                checkpoint.position = 0
        if wanted and all(state.can_resume(wanted, self._end, self._reached) for state in self._states):
            return wanted
        latest = max(self._checkpoints, key=lambda checkpoint: checkpoint.position, default=_Checkpoint([]))
        if latest.position:
            self._copy(latest.copies, self._buffers)
        self._end, self._reached = latest.position, latest.reached if latest.position else 0
        return latest.position

    def _copy(self, sources: list[Buffer], targets: list[Buffer]) -> None:
        run_once(self._device, [Stage("checkpoint", list(map(Copy, sources, targets)))])
