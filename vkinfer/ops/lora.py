"""One token through a linear layer that has a LoRA, in as few stages as can be: each costs more than the arithmetic.

A layer's update is `up(down(x))`, and a barrier must lie between the two. Where a layer only adds to the residual
stream, `down` runs beside the layer, and `up` after it. That same stage takes `down` of the next layer, whose own
mat-vec then takes `up`. So a transformer's block with four such layers gets two more stages.
"""

from dataclasses import dataclass

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.matvec import Selection
from vkinfer.ops.staging import Input
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import LowRank, Matrix, Part

_MOST_RANK = 128  # a thread of `lora.slang` holds half as many words of each matrix
_ADD = "LoRA up"


@dataclass(frozen=True)
class Up:
    """An update of which `down` has been taken: the `Up` of `low_rank.slang`."""

    matrix: Matrix
    partial_sums: Buffer

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.matrix.parts[0].buffer, self.partial_sums

    @property
    def constants(self) -> dict[str, Constant]:
        return {"UP_RANK": self.matrix.columns, "UP_SPANS": self.partial_sums.size // (4 * self.matrix.columns)}

    def selection(self, part: Part) -> Selection:
        """Some of the layer's own rows, with their update."""
        arguments, constants = (part.buffer, part.first, *self.arguments), (*self.constants.items(),)
        return Selection(part.format, part.rows, part.buffer.size, "Adapted", arguments, constants, fills_core=True)


@dataclass(frozen=True)
class _Adding(Dispatch):
    """A dispatch that only adds an update to some rows, and so has room for the next layer's `down`."""

    update: Up | None = None


def suits(x: Rows, matrix: Matrix, adapter: LowRank) -> bool:
    plain = matrix.scales is None and not any(part.rotation for part in matrix.parts)
    small = adapter.down.rows <= _MOST_RANK and len(adapter.down.parts) == len(adapter.up.parts) == 1
    return x.count == 1 and plain and small


def take_down(step: Step, input: Input, adapter: LowRank) -> Up:
    """Adds `down` of the input to the step, leaving out the factor of its norm."""
    last, earlier = step.stages[-1].commands[0] if step.stages else None, None
    if isinstance(last, _Adding) and last.arguments[0] == Out(input.rows.buffer):
        earlier = last.update
        step.stages.pop()
    size = 4 * adapter.down.rows * _spans(step, input.rows)
    up = Up(adapter.up, step.scratch(f"{input.layer} low rank", size))
    dispatch = _dispatch(step, input, earlier, adapter.down, up.partial_sums)
    moved = adapter.down.bytes + (earlier.matrix.bytes if earlier else 0)
    step.add(f"{input.layer} LoRA down", dispatch, bytes=moved)
    return up


def add_up(step: Step, update: Up, y: Rows) -> None:
    """Adds `y += up(...)` to the step."""
    dispatch = _dispatch(step, Input(_ADD, y, None), update, None, y.buffer)
    step.add(
        _ADD, _Adding(dispatch.kernel, dispatch.groups, dispatch.arguments, update=update), bytes=update.matrix.bytes
    )


def _dispatch(step: Step, input: Input, up: Up | None, down: Matrix | None, partial_sums: Buffer) -> Dispatch:
    x, weights = input.arguments
    constants = {**input.constants, **(up.constants if up else {}), "DOWN_RANK": down.rows if down else 0}
    arguments: tuple[Argument, ...] = (Out(x), weights, *up.arguments) if up else (x, weights, x, x)
    arguments += (down.parts[0].buffer, Out(partial_sums)) if down else (x, x)
    return Dispatch(kernel("lora", THREADS=_threads(step), **constants), (_spans(step, input.rows),), arguments)


def _threads(step: Step) -> int:
    capabilities = step.workspace.capabilities
    return 64 if capabilities.cpu else step.threads(256)


def _spans(step: Step, x: Rows) -> int:
    return round_up(divide_up(x.columns, _threads(step)), 4)
