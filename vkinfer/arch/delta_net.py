"""The gated delta net (https://arxiv.org/abs/2412.06464), a recurrent block that stands in for attention."""

import numpy as np

from vkinfer.arch.linears import read_grouped, read_linears, stack
from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.delta_net import DeltaShape, delta_net
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step

LARGEST_STATE = 256


def is_delta_net(source: Source, block: str) -> bool:
    return f"{block}.ssm_out.weight" in source


class DeltaNet:
    """Linear attention: each head keeps one matrix of fixed size, which decays and learns by the delta rule.

    `grouped` and `sigmoid_gates` are those of `DeltaShape`.
    """

    def __init__(
        self, source: Source, block: str, norm: Norm | None, grouped: bool = False, sigmoid_gates: bool = False
    ) -> None:
        source.expect("ssm.v_head_reordered", not grouped)  # Ollama's mark for the order of heads
        key_heads, heads = source.size("ssm.group_count"), source.size("ssm.time_step_rank", largest=1024)
        inner = source.size("ssm.inner_size", largest=heads * LARGEST_STATE)
        require(inner % heads == heads % key_heads == 0, f"its {heads} value heads don't divide evenly")
        key, taps = source.size("ssm.state_size", largest=LARGEST_STATE), source.size("ssm.conv_kernel", largest=8)
        shape, width = (
            DeltaShape(key_heads, heads, key, inner // heads, taps, grouped, sigmoid_gates),
            source.hidden_size,
        )

        if grouped and f"{block}.ssm_in.weight" in source:
            signals = read_grouped(source, f"{block}.ssm_in", [key_heads * key] * 2 + [inner] * 2, key_heads, width)
        else:
            signals = read_linears(source, block, {"attn_qkv": shape.channels, "attn_gate": inner}, width)
        if grouped and f"{block}.ssm_ba.weight" in source:
            rates = read_grouped(source, f"{block}.ssm_ba", [heads, heads], key_heads, width)
        else:
            rates = read_linears(source, block, {"ssm_beta": heads, "ssm_alpha": heads}, width)
        self.attn_norm, self.inputs = norm, stack(source, *signals, *rates)

        self.taps = source.loader.array(source.floats(f"{block}.ssm_conv1d.weight", shape.channels, taps))
        decays = [source.floats(f"{block}.{name}", heads) for name in ("ssm_a", "ssm_dt.bias")]
        self.decays = source.loader.array(np.stack(decays, axis=1))
        self.ssm_norm = source.norm(f"{block}.ssm_norm", shape.value)
        self.ssm_out = source.matrix(f"{block}.ssm_out", width, inner)
        self.shape, self.state = shape, source.layout.of(block).recurrent_state(shape.state_bytes)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        projections = step.rows("projections", x.count, self.inputs.rows)
        linear(step, "delta input", x, self.inputs, epilogues.store(projections), self.attn_norm)
        mixed = delta_net(step, projections, self.shape, self.state, self.taps, self.decays, self.ssm_norm)
        linear(step, "delta output", mixed, self.ssm_out, into)
