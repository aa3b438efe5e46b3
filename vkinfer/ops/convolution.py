"""A causal convolution that carries on from step to step, and LFM2's layer that consists of one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector, WeightLoader

MOST_TAPS = 8
_TILE = 8  # rows of a prompt that a thread has: more would read fewer inputs twice, but need more registers


@dataclass(frozen=True)
class Convolution:
    """A convolution of each channel by itself, as `convolution.slang` has it."""

    channels: int
    taps: int
    slots: int
    """How many of its last inputs a sequence keeps."""
    weights: Vector
    offset: int
    """Where its last inputs are in a sequence's recurrent state, in bytes."""

    @staticmethod
    def load(
        loader: WeightLoader,
        layout: CacheLayout,
        weights: NDArray[np.float32],
        biases: NDArray[np.float32],
        spare_slots: int = 0,
    ) -> "Convolution":
        """Places weights of [channel, tap] on the device, and claims room for the last inputs."""
        channels, taps = weights.shape
        offset = layout.recurrent_state(
            round_up(4 * channels * (taps + spare_slots), 128)
        )  # what follows stays aligned
        return Convolution(channels, taps, taps + spare_slots, loader.array(np.vstack([weights.T, biases])), offset)

    @property
    def constants(self) -> dict[str, Constant]:
        return {"CHANNELS": self.channels, "TAPS": self.taps, "SLOTS": self.slots}


def sequences(step: Step) -> tuple[Buffer, Buffer, Buffer]:
    """The `Sequences` of `sequences.slang`."""
    return step.part("batch"), step.part("chunks"), step.part("states")


def prompt_tiles(step: Step, size: int, aligned: bool) -> int:
    """The most tiles that the step's prompts can have: see `Tiling` of `sequences.slang`."""
    prompts = min(step.shape.prompts, step.shape.rows)
    return (step.shape.rows + prompts * (size - 1) * (1 + aligned)) // size if prompts else 0


def short_convolution(step: Step, projections: Rows, convolution: Convolution) -> Rows:
    """Adds c * convolution(b * x) to the step. A row of `projections` has b, c and x."""
    output = step.rows("attention", projections.count, convolution.channels)
    narrow = step.workspace.capabilities.narrow_subgroup_size
    threads, constants = step.threads(128, narrow), {"DRAFTS": step.shape.verifies, **convolution.constants}
    arguments = (*sequences(step), projections.buffer, convolution.weights, Out(output.buffer), convolution.offset // 4)
    dispatches = [
        Dispatch(
            kernel("short_convolution", narrow, THREADS=threads, TILE=tile, **constants),
            (divide_up(convolution.channels, threads), count),
            arguments,
        )
        for tile, count in ((_TILE, prompt_tiles(step, _TILE, aligned=False)), (0, step.shape.split_rows))
        if count
    ]
    step.add("convolution", *dispatches, bytes=projections.buffer.size + output.buffer.size)
    return output
