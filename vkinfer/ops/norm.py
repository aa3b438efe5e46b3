"""Norms, and the kernel for those that no linear layer absorbs."""

from dataclasses import dataclass

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import power_of_two_from
from vkinfer.ops.step import Rows, Step


@dataclass(frozen=True)
class Norm:
    """RMSNorm (https://arxiv.org/abs/1910.07467), or with a bias, LayerNorm (https://arxiv.org/abs/1607.06450)."""

    weights: Buffer
    epsilon: float
    bias: Buffer | None = None


def normalize(
    step: Step,
    x: Rows,
    norm: Norm,
    y: Rows,
    add: bool = False,
    scale: float = 1,
    segments: int = 1,
    tiled: bool = True,
    gates: Rows | None = None,
    sigmoid_gates: bool = False,
) -> None:
    """y = norm(x) * scale, or with `add`, (y + norm(x)) * scale. Each of a row's `segments` has its own norm.

    The weights are `tiled` over the segments, or else as long as the row. With `gates`, their SiLUs multiply norm(x)
    first, or their sigmoids.
    """
    columns, capabilities = x.columns // segments, step.workspace.capabilities
    threads = min(max(power_of_two_from(columns) // 8, 32, capabilities.subgroup_size), capabilities.max_threads)
    variant = kernel(
        "normalize",
        THREADS=threads,
        COLUMNS=columns,
        SEGMENTS=segments,
        TILED=tiled,
        EPSILON=norm.epsilon,
        LAYER_NORM=norm.bias is not None,
        ADD=add,
        GATE_STRIDE=gates.stride if gates else 0,
        SIGMOID_GATES=sigmoid_gates,
    )
    inputs = (x.buffer, norm.weights, norm.bias or norm.weights, (gates or x).buffer)
    arguments = (step.batch, *inputs, Out(y.buffer), float(scale))
    step.add("norm", Dispatch(variant, (segments, x.count), arguments), bytes=(2 + add) * x.buffer.size)
