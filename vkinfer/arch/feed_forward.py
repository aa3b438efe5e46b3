"""The blocks that work on each token alone: a gated MLP, and a mixture of experts (MoE) made of them.

Gated MLPs, such as SwiGLU: https://arxiv.org/abs/2002.05202. Mixtures: https://arxiv.org/abs/2401.04088.
"""

from dataclasses import dataclass

from vkinfer.arch.decoder import Block
from vkinfer.arch.feed_forward_weights import MixtureWeights, MlpWeights, has_experts, read_mixture, read_mlp
from vkinfer.arch.source import Source
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.experts import into_experts, out_of_experts
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm
from vkinfer.ops.routing import route
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector

ACTIVATION_NAMES = {
    Activation.SILU: ("silu", "swish", "swiglu"),
    Activation.CLAMPED_SILU: ("silu", "swiglu"),
    Activation.GELU: ("gelu_pytorch_tanh", "gelu_new", "gelu", "geglu"),
}
"""What a file's `hidden_activation` may call each."""


def feed_forward(source: Source, block: str, norm: str = "ffn_norm", activation: Activation = Activation.SILU) -> Block:
    """A layer's gated MLP or mixture, whichever the file has."""
    source.expect("hidden_activation", *ACTIVATION_NAMES[activation])
    input_norm = source.norm(f"{block}.{norm}")
    if has_experts(source, block):
        return Mixture(read_mixture(source, block), input_norm, input_norm, activation)
    return GatedMlp(read_mlp(source, block), input_norm, activation)


@dataclass(frozen=True)
class GatedMlp:
    """down(activation(gate(h)) * up(h)), where h = norm(x)."""

    weights: MlpWeights
    norm: Norm
    activation: Activation
    label: str = ""
    """Begins the names of its stages in a profile."""

    def __call__(self, step: Step, x: Rows, into: Epilogue, factors: Vector | None = None) -> None:
        """Adds the MLP to the step. `factors` multiply each token's result."""
        gate, up, down = self.weights.gate, self.weights.up, self.weights.down
        hidden = step.rows("hidden", x.count, self.weights.hidden)
        if up is None:
            product = epilogues.gated(hidden, self.activation, weights=factors)
            linear(step, f"{self.label}gate and up", x, gate, product, self.norm)
        else:
            linear(step, f"{self.label}up", x, up, epilogues.store(hidden), self.norm)
            product = epilogues.gated(hidden, self.activation, hidden, factors)
            linear(step, f"{self.label}gate", x, gate, product, self.norm)
        linear(step, f"{self.label}down", hidden, down, into)


@dataclass(frozen=True)
class Mixture:
    """The sum of softmax(top_k(router(h)))[i] * expert[i](h), where h = norm(x) and each expert is a gated MLP.

    A shared expert adds sigmoid(its own score) * shared(h). It does so through the epilogue, which must accumulate.
    """

    weights: MixtureWeights
    norm: Norm
    router_norm: Norm
    activation: Activation

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        weights = self.weights
        scores = step.rows("scores", x.count, weights.router.rows)
        linear(step, "router", x, weights.router, epilogues.store(scores), self.router_norm)
        routing = route(step, scores, weights.count, weights.used, weights.scales)

        hidden = routing.hidden(step, weights.hidden)  # [tokens * used, hidden]
        if weights.up is None:
            product = epilogues.gated(hidden, self.activation, weights=routing.weights)
            into_experts(step, "expert gate and up", x, weights.gate, routing, product, self.norm)
        else:
            into_experts(step, "expert up", x, weights.up, routing, epilogues.store(hidden), self.norm)
            product = epilogues.gated(hidden, self.activation, hidden, routing.weights)
            into_experts(step, "expert gate", x, weights.gate, routing, product, self.norm)
        if weights.shared:
            GatedMlp(weights.shared, self.norm, self.activation, "shared ")(step, x, into, routing.shared_weights)
        out_of_experts(step, "expert down", hidden, weights.down, routing, into)
