"""The state space model of Mamba-2 (https://arxiv.org/abs/2405.21060), with its convolution and its gate."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import Constant, Kernel, kernel
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.convolution import Convolution, prompt_tiles, sequences
from vkinfer.ops.formats import GROUP
from vkinfer.ops.kv_cache import CacheLayout
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector, WeightLoader

LARGEST_STATE = 256

# As in `mamba.slang`.
_LANES = 16
_THREADS, _STRIP = _LANES * _LANES, 2 * _LANES
_SMALL_TILES = 10 << 10  # the bytes of `mamba_scan`'s shared memory that don't hold b and c


@dataclass(frozen=True)
class MambaShape:
    heads: int
    head_size: int
    groups: int
    """The heads of a group share their b and c, as those of grouped-query attention share keys."""
    state: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        """How many channels are convolved: those of x, b and c."""
        return self.inner + 2 * self.groups * self.state

    @property
    def projections(self) -> int:
        """The values that a token brings: the gates z, the channels, and each head's time step."""
        return self.inner + self.channels + self.heads

    @property
    def padded_state(self) -> int:
        return round_up(self.state, 4 * _LANES)

    @property
    def strips(self) -> int:
        """How many workgroups share a head."""
        return divide_up(self.head_size, _STRIP)

    @property
    def matrix_bytes(self) -> int:
        return 4 * self.inner * self.padded_state


@dataclass(frozen=True)
class StateSpace:
    """One layer's weights, and its place in a sequence's recurrent state."""

    shape: MambaShape
    convolution: Convolution
    heads: Vector
    offset: int

    @staticmethod
    def load(
        loader: WeightLoader,
        layout: CacheLayout,
        shape: MambaShape,
        taps: NDArray[np.float32],
        biases: NDArray[np.float32],
        heads: NDArray[np.float32],
    ) -> "StateSpace":
        """Places a layer on the device. `taps` and `biases` are the convolution's.

        `heads` has a row for each: its rate of decay A, its skip connection D, and the bias of its time step.
        """
        # Time steps pass through the convolution as they are, so that its ring holds all of an unfinished chunk.
        passing = np.eye(taps.shape[1], dtype=np.float32)[[-1] * shape.heads]
        weights = np.vstack([taps, passing]), np.concatenate([biases, heads[:, 2]])
        convolution = Convolution.load(loader, layout, *weights, spare_slots=_LANES - 1)
        offset = layout.recurrent_state(shape.matrix_bytes + round_up(4 * shape.strips * shape.heads, 128))
        return StateSpace(shape, convolution, loader.array(heads[:, :2]), offset)

    def kernel(self, step: Step, name: str, **constants: Constant) -> Kernel:
        shape, narrow = self.shape, step.workspace.capabilities.narrow_subgroup_size
        sizes = {"HEADS": shape.heads, "HEAD_SIZE": shape.head_size, "GROUPS": shape.groups, "STATE": shape.state}
        return kernel(name, narrow, THREADS=_THREADS, **sizes, **self.convolution.constants, **constants)


def state_space(step: Step, projections: Rows, layer: StateSpace) -> Rows:
    """Adds a layer to the step, and returns its gated outputs. Prompts are read in chunks, other rows one by one."""
    shape, convolution, rows = layer.shape, layer.convolution, projections.count
    output, strips = step.rows("attention", rows, shape.inner), (shape.strips, shape.heads)
    places = convolution.offset // 4, layer.offset // 4
    common = (*sequences(step), projections.buffer, convolution.weights, layer.heads, *places)
    dispatches = []
    if step.shape.prompts:
        prepared = _prepare(step, layer, common)
        both_tiles = 2 * _LANES * 4 * shape.padded_state + _SMALL_TILES
        scan = layer.kernel(step, "mamba_scan", ONE_TILE=both_tiles > step.workspace.capabilities.shared_memory)
        dispatches.append(Dispatch(scan, (*strips, step.shape.prompts), (*common, *prepared, Out(output.buffer))))
    if step.shape.split_rows:
        one_by_one = layer.kernel(step, "mamba_step", DRAFTS=step.shape.verifies)
        dispatches.append(Dispatch(one_by_one, (*strips, step.shape.split_rows), (*common, Out(output.buffer))))
    moved = 2 * shape.matrix_bytes * max(step.shape.split_rows, 1) + projections.buffer.size
    step.add("mamba", *dispatches, bytes=moved, flops=4 * rows * shape.inner * shape.state)
    return output


def _prepare(step: Step, layer: StateSpace, common: tuple[Argument, ...]) -> tuple[Argument, ...]:
    """Adds what needs no state, and returns the `Prepared` of `mamba.slang`."""
    shape, rows = layer.shape, _LANES * prompt_tiles(step, _LANES, aligned=True)
    width = round_up(shape.inner, GROUP) + shape.groups * (2 * shape.padded_state + _LANES)
    convolved, steps = step.scratch("convolved", 4 * rows * width), step.scratch("time steps", 8 * rows * shape.heads)
    workgroups = shape.groups + divide_up(shape.inner + shape.heads, _THREADS), rows // _LANES
    dispatch = Dispatch(layer.kernel(step, "mamba_prepare"), workgroups, (*common, Out(convolved), Out(steps), rows))
    step.add("mamba convolution", dispatch, bytes=2 * convolved.size)
    return convolved, steps, rows
