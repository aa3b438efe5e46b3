"""One pass of a model over a batch of tokens, as a list of stages that ops add to."""

from dataclasses import dataclass, field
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
    stages: list[Stage] = field(default_factory=list)
    problems: dict[Problem[Any], str] = field(default_factory=dict)
    """Those that needed a tile, each with the name of a layer that has it."""

    def tile(self, layer: str, problem: Problem[Tile]) -> Tile:
        self.problems.setdefault(problem, layer)
        return self.workspace.tile(problem)

    def rows(self, name: str, count: int, columns: int, zeroed: bool = False) -> Rows:
        return Rows(self.workspace.scratch(name, count * round_up(columns, GROUP) * 4, zeroed), count, columns)

    def add(self, name: str, *dispatches: Dispatch, bytes: int = 0, flops: int = 0) -> None:
        self.stages.append(Stage(name, dispatches, bytes, flops))

    def threads(self, on_gpu: int) -> int:
        """A workgroup size for simple kernels. A CPU runs a workgroup on one core, and barriers cost it much."""
        capabilities = self.workspace.capabilities
        return max(8, capabilities.subgroup_size) if capabilities.cpu else min(on_gpu, capabilities.max_threads)
