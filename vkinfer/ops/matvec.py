"""One token through a linear layer, or a few."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from vkinfer.gpu.commands import Argument, Dispatch
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.formats import GROUP, Format
from vkinfer.ops.staging import GROUP_INT8, INT8, Input, Operand, operand_for
from vkinfer.ops.step import Step
from vkinfer.ops.weights import Part
from vkinfer.ops.workspace import Workspace

SMALL_MATRIX = 1 << 18
"""The number of weights up to which a matrix counts as small.

On a CPU, a large tile would take longer to compile than it could save on this many weights.
"""
_RESERVED_PIECES = 2048  # 32 KiB, without which counters make some models slower on an H100
_CPU_LOOP_BUDGET = 4096  # lavapipe silently ends a thread's loops after 65,535 iterations in all


@dataclass(frozen=True)
class Selection:
    """Rows of one format, as a type of `selection.slang`."""

    format: Format
    rows: int
    bytes: int
    slang_type: str
    arguments: tuple[Argument, ...]
    constants: tuple[tuple[str, Constant], ...] = ()
    fills_core: bool = False
    """Whether it takes so many registers that a GPU's core has no room for a second workgroup."""

    @staticmethod
    def dense(part: Part) -> "Selection":
        return Selection(part.format, part.rows, part.buffer.size, "Dense", (part.buffer, part.first))


@dataclass(frozen=True)
class MatvecTile:
    """The constants of `matvec.slang`."""

    threads: int
    team: int
    pairs: int
    depth: int
    workgroups_per_core: int = 1
    fused: bool = True
    """Whether each workgroup stages the input itself, where it fits in shared memory."""
    subgroup_size: int = 0


@dataclass(frozen=True)
class Matvec:
    formats: tuple[Format, ...]
    rows: int
    groups: int

    def default(self, workspace: Workspace) -> MatvecTile:
        capabilities = workspace.capabilities
        if capabilities.cpu:
            # A CPU's "threads" are vector lanes, and load one by one: each takes whole rows, which share the input.
            threads = max(8, capabilities.subgroup_size)
            rounds = divide_up(self.rows * self.groups, threads * 8 * capabilities.cores)
            pairs = 1 if self.rows * self.groups * GROUP <= SMALL_MATRIX else 4
            return MatvecTile(threads, 1, pairs, 1, divide_up(rounds, _CPU_LOOP_BUDGET), fused=False)
        narrow = capabilities.narrow_subgroup_size
        threads, sets = min(512, capabilities.most_threads(narrow)), divide_up(self.rows, 2)
        if sets <= capabilities.cores and self.groups >= 64:  # as a router: each workgroup has one set, in one round
            return MatvecTile(min(128, threads), 64, 1, 1, subgroup_size=narrow)
        resident = capabilities.cores * threads
        team = 64 if 64 * sets <= resident and self.groups >= 128 else min(32, power_of_two_from(self.groups))
        if narrow:  # a team that is wider than a subgroup adds up through barriers, so only few rows get one
            team = min(team, max(narrow, power_of_two_from(resident // sets)))
        depth = 2 if self.groups > team and all(format.bits <= 16 for format in self.formats) else 1
        # Twice the workgroups, where that saves a second round that would leave many teams idle.
        per_core = (
            2 if resident < team * sets <= 2 * resident and all(format.bits <= 6 for format in self.formats) else 1
        )
        if per_core == 2 and self.groups <= 2 * team:  # short rows, and twice the threads are loading already
            depth = 1
        if team == 64 and self.groups == 3 * team:  # a second sweep of two would be half empty
            depth = 1
        if depth == 2 and per_core == 1 and self.groups > 2 * team and self._would_crowd(workspace):
            depth = 4
        return MatvecTile(threads, team, 1, depth, per_core, subgroup_size=narrow)

    def _would_crowd(self, workspace: Workspace) -> bool:
        """Whether counters would let two workgroups share a core while another core has none.

        MXFP4 takes so few registers that they fit, and so much arithmetic that they then take twice as long.
        """
        counts = workspace.capabilities.counters and workspace.device.description.is_for_data_centres
        return counts and all(format.name == "MXFP4" for format in self.formats)

    def fallbacks(self, workspace: Workspace) -> list[MatvecTile]:
        """The tiles to try in turn while registers spill.

        A team with a thread for each group of a row has no next groups to hold while it multiplies.
        """
        default = self.default(workspace)
        shallow = replace(default, depth=1)
        wide = replace(shallow, team=min(power_of_two_from(self.groups), default.threads))
        return [default, shallow, replace(shallow, fused=False), wide, replace(wide, fused=False)]

    def candidates(self, workspace: Workspace) -> list[MatvecTile]:
        default = self.default(workspace)
        if workspace.capabilities.cpu:
            return [replace(default, pairs=pairs, fused=fused) for pairs, fused in product((2, 4, 8), (True, False))]
        capabilities, shapes = workspace.capabilities, [(1024, 1), (512, 1), (512, 2), (256, 2)]
        teams = [(0, team) for team in (16, 32, 64)]
        teams += [(size, team) for size in capabilities.other_subgroup_sizes for team in (size, 32)]
        return [
            MatvecTile(threads, team, 1, depth, per_core, subgroup_size=size)
            for (threads, per_core), (size, team), depth in product(shapes, dict.fromkeys(teams), (1, 2, 4))
            if threads <= capabilities.most_threads(size) and team * depth < 2 * self.groups
        ]


@dataclass(frozen=True)
class MatvecByToken:
    """A few tokens that each have a matrix of their own. The rows are those of all the matrices."""

    together: Matvec
    tokens: int

    def default(self, workspace: Workspace) -> MatvecTile:
        """A token has few workgroups, so long rows leave them few rounds. Twice as many share those out more evenly."""
        tile, shape = self.together.default(workspace), self.together
        is_long = shape.groups > 4 * tile.team and all(format.bits <= 6 for format in shape.formats)
        return replace(tile, depth=1, workgroups_per_core=2) if is_long else tile

    def candidates(self, workspace: Workspace) -> list[MatvecTile]:
        return self.together.candidates(workspace)


def suits_matvec(step: Step) -> bool:
    """Whether a step of several rows may use `matvec`. It is for a few rows, on a GPU, where each stage costs time."""
    return step.shape.rows <= 16 and not (step.shape.prompts or step.workspace.capabilities.cpu)


def matvec(step: Step, input: Input, parts: Sequence[Selection], epilogue: Epilogue) -> list[Dispatch]:
    """Takes each token through the layer by itself."""
    tokens, formats = input.rows.count, tuple(part.format for part in parts)
    problem = Matvec(formats, tokens * sum(part.rows for part in parts), input.groups)
    tile = step.tile(input.layer, problem if tokens == 1 else MatvecByToken(problem, tokens))
    return launch_matvec(step, input, parts, epilogue, tile)


def launch_matvec(
    step: Step, input: Input, parts: Sequence[Selection], epilogue: Epilogue, tile: MatvecTile, tokens: int = 1
) -> list[Dispatch]:
    """A workgroup multiplies the weights that it loads by that many tokens."""
    capabilities, tiles = step.workspace.capabilities, divide_up(input.rows.count, tokens)

    def operand_of(*parts: Selection) -> Operand:
        operand = operand_for([part.format for part in parts], capabilities)
        return GROUP_INT8 if operand == INT8 and tokens > 1 else operand

    common = operand_of(*parts)
    lanes = tile.subgroup_size or capabilities.subgroup_size
    reductions = 4 + 8 * (tile.team > lanes) + 4 * (lanes == 1)
    routing = 4608 * any(part.constants for part in parts)  # for the most experts that a model may have
    most_pieces = (capabilities.shared_memory - reductions * tile.threads - routing) // 16
    fused = tile.fused and tokens * input.groups * common.pieces <= most_pieces
    staged = input.arguments if fused else input.stage_operands(step, common)

    dispatches, total = [], sum(part.bytes for part in parts)
    for part in parts:  # they run side by side, each on its share of the cores
        operand = operand_of(part) if fused else common
        per_core = 1 if part.fills_core and not capabilities.cpu else tile.workgroups_per_core
        share = round(capabilities.cores * per_core * part.bytes / total)
        workgroups = tiles * min(max(share // tiles, 1), divide_up(part.rows, 2 * tile.pairs))
        variant = kernel(
            "matvec",
            tile.subgroup_size,
            **input.constants,
            **dict(part.constants),
            Weights=part.format.name,
            Selection=part.slang_type,
            Operand=operand.for_weights(part.format),
            Epilogue=epilogue.slang_type,
            ROWS=part.rows,
            THREADS=tile.threads,
            WORKGROUPS=workgroups,
            TEAM=tile.team,
            PAIRS=tile.pairs,
            DEPTH=tile.depth,
            TOKENS=tokens,
            TILES=tiles,
            RESERVED_PIECES=min(_RESERVED_PIECES, most_pieces) if per_core == 1 and tile.threads >= 256 else 1,
            SHARED_PIECES=input.groups * operand.pieces if fused else 0,
        )
        arguments = (step.batch, *input.arguments, *staged, *part.arguments, *epilogue.arguments)
        dispatches.append(Dispatch(variant, (workgroups,), arguments))
    return dispatches
