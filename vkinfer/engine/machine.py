"""What can be told before a model is loaded: which devices this machine has, and how a file would fit."""

from dataclasses import dataclass

from vkinfer.engine.plan import Budget, Plan, Survey, plan
from vkinfer.files.gguf import GgufFile
from vkinfer.gpu.capabilities import Capabilities, as_variables, configured_capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.device import find_device
from vkinfer.gpu.findings import recall
from vkinfer.gpu.physical import physical_devices
from vkinfer.gpu.ranking import rank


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
    remedies: str
    """Those that checking the device has found, as the variables that would do the same."""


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
                features=features(capabilities),
                quirks=list(capabilities.quirks),
                remedies=as_variables(recall(device).remedies),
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
    }
    return [name for name, used in in_use.items() if used] + (
        [f"coopmat {shape.m}x{shape.n}x{shape.k}"] if shape else []
    )


def plan_for(
    file: GgufFile, ctx: int | None, device: int | str | None, kv_type: str, max_memory: int | None
) -> tuple[str, Budget, Plan]:
    """The device's name, what it has free, and how loading the file would use that."""
    Survey(file, kv_type)  # the file's faults come before the machine's
    chosen = find_device(device)
    budget = Budget.of(physical_devices()[chosen.index], max_memory)
    return chosen.name, budget, plan(Survey(file, kv_type, chosen.max_allocation), budget, ctx)
