"""The whole check, which replaces all that was known of a device."""

from vkinfer.gpu.capabilities import configured_capabilities
from vkinfer.gpu.device import find_device
from vkinfer.gpu.findings import recall, remember
from vkinfer.measure.check import (
    feed_forward,
    latents,
    layers,
    multiplications,
    pictures,
    pooling,
    rotations,
    sequences,
    sparse,
    state_spaces,
    streams,
)
from vkinfer.measure.check.diagnosis import Diagnosis
from vkinfer.measure.check.probes import PROBES
from vkinfer.measure.speed import ensure_speed
from vkinfer.progress import Progress, silent

_KINDS = (
    multiplications,
    feed_forward,
    sequences,
    latents,
    state_spaces,
    streams,
    sparse,
    layers,
    rotations,
    pooling,
    pictures,
)
CASES = (*PROBES, *(case for kind in _KINDS for case in kind.CASES))


def check_device(wanted: int | str | None, progress: Progress = silent) -> Diagnosis:
    device = find_device(wanted)
    ensure_speed(device)
    # A remedy that the user's own switches make idle can't be put to the test, so it stays.
    afresh = configured_capabilities(device, [])
    kept = [name for name in recall(device).remedies if configured_capabilities(device, [name]) == afresh]
    diagnosis = Diagnosis(device, kept, progress)
    diagnosis.examine(PROBES)  # a fault here would break most kernels, and is far cheaper to mend on these few
    if diagnosis.wrong:
        remember(device, diagnosis.findings)  # now, in case the rest hangs or is interrupted
    diagnosis.examine(CASES)
    remember(device, diagnosis.findings)
    return diagnosis
