"""The tiles of the four kernels that take many tokens through a linear layer, and the constants that each gives."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.commands import Argument, Dispatch
from vkinfer.gpu.description import MatrixShape
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.formats import GROUP, Format
from vkinfer.ops.fragments import WARP
from vkinfer.ops.staging import Input, Operand
from vkinfer.ops.step import Step
from vkinfer.ops.weights import Matrix

if TYPE_CHECKING:
    from vkinfer.ops.matmul import Matmul


@dataclass(frozen=True)
class Launch:
    """A kernel that computes `rows` outputs for a tile of tokens in each workgroup, and the input staged for it."""

    shader: str
    rows: int
    columns: int
    staged: tuple[Buffer, Buffer]
    constants: dict[str, Constant]
    subgroup_size: int = 0
    operand: Operand | None = None

    def dispatch(
        self, format: Format, rows: int, tiles: int, tiling: str, arguments: tuple[Argument, ...], epilogue: Epilogue
    ) -> Dispatch:
        """The dispatch of this kernel. `tiling` is a type of `matmul.slang`, and `arguments` are its own."""
        types = {"Weights": format.name, "Tiling": tiling, "Epilogue": epilogue.slang_type}
        if self.operand:
            types["Operand"] = self.operand.for_weights(format)
        return Dispatch(
            kernel(self.shader, self.subgroup_size, ROWS=rows, COLUMNS=self.columns, **types, **self.constants),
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

    def launch(self, step: Step, input: Input, problem: "Matmul") -> Launch:
        constants: dict[str, Constant] = {
            **(step.workspace.fragments or {}),
            **self._schedule(problem.bits, step.workspace.capabilities),
            "THREADS": WARP * self.row_warps * self.token_warps,
            "ROW_FRAGMENTS": self.row_fragments,
            "TOKEN_FRAGMENTS": self.token_fragments,
            "ROW_WARPS": self.row_warps,
            "Element": problem.element(step.workspace),
        }
        staged = input.stage_halves(step, problem.element(step.workspace), self.tokens, fragment_order=True)
        return Launch("matmul_registers", self.rows, problem.columns, staged, constants)

    def _schedule(self, bits: int, capabilities: Capabilities) -> dict[str, Constant]:
        """When the kernel loads what, so that its registers and shared memory just suffice."""
        sums = 8 * self.row_fragments * self.token_fragments
        if sums >= 128:
            return {"PASSES": 2, "AHEAD": 1, "STORE_AT": 1, "WEIGHTS_AT": 3}
        if self.row_fragments == 2 and bits <= 8 and 512 * self.tokens < capabilities.shared_memory:
            return {"PASSES": 4, "AHEAD": 1, "STORE_AT": 1, "WEIGHTS_AT": 0}
        ahead = 2 if sums + 4 * self.row_fragments * bits <= 128 else 1
        return {"PASSES": 2, "AHEAD": ahead, "STORE_AT": 0, "WEIGHTS_AT": 0}


@dataclass(frozen=True)
class Int8Tile:
    """The constants of `matmul_int8.slang`."""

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

    def launch(self, step: Step, input: Input, problem: "Matmul") -> Launch:
        constants: dict[str, Constant] = {
            "THREADS": WARP * self.row_warps * self.token_warps,
            "ROW_FRAGMENTS": self.row_fragments,
            "TOKEN_FRAGMENTS": self.token_fragments,
            "ROW_WARPS": self.row_warps,
            "SCALES": max(format.scales for format in problem.formats),
        }
        return Launch("matmul_int8", self.rows, problem.columns, input.stage_bytes(step, self.tokens), constants)


@dataclass(frozen=True)
class CoopmatTile:
    """The constants of `matmul_coopmat.slang`."""

    rows: int
    tokens: int
    subgroups: int
    subgroup_size: int = 0

    def row_subgroups(self, shape: MatrixShape) -> int | None:
        """How many subgroups divide the tile's rows, such that each has whole matrices and loads the fewest.

        It is None if no number does.
        """
        splits = [
            (self.rows // count + self.tokens * count // self.subgroups, -count)
            for count in range(1, self.subgroups + 1)
            if self.subgroups % count == 0
            and self.rows % (count * shape.m) == 0
            and self.tokens % (self.subgroups // count * shape.n) == 0
        ]
        return -min(splits)[1] if splits else None

    def threads(self, capabilities: Capabilities) -> int:
        return self.subgroups * (self.subgroup_size or capabilities.subgroup_size)

    def fits(self, capabilities: Capabilities) -> bool:
        shape = capabilities.coopmat
        if shape is None or GROUP % shape.k or not self.row_subgroups(shape):
            return False
        shared_memory = max(16 * (9 * self.rows + 5 * self.tokens), 4 * self.subgroups * shape.m * shape.n)
        threads = capabilities.most_threads(self.subgroup_size)
        return shared_memory <= capabilities.shared_memory and self.threads(capabilities) <= threads

    def launch(self, step: Step, input: Input, problem: "Matmul") -> Launch:
        capabilities = step.workspace.capabilities
        assert capabilities.coopmat is not None
        narrow = bool(capabilities.narrow_subgroup_size)  # as on Intel's GPUs
        constants: dict[str, Constant] = {
            "THREADS": self.threads(capabilities),
            "MATRIX_M": capabilities.coopmat.m,
            "MATRIX_N": capabilities.coopmat.n,
            "MATRIX_K": capabilities.coopmat.k,
            "TILE_ROWS": self.rows,
            "TILE_TOKENS": self.tokens,
            "WEIGHTS_AHEAD": not narrow,
            "TURN": 4 if narrow else 2,
            "DECODES_FLOATS": narrow and all(format.quantized for format in problem.formats),
            "ROW_SUBGROUPS": self.row_subgroups(capabilities.coopmat) or 1,
            "Element": problem.element(step.workspace),
        }
        staged = input.stage_halves(step, problem.element(step.workspace), 1, fragment_order=False)
        return Launch("matmul_coopmat", self.rows, problem.columns, staged, constants, self.subgroup_size)


@dataclass(frozen=True)
class PortableTile:
    """The constants of `matmul_portable.slang`."""

    rows: int
    tokens: int
    thread_pairs: int
    thread_tokens: int
    step: int
    subgroup_size: int = 0

    @property
    def threads(self) -> int:
        return self.rows // (2 * self.thread_pairs) * self.tokens // self.thread_tokens

    def fits(self, capabilities: Capabilities, operand: Operand) -> bool:
        shared_memory = self.step * operand.pieces * (self.rows + self.tokens + 1) * 16
        threads = capabilities.most_threads(self.subgroup_size)
        whole_subgroups = self.threads % (self.subgroup_size or capabilities.subgroup_size) == 0
        return shared_memory <= capabilities.shared_memory and self.threads <= threads and whole_subgroups

    def launch(self, step: Step, input: Input, problem: "Matmul") -> Launch:
        operand = problem.tiled_operand(step.workspace)
        constants: dict[str, Constant] = {
            "THREADS": self.threads,
            "PIECES": operand.pieces,
            "TILE_ROWS": self.rows,
            "PAIRS": self.thread_pairs,
            "TOKENS": self.thread_tokens,
            "STEP": self.step,
            "AHEAD": not step.workspace.capabilities.narrow_subgroup_size,
        }
        staged = input.stage_operands(step, operand)
        return Launch("matmul_portable", self.rows, problem.columns, staged, constants, self.subgroup_size, operand)


MatmulTile = Int8Tile | RegisterTile | CoopmatTile | PortableTile
