"""Finding the cases that a device gets wrong, and the mildest switches and quirks that mend them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from vkinfer.gpu.capabilities import Capabilities, configured_capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.findings import EVERY_KERNEL, Findings
from vkinfer.measure.check.blame import blame
from vkinfer.measure.check.harness import Case
from vkinfer.measure.check.measure import Results, measure
from vkinfer.measure.check.probes import PROBES
from vkinfer.progress import Progress

REMEDIES = (
    "counters",
    "slices",
    "amd-windows-f16-shuffle",
    "bf16",
    "turing-coopmat-attention",
    "intel-dg1-overlap",
    "int8-coopmat",
    "int-dot",
    "coopmat",
    "fp16",
    "flushed-f16-subnormals",
    "subgroups",
)
"""From the one that gives up least. Every other quirk does what one of these does."""


class Diagnosis:
    def __init__(self, device: Description, remedies: Sequence[str], progress: Progress) -> None:
        self.device, self._progress = device, progress
        self.remedies = list(remedies)
        self.results: Results = {}
        """Under the remedies."""
        self.faults: Results = {}
        """The first wrong result of each case that had one."""

    @property
    def capabilities(self) -> Capabilities:
        return configured_capabilities(self.device, self.remedies)

    @property
    def wrong(self) -> list[Case]:
        return [case for case, result in self.results.items() if not result.right]

    @property
    def findings(self) -> Findings:
        """What there is to remember. The probes test what all kernels share, so one that is wrong condemns them all."""
        if probes := [case for case in self.wrong if case in PROBES]:
            return Findings(self.remedies, [], {EVERY_KERNEL: f"probe: {probes[0].name}"})
        wrong = {f"{case.family}: {case.name}": self.results[case].kernels for case in self.wrong}
        right = {kernel for result in self.results.values() if result.right for kernel in result.kernels}
        return Findings(self.remedies, [repr(self.capabilities)], blame(wrong, right))

    def examine(self, cases: Sequence[Case]) -> None:
        """A remedy changes the kernels of cases that were right, so all of them run again after one is found."""
        while True:
            self.results = measure(self.device, self.capabilities, cases, self._progress)
            self.faults = {case: self.results[case] for case in self.wrong} | self.faults
            if not (found := self._search(self.wrong)):
                return
            self.remedies += found

    def _search(self, wrong: Sequence[Case]) -> list[str]:
        @cache  # many remedies change nothing on a given device
        def wrong_under(capabilities: Capabilities) -> int:
            if capabilities == _effect(self.capabilities):
                return len(wrong)
            results = measure(self.device, capabilities, wrong, self._progress)
            return sum(not result.right for result in results.values())

        return mildest(lambda more: wrong_under(_effect(configured_capabilities(self.device, [*self.remedies, *more]))))


def mildest(count_wrong: Callable[[Sequence[str]], int]) -> list[str]:
    """The remedies that leave the fewest cases wrong, and no spare one.

    They are piled up rather than tried one by one, because the kernel that one falls back on may need another.
    """
    best: list[str] = []
    for end in range(1, len(REMEDIES) + 1):
        if count_wrong(best) == 0:
            break
        if count_wrong(REMEDIES[:end]) < count_wrong(best):
            best = list(REMEDIES[:end])
    for remedy in best[::-1]:
        others = [name for name in best if name != remedy]
        if count_wrong(others) <= count_wrong(best):
            best = others
    return best


def _effect(capabilities: Capabilities) -> Capabilities:
    """Without the names of quirks, which no kernel sees."""
    return replace(capabilities, quirks=())
