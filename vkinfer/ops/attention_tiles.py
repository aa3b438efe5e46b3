"""Which attention kernel a device gets, and how that kernel divides its work."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import product, starmap
from typing import Any, TypeVar

from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.description import Kind, MatrixShape, Vendor
from vkinfer.gpu.kernel import Constant, Kernel, kernel
from vkinfer.ops.arithmetic import divide_up, power_of_two_from, round_up
from vkinfer.ops.batch import PAGE
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.fragments import WARP
from vkinfer.ops.kv_cache import Heads
from vkinfer.ops.workspace import Workspace

_MOST_SHALLOW_SPLITS = 32  # each then has one matrix of keys at most


@dataclass(frozen=True)
class ScalarTile:
    """The constants of `attention_scalar.slang`, in the form that suits NVIDIA's GPUs."""

    threads: int
    lanes: int
    queries: int
    sets: int = 1
    splits: int = 1
    """How many workgroups divide a lone row's keys. A batch of several rows lists its own splits."""
    ahead: bool = False

    # These are fields in `ScalarVariant`.
    halves = strided = rolled = False
    subgroup_size = 0

    @property
    def size(self) -> int:
        return self.sets * self.queries

    def varied(self, **fields: Any) -> "ScalarVariant":
        return ScalarVariant(**asdict(self) | fields)

    def parts(self, dims: int) -> int:
        return 1

    def splits_of(self, rows: int) -> int:
        """How many workgroups divide the keys of each of so many rows. With 1, a deep batch lists its own splits."""
        return self.splits if rows == 1 else 1

    def fits(self, dims: int, capabilities: Capabilities) -> bool:
        subgroup = self.subgroup_size or capabilities.subgroup_size
        parts, shuffles = self.threads // self._near(capabilities), self.lanes <= subgroup
        shared = (parts * self.size * (dims + 4) * 4 if parts > 1 else 0) + (0 if shuffles else 40 * self.threads)
        whole = subgroup <= self.threads <= capabilities.most_threads(subgroup)
        return whole and self.queries <= self.lanes and shared <= capabilities.shared_memory

    def kernel(self, workspace: Workspace, constants: dict[str, Constant]) -> Kernel:
        in_one_page = 4 * self.threads <= PAGE * self.lanes * self.sets  # a turn of keys
        gathers = constants.get("BLOCK") and constants["BY_ROW"]  # as single rows do in sparse attention
        return kernel(
            "attention_scalar",
            self.subgroup_size,
            **constants,
            THREADS=self.threads,
            LANES=self.lanes,
            QUERIES=self.queries,
            SETS=self.sets,
            NEAR=self._near(workspace.capabilities),
            AHEAD=self.ahead,
            ROLLED=self.rolled and in_one_page and not self.halves,
            STRIDED=self.strided and in_one_page and not gathers,
            HALF_VALUES=self.halves,
        )

    def _near(self, capabilities: Capabilities) -> int:
        return min(max(self.subgroup_size or capabilities.subgroup_size, self.lanes * self.sets), self.threads)


@dataclass(frozen=True)
class ScalarVariant(ScalarTile):
    """A tile of scalar attention with the choices that suit GPUs other than NVIDIA's.

    It is a class apart, so that saved tiles still match.
    """

    halves: bool = False
    """Whether it is the f16 variant."""
    strided: bool = False
    rolled: bool = False
    subgroup_size: int = 0


@dataclass(frozen=True)
class FragmentTile:
    """The constants of `attention_registers.slang`."""

    warps: int
    keys: int
    value_dims: int

    @property
    def size(self) -> int:
        return 16 * self.warps

    def parts(self, dims: int) -> int:
        """Workgroups that divide the dimensions of a head's values among them."""
        return divide_up(dims, self.value_dims)

    def fits(self, dims: int, capabilities: Capabilities) -> bool:
        return 2 * self.keys * (dims + self.value_dims + 16) <= capabilities.shared_memory

    def kernel(self, workspace: Workspace, constants: dict[str, Constant]) -> Kernel:
        sizes = {"THREADS": WARP * self.warps, "KEYS": self.keys, "VALUE_DIMS": self.value_dims}
        return kernel("attention_registers", **constants, **(workspace.fragments or {}), **sizes)


@dataclass(frozen=True)
class CoopmatAttentionTile:
    """The constants of `attention_coopmat.slang`."""

    matrix: MatrixShape
    subgroups: int
    keys: int
    value_dims: int
    holds_queries: bool
    subgroup_size: int

    @property
    def size(self) -> int:
        return self.matrix.m * self.subgroups

    def parts(self, dims: int) -> int:
        return divide_up(dims, self.value_dims)

    def fits(self, dims: int, capabilities: Capabilities) -> bool:
        matrix, keys, threads = self.matrix, self.keys, self.subgroups * self.subgroup_size
        shared = keys * (2 * dims + 16) + self.value_dims * (2 * keys + 16) + self.size * (4 * keys + 16)
        multiples = [
            (self.subgroup_size, matrix.m),
            (keys * matrix.m, self.subgroup_size * matrix.k),  # each thread's run of keys is whole matrices
            (PAGE, keys),
            (keys, matrix.n),
            (self.value_dims, matrix.n),
            (dims, matrix.k),
            (matrix.k, 8),
        ]
        whole = all(size % part == 0 for size, part in multiples)
        return (
            whole and threads <= capabilities.most_threads(self.subgroup_size) and shared <= capabilities.shared_memory
        )

    def kernel(self, workspace: Workspace, constants: dict[str, Constant]) -> Kernel:
        return kernel(
            "attention_coopmat",
            self.subgroup_size,
            **constants,
            THREADS=self.subgroups * self.subgroup_size,
            MATRIX_M=self.matrix.m,
            MATRIX_N=self.matrix.n,
            MATRIX_K=self.matrix.k,
            KEYS=self.keys,
            VALUE_DIMS=self.value_dims,
            HOLDS_QUERIES=self.holds_queries,
        )


@dataclass(frozen=True)
class LatentTile:
    """The constants of `attention_latent.slang`."""

    matrix: MatrixShape
    subgroups: int
    height: int
    subgroup_size: int
    splits: int = 1
    """How many workgroups divide each row's keys, however many rows there are."""

    @property
    def size(self) -> int:
        return self.matrix.m * self.height

    def parts(self, dims: int) -> int:
        return 1

    def splits_of(self, rows: int) -> int:
        return self.splits

    def suits(self, dims: int, latent: int, capabilities: Capabilities) -> bool:
        keys, threads = self.matrix.k, self.subgroups * self.subgroup_size
        sliced = round_up(latent, self.subgroups * keys)
        shared = keys * (2 * max(dims, sliced) + 16) + self.size * (4 * self.subgroups * keys + 2 * keys + 60)
        whole = keys % self.matrix.n == keys % 8 == dims % keys == PAGE % keys == self.matrix.n % 8 == 0
        has_work = dims <= sliced + self.subgroups * keys and self.size * keys // 4 <= threads
        fits = threads <= capabilities.most_threads(self.subgroup_size) and shared <= capabilities.shared_memory
        return whole and has_work and fits

    def kernel(self, workspace: Workspace, constants: dict[str, Constant]) -> Kernel:
        shape = {"MATRIX_M": self.matrix.m, "MATRIX_N": self.matrix.n, "MATRIX_K": self.matrix.k}
        threads = self.subgroups * self.subgroup_size
        return kernel("attention_latent", self.subgroup_size, **constants, **shape, THREADS=threads, HEIGHT=self.height)


RowTile = ScalarTile | LatentTile
"""The tiles whose kernels can take single rows, as well as prompts."""
AttentionTile = RowTile | FragmentTile | CoopmatAttentionTile
AnyTile = TypeVar("AnyTile", bound=ScalarTile | FragmentTile | CoopmatAttentionTile)


@dataclass(frozen=True)
class Attention:
    """The shape of one attention dispatch, which decides its tile."""

    heads: Heads
    format: KvFormat
    tokens: int
    deep: bool
    sequences: int = 1
    """How many sequences decode side by side."""

    @property
    def dims(self) -> int:
        return self.format.dims(self.heads.size)

    def default(self, workspace: Workspace) -> AttentionTile:
        """The tile to use until tuning finds a better one.

        It is the same for a prompt of any size, so that a token's result doesn't depend on how much was cached.
        """
        in_registers = [tile for tile in self._in_registers(workspace, [8]) if tile.keys * self.dims <= 8192]
        on_matrices = [] if workspace.capabilities.cpu else self.on_matrices(workspace)  # a CPU only emulates them
        matrix_tiles: list[AttentionTile] = [*in_registers, *on_matrices]
        return matrix_tiles[0] if matrix_tiles else self.scalar(workspace)

    def candidates(self, workspace: Workspace) -> list[AttentionTile]:
        capabilities, scalar = workspace.capabilities, self.scalar(workspace)
        on_matrices = self.on_matrices(workspace)
        if capabilities.cpu:
            return [self.default(workspace), *on_matrices[:1]]
        others = [replace(tile, holds_queries=not tile.holds_queries) for tile in on_matrices[:1]]
        if in_registers := self._in_registers(workspace, [4, 8]):
            return [*in_registers, *on_matrices[:1]]

        lanes = [count for count in (scalar.lanes * 2, scalar.lanes, scalar.lanes // 2) if 4 <= count <= 32]
        if self.tokens > 1:
            sizes = product((128, 256), lanes, sorted({scalar.queries, 4, 8}))
            tiles = [replace(scalar, threads=t, lanes=n, queries=q, sets=t // n) for t, n, q in sizes]
        else:
            splits = {divide_up(scalar.splits, 2), scalar.splits, 2 * scalar.splits} if self.deep else {1}
            queries = {scalar.queries} if self.deep else {1, scalar.queries}
            grid = product((128, 256, 512), lanes, sorted(queries), sorted(splits))
            tiles = [replace(scalar, threads=t, lanes=n, queries=q, splits=s) for t, n, q, s in grid]
        choices = product((False, self.can_weigh_halves(capabilities)), (0, *capabilities.other_subgroup_sizes))
        variants = [scalar.varied(halves=halves, strided=True, subgroup_size=size) for halves, size in choices]
        return [*on_matrices[:4], *others, *self._fitting([*tiles, *variants], workspace)]

    def fallbacks(self, workspace: Workspace) -> list[AttentionTile]:
        """The tiles to try in turn while registers spill. A prompt has none, since its bits mustn't vary."""
        tile = self.default(workspace)
        if self.tokens > 1 or not isinstance(tile, ScalarTile):
            return [tile]
        fewer = [replace(tile, queries=queries) for queries in (4, 2, 1) if queries <= tile.queries]
        leanest = fewer[-1].varied(halves=False, strided=True, rolled=True, ahead=False)
        return [*self._fitting([*fewer, leanest], workspace)]

    def can_weigh_halves(self, capabilities: Capabilities) -> bool:
        """Whether the f16 variant may be used. The values of any cache but f16 may be too large for halves."""
        return capabilities.fp16 and capabilities.subnormal_halves and self.format.narrow_float == "Half"

    def _may_use_matrices(self, capabilities: Capabilities) -> bool:
        return self.tokens > 1 and capabilities.matrix_attention and self._in_halves

    @property
    def _in_halves(self) -> bool:
        return self.format.narrow_float != "BFloat"  # halves can't hold what bf16 can

    def _value_dims(self, most: int) -> int:
        return round_up(divide_up(self.dims, divide_up(self.dims, most)), 16)

    def _in_registers(self, workspace: Workspace, warps: list[int]) -> list[FragmentTile]:
        if not (self._may_use_matrices(workspace.capabilities) and workspace.fragments):
            return []
        return self._fitting(starmap(FragmentTile, product(warps, (64, 32, 16), [self._value_dims(128)])), workspace)

    def on_matrices(self, workspace: Workspace) -> list[CoopmatAttentionTile]:
        """The tiles for cooperative matrices of any order, the best first."""
        capabilities = workspace.capabilities
        if capabilities.coopmat is None or not self._may_use_matrices(capabilities):
            return []
        subgroup = capabilities.narrow_subgroup_size or capabilities.subgroup_size
        # AMD gives a thread 256 registers, and Intel half as many. The sums take one for every two dimensions, and
        # held queries up to as many again.
        intel = _vendor(workspace) == Vendor.INTEL
        value_dims, holds_queries = self._value_dims(64 if intel else 128), self.dims <= 128 and not intel
        counts = [1] if capabilities.cpu else [size // capabilities.coopmat.m for size in (128, 64, 32)]
        tiles = [
            CoopmatAttentionTile(capabilities.coopmat, count, keys, value_dims, holds_queries, subgroup)
            for keys, count in product((8, 16) if capabilities.cpu else (32, 64, 16), counts)
        ]
        return self._fitting(tiles, workspace)

    def scalar(self, workspace: Workspace) -> ScalarTile:
        """The best tile without matrices."""
        tiles = self._scalar_sizes(workspace)
        if workspace.device.description.kind != Kind.CPU and _vendor(workspace) != Vendor.NVIDIA:
            tiles = [self._varied(tile, workspace) for tile in tiles]
        return self._fitting(tiles, workspace)[0]

    def _varied(self, tile: ScalarTile, workspace: Workspace) -> ScalarVariant:
        if (vendor := _vendor(workspace)) != Vendor.INTEL:
            ahead = tile.ahead and vendor == Vendor.AMD  # Apple's threads don't have the registers
            return tile.varied(strided=True, halves=self.can_weigh_halves(workspace.capabilities), ahead=ahead)
        # Intel's compiler spends an instruction on each half, as on a float, and has few registers to spare.
        rolled = tile.queries > 2 or _pieces(self.dims, tile.lanes) > 1
        subgroup = workspace.capabilities.narrow_subgroup_size
        return tile.varied(strided=True, rolled=rolled, ahead=False, subgroup_size=subgroup)

    def _scalar_sizes(self, workspace: Workspace) -> list[ScalarTile]:
        """The sizes of tile for scalar attention, the best first. The later ones take less shared memory."""
        capabilities, dims = workspace.capabilities, self.dims
        # A head stays within one subgroup, unless its threads would then have more octets than their registers hold.
        lanes = max(min(head_lanes(dims), capabilities.narrow_subgroup_size or 32), head_lanes(dims // 2))
        most_queries = self._most_queries(lanes, workspace)
        sharing = self.heads.count // self.heads.kv_count
        queries = min(power_of_two_from(sharing), lanes, most_queries)
        if capabilities.cpu:
            threads = max(8, capabilities.subgroup_size)
            lanes = min(lanes, threads)
            if self.tokens > 1:
                return [ScalarTile(threads, lanes, min(lanes, 4) if dims <= 128 else 1, threads // lanes)]
            return [ScalarTile(threads, lanes, queries, splits=16 if self.deep else 1)]
        if self.tokens > 1:
            return [ScalarTile(size, lanes, min(lanes, most_queries), size // lanes) for size in (128, 64, 32)]
        sizes = (256, 128, 64, 32)
        if not self.deep:
            if self.sequences * self.heads.count >= 2 * capabilities.cores:  # the cores are full
                return [ScalarTile(size, lanes, min(queries, 2), ahead=True) for size in sizes[1:]]
            return [ScalarTile(size, lanes, 1, ahead=True) for size in sizes]
        splits = divide_up(2 * capabilities.cores, self.heads.kv_count * divide_up(sharing, queries))
        return [ScalarTile(size, lanes, queries, splits=splits) for size in sizes]

    def _most_queries(self, lanes: int, workspace: Workspace) -> int:
        """Each octet of a query takes 16 registers. Four fit in a thread, but only two on GPUs such as Apple's."""
        roomy = workspace.capabilities.cpu or _vendor(workspace) in (Vendor.NVIDIA, Vendor.AMD, Vendor.INTEL)
        return max((4 if roomy else 2) // power_of_two_from(_pieces(self.dims, lanes)), 1)

    def _fitting(self, tiles: Iterable[AnyTile], workspace: Workspace) -> list[AnyTile]:
        return [tile for tile in dict.fromkeys(tiles) if tile.fits(self.dims, workspace.capabilities)]


class LatentAttention(Attention):
    """The shape of one dispatch of latent attention.

    Prompts and single rows read the same queries, so either both use matrices, whatever their tiles, or neither does.
    """

    def default(self, workspace: Workspace) -> AttentionTile:
        tiles = [] if workspace.capabilities.cpu else self.in_slices(workspace)  # a CPU only emulates matrices
        return tiles[0] if tiles else self.scalar(workspace)

    def candidates(self, workspace: Workspace) -> list[AttentionTile]:
        if isinstance(self.default(workspace), ScalarTile):
            return super().candidates(workspace)
        tiles = self.in_slices(workspace)
        return [*dict.fromkeys([*tiles, *(replace(tiles[0], splits=divide_up(tiles[0].splits, by)) for by in (2, 4))])]

    def in_slices(self, workspace: Workspace) -> list[LatentTile]:
        """The tiles for cooperative matrices, the best first."""
        capabilities = workspace.capabilities
        if capabilities.coopmat is None or not (capabilities.matrix_attention and self._in_halves):
            return []
        # In eight subgroups, a latent of 512 takes 52 registers for each matrix of queries, and 72 on RDNA3. NVIDIA and
        # AMD give a thread 256, and Intel half as many.
        vendor = _vendor(workspace)
        subgroups, tallest = (32, 1) if vendor == Vendor.INTEL else (8, 3 if vendor == Vendor.NVIDIA else 2)
        subgroup = capabilities.narrow_subgroup_size or capabilities.subgroup_size
        tiles = [LatentTile(capabilities.coopmat, subgroups, height, subgroup) for height in range(tallest, 0, -1)]
        tiles = [tile for tile in tiles if tile.suits(self.dims, self.heads.value_size, capabilities)]
        if self.tokens > 1:
            return tiles
        tiles.sort(key=lambda tile: (divide_up(self.heads.count, tile.size), tile.height))
        return [replace(tile, splits=self._splits(tile, capabilities)) for tile in tiles]

    def _splits(self, tile: LatentTile, capabilities: Capabilities) -> int:
        """A workgroup for each core. Many deep rows may differ much in length, so there the batch lists its splits."""
        splits = capabilities.cores // (self.sequences * divide_up(self.heads.count, tile.size))
        if not self.deep:
            return max(min(splits, _MOST_SHALLOW_SPLITS), 1)
        return splits if splits >= (8 if self.sequences > 1 else 1) else 1

    def _most_queries(self, lanes: int, workspace: Workspace) -> int:
        """Values take no registers of their own, which on the roomiest GPUs leaves enough for a second query."""
        roomy = _vendor(workspace) in (Vendor.NVIDIA, Vendor.AMD)
        return max(super()._most_queries(lanes, workspace), 2 if roomy else 1)

    def _varied(self, tile: ScalarTile, workspace: Workspace) -> ScalarVariant:
        if _vendor(workspace) in (Vendor.AMD, Vendor.INTEL):
            return super()._varied(tile, workspace)
        return tile.varied(strided=True, rolled=True, ahead=False)  # four whole keys overflow Apple's registers

    def _may_use_matrices(self, capabilities: Capabilities) -> bool:
        return False  # the kernels for ordinary heads would compute each score several times


def head_lanes(dims: int) -> int:
    """How many threads share a head: one for each octet, which is eight of its dimensions."""
    return min(power_of_two_from(dims // 8), 32)


def _pieces(dims: int, lanes: int) -> int:
    """How many octets of a head each of its threads has."""
    return divide_up(dims // 8, lanes)


def _vendor(workspace: Workspace) -> int:
    return workspace.device.description.vendor
