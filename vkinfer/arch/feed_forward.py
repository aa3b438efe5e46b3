"""The blocks that work on each token alone: a gated MLP, and a mixture of them."""

from dataclasses import replace

import numpy as np

from vkinfer.arch.decoder import Block
from vkinfer.arch.source import Source, require, split
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.experts import into_experts, out_of_experts, route
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector

MOST_EXPERTS, MOST_USED = 1024, 32


def feed_forward(source: Source, block: str, norm: str = "ffn_norm", activation: Activation = Activation.SILU) -> Block:
    """Whichever of the two the file has."""
    kind = Mixture if f"{block}.ffn_gate_inp.weight" in source else GatedMlp
    return kind(source, block, source.norm(f"{block}.{norm}"), activation)


class GatedMlp:
    """down(activation(gate(x)) * up(x)). Where there is no `ffn_gate`, it is the first half of `ffn_up`."""

    def __init__(self, source: Source, block: str, norm: Norm, activation: Activation, shared: bool = False) -> None:
        self.norm, self.activation, self.prefix = norm, activation, "shared " * shared
        self.hidden = source.size("expert_shared_" * shared + "feed_forward_length", block=block)
        gate_name, up_name, down_name = (f"{block}.ffn_{name}" + "_shexp" * shared for name in ("gate", "up", "down"))
        if f"{gate_name}.weight" in source or source.architecture != "phi3":
            gate, up = (source.tensor(f"{name}.weight", self.hidden, source.width) for name in (gate_name, up_name))
            biases = np.stack([source.biases(name, self.hidden) for name in (gate_name, up_name)])
        else:
            gate, up = split(source.tensor(f"{up_name}.weight", 2 * self.hidden, source.width), 2)
            biases = source.biases(up_name, 2 * self.hidden).reshape(2, -1)

        self.up = None
        if gate.type == up.type:
            self.gate, self.gate_bias = source.loader.interleaved(gate, up), source.unless_zero(biases.T)
        else:
            self.gate, self.gate_bias = source.loader.stacked(gate), source.unless_zero(biases[0])
            self.up, self.up_bias = source.loader.stacked(up), source.unless_zero(biases[1])
        self.down = source.matrix(down_name, source.width, self.hidden)
        self.down_bias = source.bias(source.width, down_name)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        self.contract(step, self.expand(step, x), into)

    def expand(self, step: Step, x: Rows, weights: Vector | None = None) -> Rows:
        hidden = step.rows("hidden", x.count, self.hidden)
        if self.up:
            linear(step, self.prefix + "up", x, self.up, epilogues.store(hidden).after_bias(self.up_bias), self.norm)
        gated = epilogues.gated(hidden, self.activation, hidden if self.up else None, weights)
        name = self.prefix + ("gate" if self.up else "gate and up")
        linear(step, name, x, self.gate, gated.after_bias(self.gate_bias), self.norm)
        return hidden

    def contract(self, step: Step, hidden: Rows, into: Epilogue) -> None:
        linear(step, self.prefix + "down", hidden, self.down, into.after_bias(self.down_bias))


class Mixture:
    """Each token takes the gated MLPs that score highest, weighted by a softmax over those scores.

    A shared expert's result goes to the epilogue too, which must then be one that accumulates.
    """

    def __init__(self, source: Source, block: str, norm: Norm, activation: Activation) -> None:
        self.norm, self.router_norm, self.activation = norm, norm, activation
        count = self.count = source.size("expert_count", largest=MOST_EXPERTS)
        self.used = source.size("expert_used_count", largest=min(count, MOST_USED))
        hidden = self.hidden = source.count("expert_feed_forward_length") or source.size("feed_forward_length")
        require(hidden % 2 == source.width % 2 == 0, "its experts have odd sizes")

        scorers, self.shared = [source.tensor(f"{block}.ffn_gate_inp.weight", count, source.width)], None
        if f"{block}.ffn_gate_inp_shexp.weight" in source:
            scorers.append(source.tensor(f"{block}.ffn_gate_inp_shexp.weight", 1, source.width))
            self.shared = GatedMlp(source, block, norm, activation, shared=True)
        self.router = source.loader.stacked(*scorers)
        self.router_bias = source.unless_zero(np.pad(source.biases(f"{block}.ffn_gate_inp", count), (0, 2)))
        if f"{block}.ffn_gate_inp.scale" in source:
            gains = source.floats(f"{block}.ffn_gate_inp.scale", source.width) * np.float32(source.width**-0.5)
            self.router_norm = replace(norm, weights=source.loader.array(gains))
        scale = f"{block}.ffn_down_exps.scale"
        self.scales = source.loader.array(source.floats(scale, count)) if scale in source else None

        self.up, experts = None, source.loader.experts
        if f"{block}.ffn_gate_up_exps.weight" in source:
            halves = split(
                source.tensor(f"{block}.ffn_gate_up_exps.weight", count, 2 * hidden, source.width), 2 * count
            )
            self.gate = experts([halves[first : first + 2] for first in range(0, 2 * count, 2)], count)
        else:
            names = [f"{block}.ffn_{name}_exps" for name in ("gate", "up")]
            gate, up = (source.tensor(f"{name}.weight", count, hidden, source.width) for name in names)
            biases = np.stack([source.biases(name, count, hidden) for name in names], axis=-1)
            if gate.type == up.type:
                self.gate = experts([[gate, up]], count, source.unless_zero(biases))
            else:
                self.gate = experts([[gate]], count, source.unless_zero(biases[..., 0]))
                self.up = experts([[up]], count, source.unless_zero(biases[..., 1]))
        down = source.tensor(f"{block}.ffn_down_exps.weight", count, source.width, hidden)
        down_biases = source.biases(f"{block}.ffn_down_exps", count, source.width)
        self.down = experts([[down]], count, source.unless_zero(down_biases))

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        scores = step.rows("scores", x.count, self.router.rows)
        linear(step, "router", x, self.router, epilogues.store(scores).after_bias(self.router_bias), self.router_norm)
        routing = route(step, scores, self.count, self.used, self.scales)

        hidden = routing.hidden(step, self.hidden)
        if self.up:
            into_experts(step, "expert up", x, self.up, routing, epilogues.store(hidden), self.norm)
        gated = epilogues.gated(hidden, self.activation, hidden if self.up else None, routing.weights)
        into_experts(step, "expert gate" if self.up else "expert gate and up", x, self.gate, routing, gated, self.norm)
        if self.shared:
            self.shared.contract(step, self.shared.expand(step, x, routing.shared_weights), into)
        out_of_experts(step, "expert down", hidden, self.down, routing, into)
