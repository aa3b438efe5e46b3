"""One pass of a model over a ragged batch, as a list of stages that ops add to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vkinfer.gpu.commands import Argument, Dispatch, Stage
from vkinfer.gpu.kernel import Kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.batch import BatchLayout, StepShape
from vkinfer.ops.formats import GROUP
from vkinfer.ops.workspace import Problem, Tile, Workspace

if TYPE_CHECKING:
    from vkinfer.ops.expert_cache import ExpertCache


@dataclass(frozen=True)
class Rows:
    """Activations: `count` rows of floats, each padded to whole groups."""

    buffer: Buffer
    count: int
    columns: int

    @property
    def stride(self) -> int:
        return round_up(self.columns, GROUP)


@dataclass
class Step:
    workspace: Workspace
    layout: BatchLayout
    description: Buffer
    """Where the batch will be described on the device, in that layout."""
    last_sampled: Buffer
    """For each slot, the token that the sampler last chose there."""
    depth: int = 0
    """About how many positions come before a row. It estimates work, and limits nothing."""
    expert_cache: "ExpertCache | None" = None
    narrowed: bool = False
    """Whether the pass has come to where only the rows that get logits go on."""
    stages: list[Stage] = field(default_factory=list)
    problems: dict[Problem[Any], str] = field(default_factory=dict)
    """The problems that needed a tile, each with the name of a layer that has it."""
    kernels: dict[Problem[Any], set[Kernel]] = field(default_factory=dict)
    """For each problem, the kernels that its tile gave."""
    streamed: dict[Buffer, int] = field(default_factory=dict)
    """The mixtures whose experts the cache streams, by their first matrix, each with its first stage after routing."""
    _latest: Problem[Any] | None = None
    _scratch: dict[tuple[str, int], Buffer] = field(default_factory=dict)

    @property
    def shape(self) -> StepShape:
        return self.layout.shape

    @property
    def batch(self) -> Buffer:
        """The `Batch` of `batch.slang`, which says how many rows are in use."""
        return self.part("output batch" if self.narrowed else "batch")

    @property
    def scratch_buffers(self) -> Iterable[Buffer]:
        return self._scratch.values()

    def part(self, name: str) -> Buffer:
        return self.layout.part(self.description, name)

    def page_tables(self, windowed: bool = False, offset: int = 0) -> tuple[Argument, ...]:
        """The `PageTables` of `batch.slang`, for what is this many bytes into each page."""
        return self.part("tables").part(8 * self.layout.table_length * windowed), self.layout.table_stride, offset // 4

    def choose(self, layer: str, problem: Problem[Tile]) -> Tile:
        """Returns the tile for a problem. If it has fallbacks, the caller must note the kernels that it gave."""
        self.problems.setdefault(problem, layer)
        return self.workspace.tile(problem)

    def tile(self, layer: str, problem: Problem[Tile]) -> Tile:
        """Like `choose`, but the kernels of the next stage that does arithmetic are noted as the problem's."""
        self._latest = problem
        return self.choose(layer, problem)

    def rows(self, name: str, count: int, columns: int) -> Rows:
        return Rows(self.scratch(name, count * round_up(columns, GROUP) * 4), count, columns)

    def scratch(self, name: str, size: int) -> Buffer:
        """Memory that lasts for this step. The same name and size give the same buffer, so its layers reuse it."""
        if (name, size) not in self._scratch:
            self._scratch[name, size] = self.workspace.scratch.allocate(size)
        return self._scratch[name, size]

    def add(self, name: str, *dispatches: Dispatch, bytes: int = 0, flops: int = 0) -> None:
        self.stages.append(Stage(name, dispatches, bytes, flops))
        if flops and self._latest:
            self.note_kernels(self._latest, self.stages[-1].kernels)
            self._latest = None

    def note_kernels(self, problem: Problem[Any], kernels: list[Kernel]) -> None:
        """Notes the kernels that a problem's tile gave, so that the driver can be asked whether they spill."""
        if kernels:
            self.kernels.setdefault(problem, set()).update(kernels)

    def threads(self, on_gpu: int, subgroup_size: int = 0) -> int:
        """A workgroup size for simple kernels. A CPU runs a workgroup on one core, and barriers cost it much."""
        capabilities = self.workspace.capabilities
        whole = max(on_gpu, capabilities.subgroup_size)  # a part of a subgroup may have any of its lanes
        most = capabilities.most_threads(subgroup_size)
        return max(8, capabilities.subgroup_size) if capabilities.cpu else min(whole, most)


def kernels_by_problem(steps: Iterable[Step]) -> dict[Problem[Any], set[Kernel]]:
    kernels: dict[Problem[Any], set[Kernel]] = {}
    for step in steps:
        for problem, each in step.kernels.items():
            kernels.setdefault(problem, set()).update(each)
    return kernels
