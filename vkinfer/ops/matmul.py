"""Many tokens through a linear layer, by the best of three kernels that the device can run."""

from dataclasses import dataclass
from itertools import product, starmap

from vkinfer.gpu.commands import Argument, Dispatch
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.formats import Format
from vkinfer.ops.fragments import BFLOAT, HALF, WARP
from vkinfer.ops.matvec import SMALL_MATRIX
from vkinfer.ops.staging import INT8, Input, Operand, operand_for
from vkinfer.ops.step import Step
from vkinfer.ops.weights import Matrix
from vkinfer.ops.workspace import Workspace


@dataclass(frozen=True)
class Plan:
    """A kernel that computes `rows` outputs for a tile of tokens in each workgroup, and the input staged for it."""

    shader: str
    rows: int
    columns: int
    staged: tuple[Buffer, Buffer]
    constants: dict[str, Constant]

    def dispatch(
        self, format: Format, rows: int, tiles: int, tiling: str, arguments: tuple[Argument, ...], epilogue: Epilogue
    ) -> Dispatch:
        """`tiling` is a type of `matmul.slang`, and `arguments` are its own."""
        types = {"Weights": format.name, "Tiling": tiling, "Epilogue": epilogue.slang_type}
        return Dispatch(
            kernel(self.shader, ROWS=rows, COLUMNS=self.columns, **types, **self.constants),
            (tiles, divide_up(rows, self.rows)),  # neighbours share weights, through L2
            (*self.staged, *arguments, *epilogue.arguments),
        )

    def in_order(self, step: Step, matrix: Matrix, tiles: int, epilogue: Epilogue) -> list[Dispatch]:
        return [
            self.dispatch(part.format, part.rows, tiles, "InOrder", (step.batch, part.buffer, part.first), epilogue)
            for part in matrix.parts
        ]


@dataclass(frozen=True)
class RegisterTile:
    """The constants of `matmul_registers.slang`."""

    row_fragments: int
    token_fragments: int
    row_warps: int
    token_warps: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.row_fragments * self.row_warps

    @property
    def tokens(self) -> int:
        return 16 * self.token_fragments * self.token_warps

    def plan(self, step: Step, input: Input, problem: "Matmul") -> Plan:
        registers = self.row_fragments * (8 * self.token_fragments + 4 * problem.bits)  # for the sums and the weights
        constants: dict[str, Constant] = {
            **(step.workspace.fragments or {}),
            "AHEAD": 2 if registers <= 128 else 1,
            "THREADS": WARP * self.row_warps * self.token_warps,
            "ROW_FRAGMENTS": self.row_fragments,
            "TOKEN_FRAGMENTS": self.token_fragments,
            "ROW_WARPS": self.row_warps,
            "Element": problem.element(step.workspace),
        }
        staged = input.stage_halves(step, problem.element(step.workspace), self.tokens, fragment_order=True)
        return Plan("matmul_registers", self.rows, problem.columns, staged, constants)


@dataclass(frozen=True)
class CoopmatTile:
    """The constants of `matmul_coopmat.slang`."""

    rows: int
    tokens: int
    subgroups: int

    def plan(self, step: Step, input: Input, problem: "Matmul") -> Plan:
        capabilities = step.workspace.capabilities
        assert capabilities.coopmat is not None
        constants: dict[str, Constant] = {
            "THREADS": self.subgroups * capabilities.subgroup_size,
            "MATRIX_M": capabilities.coopmat.m,
            "MATRIX_N": capabilities.coopmat.n,
            "MATRIX_K": capabilities.coopmat.k,
            "TILE_ROWS": self.rows,
            "TILE_TOKENS": self.tokens,
            "Element": problem.element(step.workspace),
        }
        staged = input.stage_halves(step, problem.element(step.workspace), 1, fragment_order=False)
        return Plan("matmul_coopmat", self.rows, problem.columns, staged, constants)


@dataclass(frozen=True)
class PortableTile:
    """The constants of `matmul_portable.slang`."""

    rows: int
    tokens: int
    thread_pairs: int
    thread_tokens: int
    step: int

    def shared_memory(self, operand: Operand) -> int:
        return self.step * operand.pieces * (self.rows + self.tokens + 1) * 16

    def plan(self, step: Step, input: Input, problem: "Matmul") -> Plan:
        operand = problem.operand
        constants: dict[str, Constant] = {
            "THREADS": self.rows // (2 * self.thread_pairs) * self.tokens // self.thread_tokens,
            "Operand": operand.slang_type,
            "PIECES": operand.pieces,
            "TILE_ROWS": self.rows,
            "PAIRS": self.thread_pairs,
            "TOKENS": self.thread_tokens,
            "STEP": self.step,
        }
        return Plan("matmul_portable", self.rows, problem.columns, input.stage_operands(step, operand), constants)


MatmulTile = RegisterTile | CoopmatTile | PortableTile


@dataclass(frozen=True)
class Matmul:
    formats: tuple[Format, ...]
    operand: Operand
    rows: int
    columns: int
    tokens: int
    matrices: int = 1
    """Experts, each with about `tokens` tokens."""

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

    def default(self, workspace: Workspace) -> MatmulTile:
        capabilities = workspace.capabilities
        if workspace.fragments:
            return self._register_tile(capabilities.cores)
        if capabilities.cpu:
            if capabilities.coopmat:
                return CoopmatTile(4 * capabilities.coopmat.m, 2 * capabilities.coopmat.n, 1)
            if self.rows * self.columns <= SMALL_MATRIX:
                return PortableTile(2 * max(8, capabilities.subgroup_size), 4, 1, 4, 1)
            return PortableTile(8 * capabilities.subgroup_size if capabilities.subgroup_size > 8 else 64, 16, 4, 16, 1)
        if capabilities.coopmat:
            return CoopmatTile(128, min(self.tokens, 64), 4)
        return PortableTile(64, min(self.tokens, 64), 2, 8, 2 if self.operand == INT8 else 1)

    def _register_tile(self, cores: int) -> RegisterTile:
        bits = self.bits
        if self.tokens <= 32:
            return RegisterTile(1, 2, 2) if self.matrices == 1 else RegisterTile(2 if bits <= 16 else 1, 2, 4)
        heights = (1, 2, 3) if bits <= 6 else (1, 2) if bits <= 16 else (1,)  # as many rows as registers hold

        def cost(tile: RegisterTile) -> float:
            """A core runs two workgroups at a time, and a last wave takes as long as a full one."""
            return divide_up(self._workgroups(tile), 2 * cores) * (tile.row_fragments + 0.4)

        return min((RegisterTile(height, 4, 4) for height in heights), key=cost)

    def _workgroups(self, tile: MatmulTile) -> int:
        return self.matrices * divide_up(self.rows, tile.rows) * divide_up(self.tokens, tile.tokens)

    def candidates(self, workspace: Workspace) -> list[MatmulTile]:
        tiles: list[MatmulTile]
        match self.default(workspace):
            case RegisterTile():
                shapes = [
                    (1, 2, 2),
                    (1, 2, 4),
                    (2, 2, 4),
                    (3, 2, 4),
                    (1, 4, 4),
                    (2, 4, 4),
                    (3, 4, 4),
                    (2, 4, 8),
                    (2, 8, 8),
                ]
                tiles = list(starmap(RegisterTile, shapes))
            case CoopmatTile():
                tiles = list(starmap(CoopmatTile, [(64, 32, 4), (128, 32, 4), (64, 64, 2), (64, 64, 4), (128, 64, 4)]))
            case PortableTile():
                sizes = [(64, 32, 1, 8), (64, 32, 2, 8), (64, 64, 2, 8), (128, 64, 2, 16), (128, 128, 4, 8)]
                portable = [PortableTile(*size, step) for size, step in product(sizes, (1, 2, 4))]
                tiles = [t for t in portable if t.shared_memory(self.operand) <= workspace.capabilities.shared_memory]
        return [tile for tile in tiles if self.tokens // 8 <= tile.tokens <= self.tokens]


def matmul(step: Step, input: Input, matrix: Matrix, epilogue: Epilogue) -> list[Dispatch]:
    problem = Matmul.of(step, input, matrix)
    tile = step.tile(input.layer, problem)
    return tile.plan(step, input, problem).in_order(step, matrix, divide_up(problem.tokens, tile.tokens), epilogue)
