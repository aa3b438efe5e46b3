"""What kernels may use on a device: what it offers, less its quirks, its faults and what the user switched off."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field

from vkinfer.errors import VkinferError
from vkinfer.gpu.description import Description, Driver, Kind, MatrixShape, Vendor
from vkinfer.gpu.findings import recall
from vkinfer.gpu.quirks import QUIRKS
from vkinfer.gpu.speed import assumed_speed, recall_speed

SWITCHES = ("coopmat", "subgroups", "int-dot", "fp16", "bf16", "int8-coopmat", "counters", "slices")


@dataclass(frozen=True)
class Capabilities:
    subgroup_size: int
    """Threads that can shuffle among themselves; 1 where subgroups are off."""
    half_shuffles: bool
    fp16: bool
    bf16: bool
    int_dot: bool
    coopmat: MatrixShape | None
    matrix_attention: bool
    overlapping_submissions: bool
    cpu: bool
    cores: int
    shared_memory: int
    max_threads: int
    quirks: tuple[str, ...]
    other_subgroup_sizes: tuple[int, ...] = ()
    """The subgroup sizes that a kernel may ask for in place of the usual `subgroup_size`."""
    most_subgroups: int = 1024
    """The most subgroups in a workgroup."""
    subnormal_halves: bool = True
    """Whether subnormal f16 values survive. Some drivers flush them to zero."""
    int8_coopmat: bool = False
    """Whether cooperative matrices multiply bytes, in the shape that `byte_fragments.slang` has."""
    counters: bool = False
    """Whether kernels may wait for each other by counters. That relies on workgroups starting in the order in which
    they were dispatched, which has been seen only under NVIDIA's driver."""
    slices: bool = True
    """Whether a long stage may be cut, which takes dispatches that begin at another workgroup than the first."""
    native_shuffles: bool = True
    """Whether a shuffle is one instruction. Mesa's driver for Apple's GPUs builds it from eleven."""
    flops: float = field(default=0, repr=False, compare=False)
    """The device's speed of arithmetic, from `Speed`. No kernel depends on it."""

    @property
    def subgroup_sizes(self) -> tuple[int, ...]:
        """Every size that a kernel may ask for, the smallest first. On Intel's GPUs and AMD's, a lane of a smaller
        subgroup has more registers."""
        return tuple(sorted({self.subgroup_size, *self.other_subgroup_sizes}))

    @property
    def narrow_subgroup_size(self) -> int:
        """The size for a kernel that needs many registers: the smallest, or 0 if that is the usual one."""
        return 0 if self.cpu or self.subgroup_sizes[0] == self.subgroup_size else self.subgroup_sizes[0]

    def most_threads(self, subgroup_size: int) -> int:
        """The most threads in a workgroup whose subgroups have this size, which is 0 for the usual one."""
        return min(self.max_threads, self.most_subgroups * subgroup_size) if subgroup_size > 1 else self.max_threads

    @property
    def submission_flops(self) -> float:
        """The work that takes about 40 ms on a GPU, or 0.2 s on a CPU, which has no watchdog and draws no desktop.

        Kernels reach about a quarter of the measured speed, and with matrix hardware all of it or more.
        """
        if self.cpu:
            return 0.2 * self.flops / 4
        return 0.04 * self.flops / (1 if self.matrix_attention else 4)


def capabilities(device: Description, disabled: Collection[str] = (), forced: Collection[str] = ()) -> Capabilities:
    """Works out what kernels may use on a device.

    `disabled` names switches, and `forced` names quirks to apply whatever the device.
    """
    quirks = [quirk for quirk in QUIRKS if quirk.name in forced or quirk.applies(device)]
    off = {name.replace("-", "_") for name in disabled} | {name for quirk in quirks for name in quirk.disables}

    subgroup_size = _subgroup_size(device) if device.subgroup_shuffles and "subgroups" not in off else 1
    pinned = subgroup_size > 1 and device.can_pin_subgroup_size
    offered = [1 << bits for bits in range(2, 8) if device.subgroup_range[0] <= 1 << bits <= device.subgroup_range[1]]
    fp16 = device.fp16 and "fp16" not in off
    shapes = device.matrix_shapes if fp16 and subgroup_size > 1 and "coopmat" not in off else ()
    coopmat = max(shapes, key=lambda s: (s == MatrixShape(16, 16, 16), s.m * s.n * s.k), default=None)
    speed = recall_speed(device) or assumed_speed(device)
    return Capabilities(
        subgroup_size=subgroup_size,
        half_shuffles="half_shuffles" not in off,
        native_shuffles=device.driver != Driver.HONEYKRISP,
        fp16=fp16,
        bf16=coopmat in device.bf16_shapes and "bf16" not in off,
        int_dot=device.int_dot and "int_dot" not in off,
        coopmat=coopmat,
        int8_coopmat=bool(coopmat) and MatrixShape(16, 16, 32) in device.int8_shapes and "int8_coopmat" not in off,
        counters=device.memory_model and device.driver == Driver.NVIDIA and "counters" not in off,
        slices="slices" not in off,
        matrix_attention=coopmat is not None and "matrix_attention" not in off,
        overlapping_submissions="overlapping_submissions" not in off,
        cpu=device.kind == Kind.CPU,
        cores=device.cores or speed.cores,
        flops=speed.flops,
        shared_memory=device.shared_memory,
        max_threads=min(device.max_threads, device.most_subgroups * subgroup_size) if pinned else device.max_threads,
        quirks=tuple(quirk.name for quirk in quirks),
        subnormal_halves="subnormal_halves" not in off,
        other_subgroup_sizes=tuple(size for size in offered if size != subgroup_size) if pinned else (),
        most_subgroups=device.most_subgroups if pinned else 1024,
    )


def configured_capabilities(device: Description, remedies: Collection[str] | None = None) -> Capabilities:
    """`capabilities` under the user's `VKINFER_DISABLE` and `VKINFER_QUIRKS`, and further switches and quirks.

    Unless they are given, those `remedies` are the ones that checking the device has found.
    """
    remedies = recall(device).remedies if remedies is None else remedies
    disabled = [*_names("VKINFER_DISABLE", SWITCHES), *(name for name in remedies if name in SWITCHES)]
    return capabilities(device, disabled, [*_names("VKINFER_QUIRKS", [quirk.name for quirk in QUIRKS]), *remedies])


def as_variables(remedies: Collection[str]) -> str:
    """The environment variables that have the same effect as these remedies."""
    variables = {
        "VKINFER_DISABLE": [name for name in remedies if name in SWITCHES],
        "VKINFER_QUIRKS": [name for name in remedies if name not in SWITCHES],
    }
    return " ".join(f"{variable}={','.join(names)}" for variable, names in variables.items() if names)


def _subgroup_size(device: Description) -> int:
    """The subgroup size that kernels can rely on.

    Kernels compile the size in, so it must be fixed, or pinned, or the one that Vulkan promises full subgroups.

    Metal has the last word under MoltenVK, and only on Apple's own GPUs does it give every kernel the same size.
    """
    smallest, largest = device.subgroup_range
    if smallest == largest or device.can_pin_subgroup_size:
        return min(max(32, smallest), largest)
    if device.driver == Driver.MOLTENVK and device.vendor != Vendor.APPLE:
        return 1
    return device.unpinned_subgroup_size or 1


def _names(variable: str, known: Collection[str]) -> list[str]:
    names = os.environ.get(variable, "").lower().replace(",", " ").split()
    for name in names:
        if name not in known:
            raise VkinferError(f"{variable} names '{name}', which is not one of: {', '.join(known)}.")
    return names
