"""Choosing each token's experts in a mixture (https://arxiv.org/abs/1701.06538), and sorting the choices by expert."""

from dataclasses import dataclass, field, replace

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import power_of_two_from
from vkinfer.ops.step import Rows, Step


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
    shared_weights: Buffer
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

        One token's are also read as a single row, so their padding must be zeros.
        """
        rows = step.rows("hidden of each choice", self.choices, columns)
        return replace(rows, buffer=step.workspace.zero_padded(columns, rows.buffer.size)) if self.tokens == 1 else rows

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


def route(step: Step, scores: Rows, experts: int, used: int, scales: Buffer | None = None) -> Routing:
    """Chooses each token's experts from the router's scores.

    A score beyond the experts' is the gate of a shared expert.
    """
    sizes = {"chosen": used, "choice weights": used, "shared weights": 1}
    chosen, weights, shared_weights = (step.scratch(name, 4 * scores.count * size) for name, size in sizes.items())
    router = Router(
        (scores.buffer, scales or scores.buffer, Out(chosen), Out(weights)),
        {"ROUTED_AMONG": experts, "ROUTED_TO": used, "ROUTED_SCALES": scales is not None},
    )
    # A shared expert runs beside the chosen ones, and needs its weight as soon as they need theirs.
    shared = scores.columns > experts
    if scores.count == 1 and not shared and not step.workspace.capabilities.cpu:
        return Routing(1, experts, used, chosen, weights, shared_weights, router)
    threads = _threads(step, 4 * experts if scores.count <= 128 else experts)
    variant = kernel("route", THREADS=threads, STRIDE=scores.stride, SHARED=shared, **router.constants)
    step.add("route", Dispatch(variant, (scores.count,), (step.batch, *router.arguments, Out(shared_weights))))
    return Routing(scores.count, experts, used, chosen, weights, shared_weights)


def _threads(step: Step, items: int) -> int:
    capabilities = step.workspace.capabilities
    return 64 if capabilities.cpu else min(max(power_of_two_from(items), 64), capabilities.max_threads)
