"""What checking a device has shown. It is kept in the cache, for that device under that driver."""

import json
from dataclasses import asdict, dataclass, field

from vkinfer.gpu import cache
from vkinfer.gpu.description import Description


@dataclass(frozen=True)
class Findings:
    remedies: list[str] = field(default_factory=list)
    """The switches and quirks without which a kernel was wrong."""
    probed: list[str] = field(default_factory=list)
    """The sets of capabilities that passed the quick probe. One that the user narrowed says nothing of the others."""


def recall(device: Description) -> Findings:
    return Findings(**json.loads(cache.read("findings", _key(device)) or "{}"))


def remember(device: Description, findings: Findings) -> None:
    cache.write("findings", _key(device), json.dumps(asdict(findings)).encode())


def _key(device: Description) -> str:
    return f"{device.uuid.hex()} {device.name} {device.driver_name} {device.driver_version}"
