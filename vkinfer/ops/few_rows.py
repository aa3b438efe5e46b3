"""A linear layer with too few results for `matmul` to fill a GPU: a few sequences' tokens, or a small matrix."""

from dataclasses import dataclass, replace
from itertools import product

from vkinfer.gpu.commands import Dispatch
from vkinfer.gpu.kernel import Constant
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.formats import GROUP
from vkinfer.ops.fragments import WARP
from vkinfer.ops.matmul import Matmul
from vkinfer.ops.matmul_tiles import Launch, MatmulTile, PortableTile
from vkinfer.ops.matvec import SMALL_MATRIX, Matvec, MatvecTile, Selection, launch_matvec, suits_matvec
from vkinfer.ops.staging import INT8, Input, operand_for
from vkinfer.ops.step import Step
from vkinfer.ops.weights import Matrix
from vkinfer.ops.workspace import Workspace

_FEW_ROWS_A_CORE = 3  # with no more, even a long prompt leaves cores idle unless warps divide the columns
_FUSED_TOKENS = 4  # with eight, a mat-vec's arithmetic takes longer than its weights do to arrive
_MOST_FUSED_GROUPS = 176  # of four tokens, in a workgroup's 48 KiB


@dataclass(frozen=True)
class SplitTile:
    """The constants of `matmul_few.slang`."""

    row_fragments: int
    tokens: int
    warps: int

    def launch(self, step: Step, input: Input, problem: Matmul) -> Launch:
        constants: dict[str, Constant] = {
            **(step.workspace.fragments or {}),
            "THREADS": WARP * self.warps,
            "ROW_FRAGMENTS": self.row_fragments,
            "TOKENS": self.tokens,
            "Element": problem.element(step.workspace),
        }
        staged = input.stage_halves(step, problem.element(step.workspace), max(self.tokens, 16), fragment_order=True)
        return Launch("matmul_few", 16 * self.row_fragments, problem.columns, staged, constants)


@dataclass(frozen=True)
class TeamTile:
    """The constants of `matvec_few.slang`."""

    threads: int
    team: int
    pairs: int
    tokens: int
    subgroup_size: int = 0

    def launch(self, step: Step, input: Input, problem: Matmul) -> Launch:
        operand = problem.tiled_operand(step.workspace)
        constants: dict[str, Constant] = {
            "THREADS": self.threads,
            "TEAM": self.team,
            "PAIRS": self.pairs,
            "TOKENS": self.tokens,
        }
        rows = self.threads // self.team * 2 * self.pairs
        staged = input.stage_operands(step, operand)
        return Launch("matvec_few", rows, problem.columns, staged, constants, self.subgroup_size, operand)


FewTile = SplitTile | TeamTile | MatmulTile


@dataclass(frozen=True)
class FusedRows:
    """The tile with which `matvec` takes all four tokens of a step at once, or None if `FewRows` is to choose.

    That kernel stages its own input, which saves a stage, and keeps the memory busier than the others do.
    """

    matvec: Matvec

    def default(self, workspace: Workspace) -> MatvecTile | None:
        """Every workgroup stages all the tokens, which pays only if they fit in shared memory and it has many rows."""
        capabilities, shape = workspace.capabilities, self.matvec
        fits = operand_for(shape.formats, capabilities) == INT8 and shape.groups <= _MOST_FUSED_GROUPS
        pays = workspace.device.description.is_for_data_centres and shape.rows >= 64 * capabilities.cores
        return self.tile(workspace) if fits and pays else None

    def candidates(self, workspace: Workspace) -> list[MatvecTile | None]:
        return [None, tile := self.tile(workspace), replace(tile, pairs=2, depth=1)]

    def tile(self, workspace: Workspace) -> MatvecTile:
        tile = self.matvec.default(workspace)
        team = max(tile.team, _FUSED_TOKENS)  # each token's results need a thread
        return replace(tile, team=team, depth=2 if self.matvec.groups > team else 1, workgroups_per_core=1)


@dataclass(frozen=True)
class FewRows:
    matmul: Matmul

    def default(self, workspace: Workspace) -> FewTile:
        capabilities, shape = workspace.capabilities, self.matmul
        if workspace.fragments:
            return self._split_tile(capabilities.cores)
        if capabilities.cpu:
            tile = shape.default(workspace)
            if shape.tokens >= 16 or (isinstance(tile, PortableTile) and shape.rows * shape.columns <= SMALL_MATRIX):
                return tile
            return TeamTile(max(8, capabilities.subgroup_size), 1, 2, shape.tokens)
        if shape.tokens > 16:  # by now the arithmetic counts for more than the weights
            return shape.default(workspace)
        return self._team_tile(capabilities.narrow_subgroup_size)

    def fallbacks(self, workspace: Workspace) -> list[FewTile]:
        match tile := self.default(workspace):
            case SplitTile():
                return []
            case TeamTile():
                return [tile, replace(tile, pairs=1), replace(tile, pairs=1, tokens=min(tile.tokens, 4))]
            case _:
                return [*self.matmul.fallbacks(workspace)]

    def _team_tile(self, subgroup_size: int) -> TeamTile:
        """A tile for `matvec_few`. A team is no wider than a subgroup, so that its many sums need no barriers."""
        team = min(subgroup_size or 32, 32, power_of_two_from(divide_up(self.matmul.columns, GROUP)))
        return TeamTile(128, team, 2, min(self.matmul.tokens, 8), subgroup_size)

    def _split_tile(self, cores: int) -> SplitTile:
        """A tile for `matmul_few`.

        Two fragments halve the loads of activations, which pays for many tokens if every core still has work. Four
        warps have fewer sums to add up than eight, but pay only where their workgroups come in two nearly full waves.
        """
        shape = self.matmul
        steps = divide_up(shape.columns, 4 * GROUP)
        if shape.tokens > 32 and shape.rows > _FEW_ROWS_A_CORE * cores:  # many sequences, whose tiles fill the cores
            return SplitTile(2 if shape.bits <= 16 else 1, 32, min(8, power_of_two_from(steps)))
        fragments = shape.rows / 16 / cores
        tall = shape.tokens > 16 and (1 < fragments <= 2 or fragments >= 8)
        warps = 16 if fragments <= 2 else 4 if 12 < fragments <= 16 and shape.tokens > 8 else 8
        height = 2 if tall and shape.bits <= 16 else 1
        tokens = max(power_of_two_from(shape.tokens), 4) if shape.tokens <= 32 else 16
        return SplitTile(height, tokens, min(warps, power_of_two_from(steps)))

    def candidates(self, workspace: Workspace) -> list[FewTile]:
        """The tiles worth timing.

        They are of every kernel, since decoding sequences are promised no particular bits.
        """
        capabilities, shape, tile = workspace.capabilities, self.matmul, self.default(workspace)
        tiles: list[FewTile] = []
        if isinstance(tile, SplitTile):
            shapes = product((1, 2, 4), (2, 4, 8, 16))
            tiles += [SplitTile(height, tile.tokens, warps) for height, warps in shapes if height * warps <= 32]
            if _is_small(workspace, shape.rows, shape.columns):  # prompts come here too
                return tiles
        if capabilities.cpu:
            threads = max(8, capabilities.subgroup_size)
            tiles += [TeamTile(threads, 1, pairs, min(shape.tokens, 8)) for pairs in (1, 2, 4)]
        elif shape.tokens <= 32:
            usual = self._team_tile(0)
            tiles += [replace(usual, team=team, pairs=pairs) for team, pairs in product((16, 32), (1, 2, 4))]
            others = map(self._team_tile, capabilities.other_subgroup_sizes)
            tiles += [replace(other, pairs=pairs) for other, pairs in product(others, (1, 2, 4))]
        if shape.tokens >= 16:
            whole = replace(shape, tokens=max(shape.tokens, 32))
            families = shape.family_choice.candidates(workspace)
            tiles += [each for family in families for each in whole.tiles_of(family, workspace)]
        return tiles


def _is_small(workspace: Workspace, rows: int, columns: int) -> bool:
    is_flat = rows <= _FEW_ROWS_A_CORE * workspace.capabilities.cores and columns >= 1024
    return workspace.fragments is not None and is_flat


def has_few_results(step: Step, rows: int, matrix: Matrix) -> bool:
    """Whether a linear layer is too small for `matmul`'s tiles to fill the GPU.

    For a prompt only the matrix counts, so that a token's sums have the same order in a batch of any size.
    """
    cores, has_fragments = step.workspace.capabilities.cores, step.workspace.fragments is not None
    if _is_small(step.workspace, matrix.rows, matrix.columns):
        return True
    if step.shape.prompts and not step.narrowed:
        return False
    tiles = divide_up(rows, 64) * divide_up(matrix.rows, 64)  # the smallest that `matmul` has
    return rows <= 32 or (has_fragments and tiles < 1.6 * cores)


def few_rows(step: Step, input: Input, matrix: Matrix, epilogue: Epilogue) -> list[Dispatch]:
    problem = Matmul.of(step, input, matrix)
    if problem.tokens == _FUSED_TOKENS and suits_matvec(step):
        fused = step.tile(input.layer, FusedRows(Matvec(problem.formats, matrix.rows, input.groups)))
        if fused:
            return launch_matvec(step, input, [*map(Selection.dense, matrix.parts)], epilogue, fused, _FUSED_TOKENS)
    tile = step.tile(input.layer, FewRows(problem))
    return tile.launch(step, input, problem).in_order(step, matrix, divide_up(problem.tokens, tile.tokens), epilogue)
