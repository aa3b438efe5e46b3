"""Which of the machine's devices to use."""

from collections.abc import Sequence

from vkinfer.errors import VkinferError
from vkinfer.gpu.description import Description, Driver, Kind

# Kind comes before memory, because an integrated GPU reports the system's RAM as its own.
_KINDS = (Kind.DISCRETE, Kind.INTEGRATED, Kind.VIRTUAL, Kind.OTHER, Kind.CPU)

# One GPU can appear under several drivers. Those not listed here are the first choice for their hardware.
_SECOND_CHOICES: dict[int, int] = {
    Driver.AMD_OPEN_SOURCE: 1,
    Driver.AMD_PROPRIETARY: 2,
    Driver.INTEL_WINDOWS: 1,
    Driver.NVK: 1,
    Driver.DOZEN: 3,
}


def rank(devices: Sequence[Description]) -> list[Description]:
    """The usable devices, best first. A GPU's other drivers come after every GPU's best one."""

    def demotion(device: Description) -> int:
        """How far down the order a device's driver puts it.

        Dozen only translates to another driver, so it comes last whether or not its UUID is that driver's.
        """
        place = _SECOND_CHOICES.get(device.driver, 0)
        has_rival = any(other.uuid == device.uuid and _SECOND_CHOICES.get(other.driver, 0) < place for other in usable)
        return place if has_rival or device.driver == Driver.DOZEN else 0

    usable = [device for device in devices if device.usable]
    return sorted(usable, key=lambda d: (d.kind == Kind.CPU, demotion(d), _KINDS.index(d.kind), -d.memory, d.index))


def choose(devices: Sequence[Description], wanted: int | str | None) -> Description:
    """The best device, or the best one that has this index or this text in its name."""
    name = "" if wanted is None else str(wanted).strip().casefold()
    for device in rank(devices):
        if name == str(device.index) or (name in device.name.casefold() and not _is_index(name, devices)):
            return device
    if len(_items(devices, wanted)) > 1:
        raise VkinferError(
            f"'{wanted}' names several devices, and this takes one. Only a model that generates text can be split, "
            "and not by check, tune or kernels, or in a server that has several models."
        )
    known = "; ".join(f"{d.index}: {d.name}" + ("" if d.usable else " (too old)") for d in devices)
    what = "No device" if wanted is None else f"No device '{wanted}' that"
    raise VkinferError(f"{what} has Vulkan 1.2 with buffer device addresses. The devices are {known}.")


def choose_several(devices: Sequence[Description], wanted: int | str | None) -> list[Description]:
    """The device for each item of a list with commas. One may come several times."""
    items = _items(devices, wanted)
    if len(items) > 1 and not all(str(item).strip() for item in items):
        raise VkinferError(f"'{wanted}' is not a list of devices, such as 0,1. Remove the spare comma.")
    return [choose(devices, item) for item in items]


def _items(devices: Sequence[Description], wanted: int | str | None) -> Sequence[int | str | None]:
    """Splits the text at its commas, unless it is part of a device's name, which may have some."""
    if not isinstance(wanted, str) or any(wanted.strip().casefold() in device.name.casefold() for device in devices):
        return [wanted]
    return wanted.split(",")


def _is_index(name: str, devices: Sequence[Description]) -> bool:
    """Whether the text is a device's index. A short number is, but '4090' is part of a name."""
    return name.isdecimal() and len(name) <= max(2, len(str(len(devices))))
