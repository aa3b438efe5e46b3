"""The expert cache's part of the memory plan: which layers' experts live on the host, and what is left for slots."""

import math
from dataclasses import dataclass
from itertools import accumulate

from vkinfer.engine.survey import Survey
from vkinfer.gpu.memory import padded_size
from vkinfer.ops.expert_slots import slot_bytes

# A cache that holds three quarters of its experts seldom misses, so caching more layers would only take host memory.
_HOSTED_A_MISSING_BYTE = 4
_HOST_SHARE = 3 / 4  # of the host's memory, unless more is needed to run at all


@dataclass(frozen=True)
class CachePlan:
    layers: int
    """How many layers have their experts on the host: the first that have any."""
    bytes: int
    """The size of the scratch memory, in which the slots lie."""
    slots: int
    """About how many of a layer's `experts` fit in that."""
    experts: int

    @staticmethod
    def of(survey: Survey, hosted: int, size: int) -> "CachePlan":
        mixtures = survey.mixtures[: _totals(survey).index(hosted) + 1]
        experts = max(matrices[0].count for matrices in mixtures)
        slots = min(size // sum(map(slot_bytes, mixtures)), experts)
        return CachePlan(len(mixtures), size, slots, experts)

    def __str__(self) -> str:
        return f"{self.slots} of the {self.experts} experts in each of {self.layers} layer{'s' * (self.layers > 1)}"


def cached_bytes(survey: Survey, missing: int, host: int | None) -> int:
    """How many bytes of experts to keep on the host and cache, where the device is `missing` so many.

    They are those of whole layers. It is 0 if none are missing, or if the `host` has no room for that.
    """
    enough = [total for total in _totals(survey) if 0 < missing <= total and (host is None or total <= host)]
    wanted = min(_HOSTED_A_MISSING_BYTE * missing, math.inf if host is None else _HOST_SHARE * host)
    return max((total for total in enough if total <= wanted), default=min(enough, default=0))


def _totals(survey: Survey) -> list[int]:
    """The bytes of experts up to the end of each layer."""
    sizes = (sum(padded_size(part.size) for each in matrices for part in each.parts) for matrices in survey.mixtures)
    return list(accumulate(sizes))
