"""Choosing each token's experts in a mixture (https://arxiv.org/abs/1701.06538), and sorting the choices by expert."""

from dataclasses import dataclass, field, replace

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import power_of_two_from
from vkinfer.ops.matvec import suits_matvec
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.workspace import Workspace


@dataclass(frozen=True)
class Gating:
    """How a router's scores become choices and weights.

        affinities = softmax(scores), or sigmoid(scores)
        chosen = top_k(affinities + biases), among the experts of the best groups
        weights = affinities[chosen] / sum(affinities[chosen]) * scale * scales[chosen]

    Sigmoids, biases and groups: https://arxiv.org/abs/2412.19437.
    """

    sigmoid: bool = False
    normalized: bool = True
    """Whether the weights are divided by their sum."""
    scale: float = 1
    groups: int = 1
    used_groups: int = 1
    biased: bool = False
    scaled: bool = False
    adjustments: Buffer | None = None
    """Each expert's bias and then each one's scale, if it is `biased` or `scaled`. Push constants lack room for two."""

    @property
    def constants(self) -> dict[str, Constant]:
        return {
            "ROUTED_SIGMOID": self.sigmoid,
            "ROUTED_NORMALIZED": self.normalized,
            "ROUTED_SCALE": float(self.scale),
            "ROUTED_BIASES": self.biased,
            "ROUTED_SCALES": self.scaled,
            "ROUTED_GROUPS": self.groups,
            "ROUTED_TO_GROUPS": self.used_groups,
        }


SOFTMAX = Gating()
"""The usual gating: a softmax over the scores of the chosen experts."""


@dataclass(frozen=True)
class _Grouping:
    """The choices of experts, sorted by expert, as `group_choices.slang` writes them."""

    count: int
    places: Buffer
    choices: Buffer
    tiles: Buffer


@dataclass(frozen=True)
class Router:
    """The arguments and constants that choose experts: the `Router` of `routing.slang`."""

    arguments: tuple[Argument, ...]
    constants: dict[str, Constant]


@dataclass
class Routing:
    """Each token's experts and their weights."""

    tokens: int
    experts: int
    used: int
    chosen: Buffer
    weights: Buffer
    by_token: bool
    """Whether each token's experts are multiplied as one matrix. Otherwise the choices are sorted by expert."""
    pending: Router | None = None
    """The routing itself, while it is left to the first layer that needs it."""
    _groupings: dict[int, _Grouping] = field(default_factory=dict)

    @property
    def choices(self) -> int:
        return self.tokens * self.used

    @property
    def busy(self) -> int:
        """The most experts that can have a token."""
        return min(self.experts, self.choices)

    def hidden(self, step: Step, columns: int) -> Rows:
        """The experts' hidden activations, a row for each choice.

        Where a token's are also read as a single row, their padding must be zeros.
        """
        rows = step.rows("hidden of each choice", self.choices, columns)
        if not self.by_token:
            return rows
        return replace(rows, buffer=step.workspace.zeroed(f"rows of {columns}", rows.buffer.size))

    def grouping(self, step: Step, tile: int) -> _Grouping:
        if tile not in self._groupings:
            count = (self.choices + self.busy * (tile - 1)) // tile
            sizes = {"places": self.choices, "choices": count * tile, "tiles": 2 * count}
            buffers = [step.scratch(f"{name} by {tile}", 4 * size) for name, size in sizes.items()]
            constants = {"EXPERTS": self.experts, "USED": self.used, "TILE": tile, "TILES": count}
            variant = kernel("group_choices", THREADS=_threads(step, self.choices), **constants)
            step.add("group choices", Dispatch(variant, (1,), (step.batch, self.chosen, *map(Out, buffers))))
            self._groupings[tile] = _Grouping(count, *buffers)
        return self._groupings[tile]


@dataclass(frozen=True)
class ByToken:
    """Whether each of a few tokens goes through its experts as a lone token does.

    That takes two stages in place of seven, but reads an expert again for each token that has chosen it.
    """

    experts: int
    used: int
    tokens: int

    def default(self, workspace: Workspace) -> bool:
        return workspace.device.description.is_for_data_centres and self.tokens * self.used <= self.experts

    def candidates(self, workspace: Workspace) -> list[bool]:
        return [False, True]


def route(step: Step, scores: Rows, experts: int, used: int, gating: Gating = SOFTMAX) -> Routing:
    """Chooses each token's experts from the first columns of the router's scores."""
    tokens, size = scores.count, 4 * scores.count * used
    few = suits_matvec(step) and not step.expert_cache
    by_token = tokens == 1 or (few and step.choose("experts", ByToken(experts, used, tokens)))
    # A kernel whose wait for a counter ran out reads old choices, which must be experts too.
    chosen = step.workspace.zeroed(f"among {experts}", size) if by_token else step.scratch("chosen", size)
    weights = step.scratch("choice weights", size)
    router = Router(
        (scores.buffer, gating.adjustments or scores.buffer, Out(chosen), Out(weights)),
        {"ROUTED_AMONG": experts, "ROUTED_TO": used, "ROUTED_STRIDE": scores.stride * (tokens > 1), **gating.constants},
    )
    if by_token and not step.workspace.capabilities.cpu:
        return Routing(tokens, experts, used, chosen, weights, by_token, router)
    variant = kernel("route", THREADS=_threads(step, 4 * experts if tokens <= 128 else experts), **router.constants)
    step.add("route", Dispatch(variant, (tokens,), (step.batch, *router.arguments)))
    return Routing(tokens, experts, used, chosen, weights, by_token)


def _threads(step: Step, items: int) -> int:
    capabilities = step.workspace.capabilities
    return 64 if capabilities.cpu else min(max(power_of_two_from(items), 64), capabilities.max_threads)
