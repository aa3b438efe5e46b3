"""Finding out whether a device's cooperative matrices have the order of elements that our fragments need."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.commands import Dispatch, Out, Stage
from vkinfer.gpu.description import MatrixShape
from vkinfer.gpu.device import Device
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Arena
from vkinfer.gpu.program import run_once
from vkinfer.gpu.transfer import download

WARP = 32
HALF, BFLOAT = "HalfElement", "BFloatElement"
"""The types of `elements.slang`."""
_USES = ("LEFT_ORDER", "RIGHT_ORDER", "SUM_ORDER")


def probe_fragments(device: Device, element: str) -> dict[str, int] | None:
    """Runs the probe, and returns the constants of `fragments.slang`, or None if this device can't use that module."""
    if device.capabilities.coopmat != MatrixShape(16, 16, 16) or device.capabilities.subgroup_size != WARP:
        return None
    with closing(Arena(device)) as arena:
        elements = arena.allocate(len(_USES) * WARP * 8 * 4)
        probe = Dispatch(kernel("probe_fragments", THREADS=WARP, Element=element), (1,), [Out(elements)])
        held = download(device, elements, [Stage("probe", [probe])]).view(np.float32).reshape(len(_USES), WARP, 8)
    orders = {use: order for use, seen in zip(_USES, held, strict=True) if (order := pair_order(seen)) is not None}
    return orders if len(orders) == len(_USES) else None


def probe_bytes(device: Device) -> bool:
    """Whether `byte_fragments.slang` multiplies rightly on this device."""
    operands = np.arange(2 * 16 * 32).reshape(2, 16, 32) ** 3 % 251 - 125  # as good as random
    with closing(Arena(device, host=True)) as arena:
        given, products = arena.allocate(operands.size), arena.allocate(4 * 16 * 16)
        given.view(np.int8)[:] = operands.ravel()
        run_once(
            device, [Stage("probe", [Dispatch(kernel("probe_bytes", THREADS=WARP), (1,), [given, Out(products)])])]
        )
        return np.array_equal(products.view(np.int32), np.ravel(operands[0] @ operands[1].T))


def pair_order(held: NDArray[np.float32]) -> int | None:
    """Works out the order in which a lane holds its pairs of elements, or None if it is of no use.

    `held[lane]` are the elements of a lane, each as line * 16 + place.
    """
    lanes = np.arange(WARP)[:, None]
    order = 0
    for pair in range(4):
        expected = (lanes // 4 + pair // 2 * 8) * 16 + lanes % 4 * 2 + pair % 2 * 8 + np.arange(2)
        found = [slot for slot in range(4) if np.array_equal(held[:, 2 * slot : 2 * slot + 2], expected)]
        if not found:
            return None
        order |= found[0] << 4 * pair
    return order
