"""What can be told before a model is loaded: which devices this machine has, and whether a file would run."""

from dataclasses import dataclass
from typing import Any

from vkinfer.arch import architecture_of
from vkinfer.arch.source import Source
from vkinfer.files.gguf import GgufFile, require_language_model
from vkinfer.gpu.capabilities import Capabilities, configured_capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.physical import physical_devices
from vkinfer.gpu.ranking import rank
from vkinfer.ops.formats import KV_FORMATS


@dataclass(frozen=True)
class DeviceSummary:
    index: int
    name: str
    kind: str
    driver: str
    memory: int
    usable: bool
    default: bool
    features: list[str]
    """The optional capabilities in use, by the names that `VKINFER_DISABLE` takes."""
    quirks: list[str]


def list_devices() -> list[DeviceSummary]:
    return summarize([physical.description for physical in physical_devices()])


def summarize(devices: list[Description]) -> list[DeviceSummary]:
    best, summaries = rank(devices)[:1], []
    for device in devices:
        capabilities = configured_capabilities(device)
        major, minor = device.api_version
        summaries.append(
            DeviceSummary(
                index=device.index,
                name=device.name,
                kind=device.kind.name.lower(),
                driver=f"{device.driver_name} (Vulkan {major}.{minor})".strip(),
                memory=device.memory,
                usable=device.usable,
                default=device in best,
                features=_features(capabilities),
                quirks=list(capabilities.quirks),
            )
        )
    return summaries


def _features(capabilities: Capabilities) -> list[str]:
    shape = capabilities.coopmat
    in_use = {
        f"subgroups of {capabilities.subgroup_size}": capabilities.subgroup_size > 1,
        "fp16": capabilities.fp16,
        "bf16": capabilities.bf16,
        "int-dot": capabilities.int_dot,
    }
    return [name for name, used in in_use.items() if used] + (
        [f"coopmat {shape.m}x{shape.n}x{shape.k}"] if shape else []
    )


def kv_bytes_per_token(file: GgufFile) -> dict[str, int]:
    """For each KV type. It takes no device, and raises the error that loading the file would if it can't be run."""
    require_language_model(file)
    nowhere: Any = _Nowhere()
    layers = architecture_of(file)(Source(file, nowhere)).layer_heads
    return {name: sum(heads.bytes_per_position(format) for heads in layers) for name, format in KV_FORMATS.items()}


class _Nowhere:
    """In a `WeightLoader`'s place, it lets an architecture check a file's shapes and types, and places nothing."""

    def _ignore(self, *weights: object) -> None:
        return None

    stacked = interleaved = array = _ignore
