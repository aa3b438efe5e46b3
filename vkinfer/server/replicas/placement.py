"""Which Vulkan device a replica uses. Ray assigns GPUs through CUDA_VISIBLE_DEVICES, which Vulkan ignores."""

import shutil
import subprocess
from collections.abc import Sequence

from vkinfer.errors import VkinferError
from vkinfer.gpu.description import Description, Kind, Vendor
from vkinfer.gpu.ranking import choose

SHARING = "To let replicas share a GPU, name it with --device, and give each its part with --max-memory."


def place(devices: Sequence[Description], assigned: str | None, neighbours: int) -> Description:
    """The device for a replica that Ray has `assigned` the GPU with this number or UUID.

    Ray can't see every GPU that Vulkan can. If it has assigned none, the replicas of a machine take its GPUs in turn,
    and `neighbours` is how many come before this one.
    """
    best = choose(devices, None)
    if best.kind == Kind.CPU and assigned is None:
        return best
    # This leaves out an integrated GPU beside discrete ones, and a second driver for the same cards.
    gpus = [each for each in devices if each.usable and (each.kind, each.driver) == (best.kind, best.driver)]
    if assigned is None:
        if neighbours >= len(gpus):
            raise VkinferError(f"A machine has more replicas than GPUs, of which it has {len(gpus)}. {SHARING}")
        return gpus[neighbours]
    if best.vendor == Vendor.NVIDIA and not assigned.startswith("GPU-"):
        assigned = _nvidia_uuid(assigned) or assigned
    for number, gpu in enumerate(gpus):
        if assigned == str(number) or assigned.removeprefix("GPU-").replace("-", "") == gpu.uuid.hex():
            return gpu
    raise VkinferError(
        f"Ray has given a replica the GPU {assigned}, which Vulkan doesn't list. "
        "Run `vkinfer devices` on each machine, and install the Vulkan driver where it is missing."
    )


def _nvidia_uuid(number: str) -> str:
    """Ray numbers NVIDIA's GPUs as nvidia-smi does, and Vulkan may list them in another order."""
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", f"--id={number}", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode else result.stdout.strip()
