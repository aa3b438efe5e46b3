"""One pass of a model over a batch of tokens, as a list of stages that ops add to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vkinfer.gpu.commands import Dispatch, Stage
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.formats import GROUP
from vkinfer.ops.workspace import Problem, Tile, Workspace

LARGEST_BATCH = 512


@dataclass(frozen=True)
class Rows:
    """Activations: `count` rows of floats, each padded to whole groups."""

    buffer: Buffer
    count: int
    columns: int

    @property
    def stride(self) -> int:
        return round_up(self.columns, GROUP)


class LayerState(Protocol):
    """What a layer keeps of the tokens that it has read: a KV cache, a ring of one, or a recurrent state."""

    overwritten: list[Buffer]
    """The buffers in which later tokens destroy what earlier ones left."""

    def bytes(self, ctx: int) -> int: ...

    def can_resume(self, position: int, end: int, reached: int) -> bool:
        """Whether it can go on from `position`. The last batch ended at `end`, and the farthest at `reached`."""


@dataclass
class Step:
    workspace: Workspace
    batch: Buffer
    """A `Batch` of `batch.slang`: where the tokens are in the sequence, and how many there are this time."""
    tokens: Buffer
    """The whole sequence, by position."""
    count: int
    """The most tokens that the batch can have."""
    depth: int
    """About how many positions come before the batch. It chooses tiles and estimates work, and limits nothing."""
    every_row: bool = False
    """Whether logits are wanted for each token, rather than for the last."""
    decodes: bool = False
    """Whether its few rows are all new tokens, of several sequences or guessed, rather than a piece of a prompt."""
    slot: int = 0
    """Which of the model's sequences it is."""
    sequences: Sequence[tuple[Buffer, Buffer]] = ()
    """In a *joint* step, row i is the next token of the sequence in slot i. These are their batches and tokens."""
    whole: "Step | None" = None
    """The joint step that this is one row of."""
    stages: list[Stage] = field(default_factory=list)
    problems: dict[Problem[Any], str] = field(default_factory=dict)
    """Those that needed a tile, each with the name of a layer that has it."""

    def tile(self, layer: str, problem: Problem[Tile]) -> Tile:
        self.problems.setdefault(problem, layer)
        return self.workspace.tile(problem)

    def rows(self, name: str, count: int, columns: int, zeroed: bool = False) -> Rows:
        if self.whole:
            return self.own(self.whole.rows(name, self.whole.count, columns))
        return Rows(self.workspace.scratch(name, count * round_up(columns, GROUP) * 4, zeroed), count, columns)

    def scratch(self, name: str, size: int) -> Buffer:
        """For an op's own use. The rows of a joint step run side by side, so each has its own."""
        return self.workspace.scratch(f"{name} {self.slot}" if self.whole else name, size)

    def own(self, rows: Rows) -> Rows:
        """This sequence's share of the rows."""
        size = 4 * rows.stride
        return Rows(rows.buffer.part(self.slot * size, size), 1, rows.columns) if self.whole else rows

    def each_sequence(self, op: Callable[["Step"], Rows]) -> Rows:
        """Add an op that depends on the sequence. In a joint step it is a decode for each, all in the same stages."""
        if not self.sequences:
            return op(self)
        alone = replace(self, count=1, sequences=(), whole=self)
        steps = [
            replace(alone, batch=batch, tokens=tokens, slot=slot, stages=[])
            for slot, (batch, tokens) in enumerate(self.sequences)
        ]
        first, *_ = [op(step) for step in steps]
        for stages in zip(*(step.stages for step in steps), strict=True):
            commands, one = [command for stage in stages for command in stage.commands], stages[0]
            self.stages.append(Stage(one.name, commands, one.bytes * len(steps), one.flops * len(steps)))
        return Rows(replace(first.buffer, size=first.buffer.size * self.count), self.count, first.columns)

    def add(self, name: str, *dispatches: Dispatch, bytes: int = 0, flops: int = 0) -> None:
        self.stages.append(Stage(name, dispatches, bytes, flops))

    def threads(self, on_gpu: int) -> int:
        """A workgroup size for simple kernels. A CPU runs a workgroup on one core, and barriers cost it much."""
        capabilities = self.workspace.capabilities
        return max(8, capabilities.subgroup_size) if capabilities.cpu else min(on_gpu, capabilities.max_threads)
