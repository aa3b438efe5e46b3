"""Running cases on a device under one set of capabilities."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from vkinfer.engine.guard import Closed
from vkinfer.errors import DeviceLost, VkinferError
from vkinfer.gpu.api import OutOfMemory
from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.device import Device
from vkinfer.gpu.kernel import Kernel
from vkinfer.gpu.program import run_once
from vkinfer.measure.check.harness import Case, Expectation, Harness
from vkinfer.ops.fragments import BFLOAT, HALF
from vkinfer.ops.matmul import Family
from vkinfer.ops.staging import HALVES
from vkinfer.progress import Progress

# What each kind of arithmetic loses: f32 rounding, 11-bit and 8-bit operands, activations in 1/127 of a peak, and
# weights in that too.
_LOSSES = {"f32": 1e-5, "f16": 1.5e-3, "bf16": 4e-3, "int8": 1e-2, "int8 blocks": 2e-2}


@dataclass(frozen=True)
class Result:
    variant: str
    """The arithmetic that the device's kernels used, or how its driver failed."""
    error: float
    """The largest relative error of any row."""
    limit: float
    kernels: Sequence[Kernel]
    failure: VkinferError | None = None
    """What the driver raised instead of computing it."""

    @property
    def right(self) -> bool:
        return self.error <= self.limit  # NaN is not


Results = dict[Case, Result]


def measure(description: Description, capabilities: Capabilities, cases: Sequence[Case], progress: Progress) -> Results:
    """A case that the device wouldn't use has no result."""
    expectations: dict[Case, Expectation] = {}
    with closing(Device(description.index, capabilities)) as device:
        try:
            with closing(Harness(device)) as harness:
                expectations = {case: expectation for case in cases if (expectation := case.prepare(harness))}
                return _run_together(device, harness, expectations, progress)
        except VkinferError as failure:
            if isinstance(failure, OutOfMemory | Closed) or device.abandoned:
                raise  # the first two are no kernel's fault, and after a hang each further case would wait as long
            if len(cases) == 1:
                kernels = [kernel for expectation in expectations.values() for kernel in _kernels(expectation)]
                return {cases[0]: Result(str(failure), math.nan, 0, kernels, failure)}
    # The driver refused a kernel or lost the device. Halving finds the cases that make it do so.
    first, second = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    return measure(description, capabilities, first, progress) | measure(description, capabilities, second, progress)


def _run_together(
    device: Device, harness: Harness, expectations: dict[Case, Expectation], progress: Progress
) -> Results:
    device.pipelines.build(
        (kernel for expectation in expectations.values() for kernel in _kernels(expectation)), progress
    )
    if harness.has_weights:
        harness.loader.upload(device, progress)
    results = {}
    for done, (case, expectation) in enumerate(expectations.items()):
        progress("Checking kernels", done, len(expectations))
        try:
            for stages in filter(None, (expectation.earlier, expectation.stages)):
                run_once(device, stages)
        except DeviceLost:
            if not device.abandoned:
                raise
            raise DeviceLost(
                f"{device.description.name} hangs on '{case.family}: {case.name}'. "
                "Please report this, and try again with VKINFER_DISABLE=coopmat,subgroups,int-dot."
            ) from None
        results[case] = _judge(expectation)  # at once, because cases share their scratch buffers
    progress("Checking kernels", len(expectations), len(expectations))
    return results


def _judge(expectation: Expectation) -> Result:
    with np.errstate(all="ignore"):  # a faulty device may give any bits
        distances = np.linalg.norm(expectation.read() - expectation.expected, axis=-1)
        error = float((distances / np.linalg.norm(expectation.expected, axis=-1)).max())
    arithmetic, variant = max(map(_arithmetic, _kernels(expectation)), key=lambda found: (_LOSSES[found[0]], found[1]))
    return Result(
        variant,
        error,
        max(expectation.rounding, expectation.multiplications * _LOSSES[arithmetic]),
        _kernels(expectation),
    )


def _kernels(expectation: Expectation) -> list[Kernel]:
    return [kernel for stage in (*expectation.earlier, *expectation.stages) for kernel in stage.kernels]


def _arithmetic(kernel: Kernel) -> tuple[str, str]:
    """The type in which a kernel multiplies, alone and with the hardware that does it."""
    constants = dict(kernel.constants)
    if kernel.path.stem == Family.INT8:
        return "int8 blocks", "int8 coopmat in registers"
    if "LEFT_ORDER" in constants or "MATRIX_M" in constants:
        element = {HALF: "f16", BFLOAT: "bf16"}[str(constants.get("Element", HALF))]
        return element, f"{element} coopmat" + " in registers" * ("LEFT_ORDER" in constants)
    operand = str(constants.get("Operand"))
    if constants.get("HALF_VALUES") or operand == HALVES.slang_type:
        return "f16", "f16"
    return ("int8", "int-dot") if "Int8" in operand else ("f32", "f32")
