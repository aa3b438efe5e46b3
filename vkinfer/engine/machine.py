"""The devices that this machine has, and what vkinfer would use on each."""

from dataclasses import dataclass

from vkinfer.gpu.capabilities import Capabilities, as_variables, configured_capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.findings import recall
from vkinfer.gpu.physical import physical_devices
from vkinfer.gpu.ranking import rank
from vkinfer.gpu.speed import Speed, recall_speed


@dataclass(frozen=True)
class DeviceSummary:
    index: int
    name: str
    kind: str
    driver: str
    memory: int
    speed: Speed | None
    """The device's measured speed, or None until it has been timed."""
    usable: bool
    default: bool
    features: list[str]
    """The optional capabilities in use, by the names that `VKINFER_DISABLE` takes."""
    quirks: list[str]
    remedies: str
    """The remedies that checking the device has found, as the variables that would do the same."""
    wrong: list[str]
    """The cases that checking the device has found wrong, with no remedy."""


def list_devices() -> list[DeviceSummary]:
    return summarize([physical.description for physical in physical_devices()])


def summarize(devices: list[Description]) -> list[DeviceSummary]:
    best, summaries = rank(devices)[:1], []
    for device in devices:
        capabilities, findings = configured_capabilities(device), recall(device)
        major, minor = device.api_version
        summaries.append(
            DeviceSummary(
                index=device.index,
                name=device.name,
                kind=device.kind.name.lower(),
                driver=f"{device.driver_name} (Vulkan {major}.{minor})".strip(),
                memory=device.memory,
                speed=recall_speed(device),
                usable=device.usable,
                default=device in best,
                features=features(capabilities),
                quirks=list(capabilities.quirks),
                remedies=as_variables(findings.remedies),
                wrong=sorted(set(findings.wrong.values())),
            )
        )
    return summaries


def features(capabilities: Capabilities) -> list[str]:
    shape = capabilities.coopmat
    in_use = {
        f"subgroups of {capabilities.subgroup_size}": capabilities.subgroup_size > 1,
        "fp16": capabilities.fp16,
        "bf16": capabilities.bf16,
        "int-dot": capabilities.int_dot,
        "int8-coopmat": capabilities.int8_coopmat,
    }
    return [name for name, used in in_use.items() if used] + (
        [f"coopmat {shape.m}x{shape.n}x{shape.k}"] if shape else []
    )
