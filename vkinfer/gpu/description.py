"""What a driver says about a device: plain data, so that tests can describe hardware that they don't have."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto


class Vendor(IntEnum):
    AMD = 0x1002
    APPLE = 0x106B
    INTEL = 0x8086
    NVIDIA = 0x10DE
    QUALCOMM = 0x5143


class Driver(IntEnum):
    """The drivers that vkinfer tells apart, by their values of `VkDriverId`."""

    AMD_PROPRIETARY = 1
    AMD_OPEN_SOURCE = 2
    RADV = 3
    NVIDIA = 4
    INTEL_WINDOWS = 5
    INTEL_MESA = 6
    LAVAPIPE = 13
    MOLTENVK = 14
    DOZEN = 23
    NVK = 24
    HONEYKRISP = 26


class Kind(IntEnum):
    """The kind of a device, such as discrete or integrated: `VkPhysicalDeviceType`."""

    OTHER = 0
    INTEGRATED = 1
    DISCRETE = 2
    VIRTUAL = 3
    CPU = 4


class GpuGeneration(Enum):
    UNKNOWN = auto()
    GCN = auto()
    RDNA1 = auto()
    RDNA2 = auto()
    RDNA3_OR_LATER = auto()
    XE1 = auto()
    XE2_OR_LATER = auto()
    BEFORE_TURING = auto()
    TURING = auto()
    AFTER_TURING = auto()


@dataclass(frozen=True)
class MatrixShape:
    """A cooperative multiplication: [m, k] times [k, n], with sums of 32 bits."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Description:
    name: str
    vendor: int
    driver: int
    kind: Kind
    index: int = 0
    """Its place in the loader's list, and its number for `--device`."""
    device_id: int = 0
    uuid: bytes = b""
    driver_name: str = ""
    driver_version: int = 0
    api_version: tuple[int, int] = (1, 3)
    device_addresses: bool = True
    memory_model: bool = False
    """Whether it has Vulkan's memory model, in which one workgroup's stores can be made visible to another."""
    memory: int = 0
    max_allocation: int = 1 << 30
    shared_memory: int = 32768
    max_threads: int = 1024
    most_subgroups: int = 1024
    """The most subgroups in a workgroup whose subgroup size is pinned."""
    timestamp_nanoseconds: float = 1.0
    tells_statistics: bool = False
    """Whether the driver reports on the code that it compiles."""

    subgroup_range: tuple[int, int] = (32, 32)
    can_pin_subgroup_size: bool = False
    unpinned_subgroup_size: int = 0
    """The size that a kernel gets if it asks only for full subgroups; 0 where it can't ask for those."""
    subgroup_shuffles: bool = True
    fp16: bool = True
    subnormal_widths: tuple[int, ...] = ()
    """The widths of float to name, to have the driver keep subnormal halves; none where it can't be told to."""
    int_dot: bool = False
    int_dot_accelerated: bool = False
    mixed_dot_accelerated: bool = False
    matrix_shapes: tuple[MatrixShape, ...] = ()
    bf16_shapes: tuple[MatrixShape, ...] = ()
    int8_shapes: tuple[MatrixShape, ...] = ()

    cores: int = 0
    """Streaming multiprocessors, compute units or CPU cores; 0 where the driver doesn't say."""
    warps_per_core: int = 0
    wavefronts_per_simd: int = 0

    @property
    def identity(self) -> str:
        """Names this device under this driver, in the keys of what is kept on disk."""
        return f"{self.uuid.hex()} {self.name} {self.driver_name} {self.driver_version}"

    @property
    def usable(self) -> bool:
        return self.api_version >= (1, 2) and self.device_addresses

    @property
    def shares_host_memory(self) -> bool:
        return self.kind in (Kind.INTEGRATED, Kind.CPU)

    @property
    def is_for_data_centres(self) -> bool:
        """Whether it is one of NVIDIA's GPUs with stacked memory, from the A100 on. Only those hold 64 warps a core."""
        return self.generation == GpuGeneration.AFTER_TURING and self.warps_per_core == 64

    @property
    def generation(self) -> GpuGeneration:
        """The GPU's generation.

        Vulkan has no such property, so it is told from the ones that changed between generations.
        """
        match self.vendor, self.subgroup_range:
            case Vendor.AMD, (64, 64):
                return GpuGeneration.GCN
            case Vendor.AMD, (32, 64) if self.wavefronts_per_simd == 20:
                return GpuGeneration.RDNA1
            case Vendor.AMD, (32, 64):
                return GpuGeneration.RDNA3_OR_LATER if self.mixed_dot_accelerated else GpuGeneration.RDNA2
            case Vendor.INTEL, (16, _):
                return GpuGeneration.XE2_OR_LATER
            case Vendor.INTEL, (8, _) if self.int_dot_accelerated:
                return GpuGeneration.XE1
            case Vendor.NVIDIA, _ if not self.matrix_shapes:
                return GpuGeneration.BEFORE_TURING
            case Vendor.NVIDIA, _:
                return GpuGeneration.TURING if self.warps_per_core == 32 else GpuGeneration.AFTER_TURING
        return GpuGeneration.UNKNOWN
