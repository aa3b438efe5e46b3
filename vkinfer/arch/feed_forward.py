"""The blocks that work on each token alone: an MLP, and a mixture of experts (MoE) made of them.

Gated MLPs, such as SwiGLU: https://arxiv.org/abs/2002.05202. Squared ReLU: https://arxiv.org/abs/2109.08668.
Mixtures: https://arxiv.org/abs/2401.04088. Shared experts: https://arxiv.org/abs/2401.06066.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vkinfer.arch.decoder import Block
from vkinfer.arch.feed_forward_weights import MixtureWeights, MlpWeights, Weights, has_experts, read_mixture, read_mlp
from vkinfer.arch.source import Source
from vkinfer.ops import epilogues
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.experts import into_experts, out_of_experts
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm
from vkinfer.ops.routing import SOFTMAX, Gating, Routing, route
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Experts, Matrix, Vector

ACTIVATION_NAMES = {
    Activation.SILU: ("silu", "swish", "swiglu"),
    Activation.CLAMPED_SILU: ("silu", "swiglu"),
    Activation.GELU: ("gelu_pytorch_tanh", "gelu_new", "gelu", "geglu"),
    Activation.SQUARED_RELU: ("relu2",),
}
"""What a file's `hidden_activation` may call each."""


def feed_forward(
    source: Source,
    block: str,
    norm: str | Norm | None = "ffn_norm",
    activation: Activation = Activation.SILU,
    gating: Gating = SOFTMAX,
    gated: bool = True,
) -> Block:
    """A layer's MLP or mixture, whichever the file has.

    `norm` is the name of the layer's RMSNorm, or a norm that has been read, or None if the input is normalized already.
    `gating` says whether scores go through a sigmoid, and whether weights are normalized, where the file doesn't.
    `gated` says whether the MLPs have a gate matrix.
    """
    source.expect("hidden_activation", *ACTIVATION_NAMES[activation])
    input_norm = source.norm(f"{block}.{norm}") if isinstance(norm, str) else norm
    if has_experts(source, block):
        return Mixture(read_mixture(source, block, gating, gated), input_norm, input_norm, activation)
    return Mlp(read_mlp(source, block, gated), input_norm, activation)


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(h)) * up(h)), or without a gate, down(activation(up(h))), where h = norm(x)."""

    weights: MlpWeights[Matrix]
    norm: Norm | None
    activation: Activation
    label: str = ""
    """Begins the names of its stages in a profile."""

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        self.down(step, self.up(step, x), into)

    def up(self, step: Step, x: Rows) -> Rows:
        """Adds all but the last layer to the step, and returns the hidden activations."""

        def multiply(name: str, matrix: Matrix, epilogue: Epilogue) -> None:
            linear(step, f"{self.label}{name}", x, matrix, epilogue, self.norm)

        hidden = step.rows("hidden", x.count, self.weights.down.columns)
        _activate(multiply, self.weights, self.activation, hidden)
        return hidden

    def down(self, step: Step, hidden: Rows, into: Epilogue) -> None:
        linear(step, f"{self.label}down", hidden, self.weights.down, into)


@dataclass(frozen=True)
class Mixture:
    """shared(h) + the sum of weights[i] * expert[i](h) over the experts that the router chooses, where h = norm(x).

    Each expert is an MLP. The shared one is optional, and so is a factor on it, the sigmoid of a score of its own.
    Latent experts work on a narrower projection of h, and their sum is projected back.
    """

    weights: MixtureWeights
    norm: Norm | None
    router_norm: Norm | None
    activation: Activation

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        # The shared expert is a stage ahead of the others, so that it runs beside them and needs no barrier of its own.
        weights = self.weights
        shared = weights.shared and Mlp(weights.shared, self.norm, self.activation, "shared ")
        scores = step.rows("scores", x.count, weights.router.rows)
        linear(step, "router", x, weights.router, epilogues.store(scores), self.router_norm)
        shared_hidden = shared and shared.up(step, x)
        input, norm = x, self.norm
        if weights.latent:
            input, norm = step.rows("latent", x.count, weights.latent.down.rows), None
            linear(step, "latent down", x, weights.latent.down, epilogues.store(input), self.norm)

        def multiply(name: str, experts: Experts, epilogue: Epilogue) -> None:
            into_experts(step, f"expert {name}", input, experts, routing, epilogue, norm)

        routing = route(step, scores, weights.count, weights.used, weights.gating)
        experts = _fetched(step, weights.experts, routing)
        hidden = routing.hidden(step, experts.down.columns)  # [tokens * used, hidden]
        _activate(multiply, experts, self.activation, hidden, routing.weights)
        if shared and shared_hidden:
            shared_result = step.rows("shared result", x.count, x.columns)
            shared.down(step, shared_hidden, epilogues.store(shared_result))
            into = epilogues.plus(shared_result, into, scores if scores.columns > weights.count else None)

        if weights.latent:
            out_of_experts(step, "expert down", hidden, experts.down, routing, epilogues.store(input))
            linear(step, "latent up", input, weights.latent.up, into)
        else:
            out_of_experts(step, "expert down", hidden, experts.down, routing, into)


def _fetched(step: Step, experts: MlpWeights[Experts], routing: Routing) -> MlpWeights[Experts]:
    """The experts as the step reads them, which is through the expert cache if they live on the host."""
    if not step.expert_cache:
        return experts
    matrices = list(filter(None, (experts.gate, experts.up, experts.down)))
    *gate, up, down = step.expert_cache.fetch(step, matrices, routing)
    return MlpWeights(gate[0] if gate else None, up, down)


def _activate(
    multiply: Callable[[str, Weights, Epilogue], None],
    layers: MlpWeights[Weights],
    activation: Activation,
    hidden: Rows,
    factors: Vector | None = None,
) -> None:
    """hidden = activation(gate(h)) * up(h) * factors, where `multiply` takes h through a layer."""
    if layers.gate:
        multiply("up", layers.up, epilogues.store(hidden))
        multiply("gate", layers.gate, epilogues.gated(hidden, activation, hidden, factors))
    elif layers.up.rows > hidden.columns:
        multiply("gate and up", layers.up, epilogues.gated(hidden, activation, weights=factors))
    else:
        multiply("up", layers.up, epilogues.activate(hidden, activation, factors))
