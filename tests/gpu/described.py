"""A device of each vendor and generation, with the properties that tell it apart. None has been queried."""

from dataclasses import replace

from vkinfer.gpu.description import Description, Driver, Kind, MatrixShape, Vendor

GIB = 1 << 30
SQUARE = MatrixShape(16, 16, 16)

_FAST_DOT = {"int_dot": True, "int_dot_accelerated": True}

GCN = Description("Radeon RX 580", Vendor.AMD, Driver.RADV, Kind.DISCRETE, subgroup_range=(64, 64), int_dot=True)
RDNA1 = replace(GCN, name="Radeon RX 5700", subgroup_range=(32, 64), can_pin_subgroup_size=True, wavefronts_per_simd=20)
RDNA2 = replace(RDNA1, name="Radeon RX 6800", wavefronts_per_simd=16, matrix_shapes=(SQUARE,), **_FAST_DOT)
RDNA3 = replace(RDNA2, name="Radeon RX 7900 XTX", mixed_dot_accelerated=True)
UNKNOWN_AMD = replace(RDNA2, name="Radeon", subgroup_range=(32, 32))

SKYLAKE = Description(
    "HD Graphics 530",
    Vendor.INTEL,
    Driver.INTEL_MESA,
    Kind.INTEGRATED,
    subgroup_range=(8, 32),
    can_pin_subgroup_size=True,
)
XE1_INTEGRATED = replace(SKYLAKE, name="Arc Graphics", matrix_shapes=(MatrixShape(8, 8, 16),), **_FAST_DOT)
XE1 = replace(XE1_INTEGRATED, name="Arc A770", kind=Kind.DISCRETE, device_id=0x56A0)
DG1 = replace(XE1, name="Iris Xe MAX", device_id=0x4905, matrix_shapes=())
XE2 = replace(XE1, name="Arc B580", device_id=0xE20B, subgroup_range=(16, 32), matrix_shapes=(MatrixShape(8, 16, 16),))

PASCAL = Description("GeForce GTX 1080", Vendor.NVIDIA, Driver.NVIDIA, Kind.DISCRETE, warps_per_core=64, **_FAST_DOT)
TURING = replace(
    PASCAL,
    name="GeForce RTX 2080",
    warps_per_core=32,
    matrix_shapes=(MatrixShape(16, 8, 8), SQUARE, MatrixShape(16, 8, 16)),
)
ADA = replace(TURING, name="GeForce RTX 4090", warps_per_core=48, bf16_shapes=(SQUARE,), cores=128)
ADA = replace(ADA, int8_shapes=(MatrixShape(16, 16, 32),), memory_model=True)

APPLE = Description(
    "Apple M2", Vendor.APPLE, Driver.MOLTENVK, Kind.INTEGRATED, subgroup_range=(4, 32), unpinned_subgroup_size=32
)
INTEL_MAC = replace(APPLE, name="Iris Plus 655", vendor=Vendor.INTEL, subgroup_range=(8, 32))
ADRENO = Description("Adreno X1", Vendor.QUALCOMM, 8, Kind.INTEGRATED, subgroup_range=(64, 128))
LAVAPIPE = Description("llvmpipe", 0x10005, Driver.LAVAPIPE, Kind.CPU, subgroup_range=(8, 8), int_dot=True, cores=2)


def under(driver, device):
    return replace(device, driver=driver)
