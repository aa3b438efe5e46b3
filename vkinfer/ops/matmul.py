"""Many tokens through a linear layer, by the best of four kernels that the device can run."""

from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import dropwhile, product, starmap
from typing import NamedTuple

from vkinfer.gpu.commands import Dispatch
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.formats import Format
from vkinfer.ops.fragments import BFLOAT, HALF
from vkinfer.ops.matmul_tiles import CoopmatTile, Int8Tile, MatmulTile, PortableTile, RegisterTile
from vkinfer.ops.matvec import SMALL_MATRIX
from vkinfer.ops.staging import FLOAT, GROUP_INT8, HALVES, INT8, Input, Operand, operand_for
from vkinfer.ops.step import Step
from vkinfer.ops.weights import Matrix
from vkinfer.ops.workspace import Workspace


class Family(StrEnum):
    """One of the matmul kernels. All of its tiles add a row's products in the same order, and so give the same bits."""

    INT8 = "matmul_int8"
    REGISTERS = "matmul_registers"
    COOPMAT = "matmul_coopmat"
    PORTABLE = "matmul_portable"


class _Rating(NamedTuple):
    most_bits: int
    """Of a weight. With more, the tile's registers would spill."""
    teraflops: int
    """What it reaches on an H100 with Q4_K weights, when its waves are full."""


_REGISTER_TILES = {
    RegisterTile(1, 4, 4): _Rating(32, 200),
    RegisterTile(2, 4, 4): _Rating(16, 345),
    RegisterTile(3, 4, 4): _Rating(6, 355),
    RegisterTile(2, 4, 8): _Rating(8, 365),
    RegisterTile(2, 8, 8): _Rating(8, 400),
}


@dataclass(frozen=True)
class FamilyChoice:
    """Which kernel multiplies by a matrix. It holds for any number of tokens, so that a row's bits don't vary."""

    rows: int
    columns: int
    formats: tuple[Format, ...]
    """The matrix's formats. This field is last, so that the saved text is never that of a `Matvec`."""

    def default(self, workspace: Workspace) -> Family:
        """The kernel that is fastest on the GPUs that were timed. Only tuning chooses `matmul_int8`.

        The matrix hardware takes 128 columns at a time. For short rows of floats, such as a LoRA's, most of its work
        would be on padding, so they keep their f32.
        """
        if self.columns <= 64 and not any(format.quantized for format in self.formats):
            return Family.PORTABLE
        return self._usual(workspace)[0]

    def candidates(self, workspace: Workspace) -> list[Family]:
        return self._usual(workspace) + [Family.INT8] * (self._is_coarse and workspace.byte_fragments)

    @staticmethod
    def _usual(workspace: Workspace) -> list[Family]:
        has_matrices = CoopmatTile(64, 32, 2).fits(workspace.capabilities)
        return [Family.REGISTERS] * bool(workspace.fragments) + [Family.COOPMAT] * has_matrices + [Family.PORTABLE]

    @property
    def _is_coarse(self) -> bool:
        """Whether the weights' own rounding is so much larger than that of `matmul_int8` that it hides it.

        That takes 4 bits or fewer. A matrix of such queries and keys may have values of up to 6.
        """
        bits = [format.bits for format in self.formats]
        return min(bits) <= 4 and max(bits) <= 6


@dataclass(frozen=True)
class Matmul:
    formats: tuple[Format, ...]
    operand: Operand
    rows: int
    columns: int
    tokens: int
    matrices: int = 1
    """How many matrices there are: one, or the experts, each with about `tokens` tokens."""

    @staticmethod
    def of(step: Step, input: Input, matrix: Matrix) -> "Matmul":
        formats = tuple(part.format for part in matrix.parts)
        operand = operand_for(formats, step.workspace.capabilities)
        return Matmul(formats, operand, matrix.rows, matrix.columns, input.rows.count)

    @property
    def bits(self) -> int:
        return max(format.bits for format in self.formats)

    def element(self, workspace: Workspace) -> str:
        return BFLOAT if all(format.name == "BF16" for format in self.formats) and workspace.bfloat_matrices else HALF

    def tiled_operand(self, workspace: Workspace) -> Operand:
        """The arithmetic of the kernels that have no matrix hardware. `operand` is that of a mat-vec."""
        if self.operand == INT8:
            return GROUP_INT8
        return HALVES if workspace.paired_halves and all(format.quantized for format in self.formats) else FLOAT

    @property
    def family_choice(self) -> FamilyChoice:
        return FamilyChoice(self.rows, self.columns, self.formats)

    def family(self, workspace: Workspace) -> Family:
        return workspace.choice(self.family_choice)

    def default(self, workspace: Workspace) -> MatmulTile:
        capabilities, family = workspace.capabilities, self.family(workspace)
        if family == Family.INT8:
            return self._int8_tile(capabilities.cores)
        if family == Family.REGISTERS:
            return self._register_tile(capabilities.cores)
        if not capabilities.cpu:
            return self.fallbacks(workspace)[0]
        if family == Family.COOPMAT and capabilities.coopmat:
            return CoopmatTile(4 * capabilities.coopmat.m, 2 * capabilities.coopmat.n, 1)
        if self.rows * self.columns <= SMALL_MATRIX:
            return PortableTile(2 * max(8, capabilities.subgroup_size), 4, 1, 4, 1)
        return PortableTile(8 * capabilities.subgroup_size if capabilities.subgroup_size > 8 else 64, 16, 4, 16, 1)

    def fallbacks(self, workspace: Workspace) -> list[MatmulTile]:
        """The tiles to try while registers spill.

        They go from the largest that gives every core a workgroup, down to the one that needs fewest registers. Without
        matrix hardware a smaller tile is nearly as fast, so there the first must also keep the cores evenly busy.
        """
        if (family := self.family(workspace)) in (Family.INT8, Family.REGISTERS):
            return []
        tiles = self._coopmat_tiles(workspace) if family == Family.COOPMAT else self._portable_tiles(workspace)
        tiles = [tile for tile in tiles if tile.tokens <= max(self.tokens, 32) and self._fits(tile, workspace)]
        cores = workspace.capabilities.cores

        def is_uneven(tile: MatmulTile) -> bool:
            """Whether the cores would be idle for over a quarter of the time, waiting for those with one more."""
            return family == Family.PORTABLE and self._workgroups(tile) < 0.75 * round_up(self._workgroups(tile), cores)

        filling = [tile for tile in tiles if self._workgroups(tile) >= cores]
        return list(dropwhile(is_uneven, filling)) or filling or tiles[-2:]

    def _coopmat_tiles(self, workspace: Workspace) -> list[MatmulTile]:
        """The tiles for `matmul_coopmat`.

        A lane has at most 64 sums, or 32 in Intel's narrow subgroups, where Mesa keeps two copies of each.
        """
        narrow = workspace.capabilities.narrow_subgroup_size
        lanes, most = narrow or workspace.capabilities.subgroup_size, 32 if narrow else 64
        sizes = [(128, 128, most), (128, 64, 32), (64, 64, 32), (128, 32, 16), (64, 32, 16), (64, 32, 8)]
        return [CoopmatTile(rows, tokens, rows * tokens // sums // lanes, narrow) for rows, tokens, sums in sizes]

    def _portable_tiles(self, workspace: Workspace) -> list[MatmulTile]:
        """The tiles for `matmul_portable`.

        Int8 takes the least shared memory, so it has room for a larger tile and for two groups in a step.
        """
        int8, narrow = self.operand == INT8, workspace.capabilities.narrow_subgroup_size
        sizes = [(128, 128, 2, 8)] * int8 + [(128, 64, 2, 8), (64, 64, 2, 8), (64, 32, 2, 8), (64, 32, 1, 8)]
        return [PortableTile(*size, 1 + int8, narrow) for size in sizes]

    def _fits(self, tile: MatmulTile, workspace: Workspace) -> bool:
        if isinstance(tile, PortableTile):
            return tile.fits(workspace.capabilities, self.tiled_operand(workspace))
        return isinstance(tile, Int8Tile | RegisterTile) or tile.fits(workspace.capabilities)

    def _int8_tile(self, cores: int) -> Int8Tile:
        if self.tokens <= 32:
            return Int8Tile(1, 2, 2) if self.matrices == 1 else Int8Tile(2, 2, 4)
        return Int8Tile(2, 4, 4) if self._workgroups(Int8Tile(2, 4, 4)) >= 1.8 * cores else Int8Tile(1, 4, 4)

    def _register_tile(self, cores: int) -> RegisterTile:
        bits = self.bits
        if self.tokens <= 32:
            return RegisterTile(1, 2, 2) if self.matrices == 1 else RegisterTile(2 if bits <= 16 else 1, 2, 4)
        tiles = [tile for tile, rating in _REGISTER_TILES.items() if bits <= rating.most_bits]
        if self.matrices > 1:  # experts leave wide tiles part empty, and have short rows that suit tall ones
            return max((tile for tile in tiles if tile.row_warps == 4), key=lambda tile: tile.rows)
        if any(format.has_codebook for format in self.formats):  # these were never timed with eight warps
            tiles = [tile for tile in tiles if tile.row_warps == 4]

        def seconds(tile: RegisterTile) -> float:
            """A tile's relative time. A core runs eight warps, and a last wave takes as long as a full one."""
            per_core = 8 // tile.row_warps
            waves: float = divide_up(workgroups := self._workgroups(tile), per_core * cores)
            if per_core == 2 and workgroups <= cores and bits <= 8:  # with a core to itself, it decodes sooner
                waves = 0.7
            return waves * per_core * tile.rows * tile.tokens / _REGISTER_TILES[tile].teraflops

        return min((tile for tile in tiles if tile.tokens <= max(self.tokens, 64)), key=seconds)

    def _workgroups(self, tile: MatmulTile) -> int:
        return self.matrices * divide_up(self.rows, tile.rows) * divide_up(self.tokens, tile.tokens)

    def candidates(self, workspace: Workspace) -> list[MatmulTile]:
        return self.tiles_of(self.family(workspace), workspace)

    def tiles_of(self, family: Family, workspace: Workspace) -> list[MatmulTile]:
        tiles: list[MatmulTile]
        subgroup_sizes = (0, *workspace.capabilities.other_subgroup_sizes)
        match family:
            case Family.INT8:
                tiles = list(starmap(Int8Tile, [(1, 2, 2), (2, 2, 4), (1, 4, 4), (2, 4, 4), (2, 4, 8)]))
            case Family.REGISTERS:
                tiles = [*starmap(RegisterTile, [(1, 2, 2), (1, 2, 4), (2, 2, 4), (3, 2, 4)]), *_REGISTER_TILES]
            case Family.COOPMAT:
                shapes = [(64, 32, 4), (128, 32, 4), (64, 64, 2), (64, 64, 4), (128, 64, 4), (128, 64, 8)]
                shapes += [(128, 128, 4), (128, 128, 8), (128, 128, 16)]
                tiles = [CoopmatTile(*shape, size) for shape, size in product(shapes, subgroup_sizes)]
                tiles += self._coopmat_tiles(workspace)
            case Family.PORTABLE:
                sizes = [(64, 32, 1, 8), (64, 32, 2, 8), (64, 64, 2, 8), (128, 64, 2, 16), (128, 128, 4, 8)]
                portable = [PortableTile(*size, step) for size, step in product(sizes, (1, 2, 4))]
                tiles = [*portable, *self._portable_tiles(workspace)]
                tiles += [replace(t, subgroup_size=size) for t in portable if t.step == 2 for size in subgroup_sizes]
        suited = (tile for tile in tiles if min(self.tokens // 8, 128) <= tile.tokens <= self.tokens)
        return [tile for tile in dict.fromkeys(suited) if self._fits(tile, workspace)]


def matmul(step: Step, input: Input, matrix: Matrix, epilogue: Epilogue) -> list[Dispatch]:
    problem = Matmul.of(step, input, matrix)
    tile = step.tile(input.layer, problem)
    return tile.launch(step, input, problem).in_order(step, matrix, divide_up(problem.tokens, tile.tokens), epilogue)
