"""The Mamba-2 block: a selective state space model, whose memory of a sequence has a fixed size.

https://arxiv.org/abs/2405.21060
"""

import numpy as np

from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.convolution import MOST_TAPS
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.linear import linear
from vkinfer.ops.mamba import LARGEST_STATE, MambaShape, StateSpace, state_space
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step


def has_mamba(source: Source, block: str) -> bool:
    return f"{block}.ssm_in.weight" in source


class Mamba:
    """output(group_norm(y * silu(z))), where each head keeps a matrix S, and for each token:

    z, xbc, dt = input(norm(x));  x, b, c = silu(convolution(xbc));  dt = softplus(dt + bias)
    S = exp(A * dt) * S + dt * outer(x, b);  y = S @ c + D * x
    """

    def __init__(self, source: Source, block: str, norm: Norm) -> None:
        shape, width = _read_shape(source), source.hidden_size
        self.attn_norm, self.ssm_in = norm, source.matrix(f"{block}.ssm_in", shape.projections, width)

        taps = source.floats(
            f"{block}.ssm_conv1d.weight", shape.channels, source.size("ssm.conv_kernel", largest=MOST_TAPS)
        )
        biases = source.biases(f"{block}.ssm_conv1d", shape.channels)
        rates, skips = (source.floats(f"{block}.{name}", shape.heads, 1) for name in ("ssm_a", "ssm_d"))
        heads = np.column_stack([rates, skips, source.floats(f"{block}.ssm_dt.bias", shape.heads)])
        self.ssm = StateSpace.load(source.loader, source.layout.of(block), shape, taps, biases, heads)

        gains = source.floats(f"{block}.ssm_norm.weight", shape.groups, shape.inner // shape.groups)
        self.ssm_norm = Norm(source.loader.array(gains), norm.epsilon)
        self.ssm_out = source.matrix(f"{block}.ssm_out", width, shape.inner)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        projections = step.rows("projections", x.count, self.ssm_in.rows)
        linear(step, "mamba input", x, self.ssm_in, epilogues.store(projections), self.attn_norm)
        gated = state_space(step, projections, self.ssm)
        linear(step, "mamba output", gated, self.ssm_out, into, self.ssm_norm, segments=self.ssm.shape.groups)


def _read_shape(source: Source) -> MambaShape:
    heads, inner = source.size("ssm.time_step_rank", largest=1024), source.size("ssm.inner_size")
    groups = source.size("ssm.group_count", largest=heads)
    require(inner % (2 * heads) == 0, f"its {heads} Mamba heads don't have even sizes that add up to {inner}")
    require(heads % groups == 0, f"its {heads} Mamba heads don't divide into {groups} groups")
    return MambaShape(heads, inner // heads, groups, source.size("ssm.state_size", largest=LARGEST_STATE))
