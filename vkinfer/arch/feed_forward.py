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
from vkinfer.ops.weights import Experts, Vector

MOST_EXPERTS, MOST_USED = 1024, 32


def feed_forward(source: Source, block: str, norm: str = "ffn_norm", activation: Activation = Activation.SILU) -> Block:
    """Whichever of the two the file has."""
    kind = Mixture if f"{block}.ffn_gate_inp.weight" in source else GatedMlp
    return kind(source, block, source.norm(f"{block}.{norm}"), activation)


class GatedMlp:
    """down(activation(gate(x)) * up(x)). In Phi-3, the gate is the first half of `ffn_up`."""

    def __init__(self, source: Source, block: str, norm: Norm, activation: Activation, shared: bool = False) -> None:
        self.norm, self.activation, self.prefix = norm, activation, "shared " * shared
        self.hidden = source.size("expert_shared_" * shared + "feed_forward_length", block=block)
        *names, down = (f"{block}.ffn_{name}" + "_shexp" * shared for name in ("gate", "up", "down"))
        if source.architecture == "phi3":
            names[0] = names[1]
            tensors = split(source.tensor(f"{names[1]}.weight", 2 * self.hidden, source.width), 2)
            biases = list(source.biases(names[1], 2 * self.hidden).reshape(2, -1))
        else:
            tensors = [source.tensor(f"{name}.weight", self.hidden, source.width) for name in names]
            biases = [source.biases(name, self.hidden) for name in names]

        self.up = None
        if tensors[0].type == tensors[1].type:
            scales = np.tile(np.concatenate([source.scales(name, 1) for name in names]), self.hidden)
            bias, both = source.unless(0, np.stack(biases, axis=1)), source.loader.interleaved(*tensors)
            self.gate = replace(both, bias=bias, scales=source.unless(1, scales))
        else:
            self.gate, self.up = (source.matrix(name, self.hidden, source.width) for name in names)
        self.down = source.matrix(down, source.width, self.hidden)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        self.contract(step, self.expand(step, x), into)

    def expand(self, step: Step, x: Rows, weights: Vector | None = None) -> Rows:
        hidden = step.rows("hidden", x.count, self.hidden)
        if self.up:
            linear(step, self.prefix + "up", x, self.up, epilogues.store(hidden), self.norm)
        gated = epilogues.gated(hidden, self.activation, hidden if self.up else None, weights)
        name = self.prefix + ("gate" if self.up else "gate and up")
        linear(step, name, x, self.gate, gated, self.norm)
        return hidden

    def contract(self, step: Step, hidden: Rows, into: Epilogue) -> None:
        linear(step, self.prefix + "down", hidden, self.down, into)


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
        bias = source.unless(0, np.pad(source.biases(f"{block}.ffn_gate_inp", count), (0, 2)))
        self.router = replace(source.loader.stacked(*scorers), bias=bias)
        if f"{block}.ffn_gate_inp.scale" in source:
            gains = source.floats(f"{block}.ffn_gate_inp.scale", source.width) * np.float32(source.width**-0.5)
            self.router_norm = replace(norm, weights=source.loader.array(gains))
        self.scales = source.unless(1, source.scales(f"{block}.ffn_down_exps", count))  # they join the router's weights

        self.up = None
        gate, up, both, down = (f"{block}.ffn_{name}_exps" for name in ("gate", "up", "gate_up", "down"))
        if f"{both}.weight" in source:
            halves = split(source.tensor(f"{both}.weight", count, 2 * hidden, source.width), 2 * count)
            pairs = source.loader.experts([halves[first : first + 2] for first in range(0, 2 * count, 2)], count)
            self.gate = replace(pairs, scales=source.unless(1, source.scales(both, count).repeat(2)))
        elif len({source.tensor(f"{name}.weight", count, hidden, source.width).type for name in (gate, up)}) == 1:
            self.gate = self._experts(source, [gate, up], hidden, source.width)
        else:
            self.gate, self.up = (self._experts(source, [name], hidden, source.width) for name in (gate, up))
        self.down = self._experts(source, [down], source.width, hidden)

    def _experts(self, source: Source, layers: list[str], rows: int, columns: int) -> Experts:
        """Their rows alternate between the layers."""
        tensors = [source.tensor(f"{layer}.weight", self.count, rows, columns) for layer in layers]
        biases = np.stack([source.biases(layer, self.count, rows) for layer in layers], axis=-1)
        scales = np.stack([source.scales(layer, self.count) for layer in (layers[0], layers[-1])], axis=-1)
        experts = source.loader.experts([tensors], self.count)
        return replace(experts, biases=source.unless(0, biases), scales=source.unless(1, scales))

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        scores = step.rows("scores", x.count, self.router.rows)
        linear(step, "router", x, self.router, epilogues.store(scores), self.router_norm)
        routing = route(step, scores, self.count, self.used, self.scales)

        hidden = routing.hidden(step, self.hidden)
        if self.up:
            into_experts(step, "expert up", x, self.up, routing, epilogues.store(hidden), self.norm)
        gated = epilogues.gated(hidden, self.activation, hidden if self.up else None, routing.weights)
        into_experts(step, "expert gate" if self.up else "expert gate and up", x, self.gate, routing, gated, self.norm)
        if self.shared:
            self.shared.contract(step, self.shared.expand(step, x, routing.shared_weights), into)
        out_of_experts(step, "expert down", hidden, self.down, routing, into)
