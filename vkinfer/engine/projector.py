"""Choosing a model's projector, and planning the memory that its tower needs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vkinfer.engine.picture_prompts import NO_PROJECTOR
from vkinfer.engine.plan import Appetite, Budget, Plan
from vkinfer.engine.settings import LoadSettings
from vkinfer.engine.steps import PREFILL_ROWS, at_least
from vkinfer.engine.survey import nowhere
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, read_gguf
from vkinfer.files.projectors import download_projector, projectors_on_disk
from vkinfer.gpu.description import Description
from vkinfer.gpu.memory import Buffer, padded_size
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.batch import PAGE
from vkinfer.ops.formats import GROUP
from vkinfer.ops.weights import Use, WeightLoader
from vkinfer.progress import Progress

if TYPE_CHECKING:
    from vkinfer.arch.vision.tower import Tower

_TOKENS = (4096, 2048, 1024)  # the most that a view may have; attention's time grows with their square
_SHARE = 16  # a tower's work takes at most this part of a GPU's memory, unless the fewest tokens need more


@dataclass(frozen=True)
class Projector:
    """A projector that is known to suit a model.

    Making one builds the tower with no memory, which raises whatever loading a bad file would.
    """

    file: GgufFile
    model: GgufFile
    most_tokens: int
    """The most that a view may have."""
    weights: int
    scratch: int
    """A bound on the bytes that encoding the largest view takes."""
    whole_pictures: bool
    layers: int
    """How many of the model's first layers have embeddings added to their results."""

    @classmethod
    def of(cls, file: GgufFile, model: GgufFile, memory: int) -> "Projector":
        """`memory` is all that the GPU has, and not what is free, so that a picture's tokens are always the same."""
        for tokens in _TOKENS:
            projector = cls._survey(file, model, tokens)
            if projector.scratch <= memory // _SHARE or projector.most_tokens <= _TOKENS[-1]:
                break
        return projector

    @property
    def bytes(self) -> int:
        return self.weights + self.scratch

    def terms(self, budget: Budget, appetite: Appetite) -> tuple[Budget, Appetite]:
        """What is left for the model's own plan, and the steps that the model then needs."""
        if self.bytes >= budget.device:
            raise VkinferError(
                f"The projector needs {self.bytes >> 20:,} MiB, and the GPU has {budget.device >> 20:,}. "
                "Allow more with --max-memory, or do without pictures."
            )
        if self.whole_pictures:
            appetite = replace(appetite, rows=max(appetite.rows, self._rows))
        return replace(budget, device=budget.device - self.bytes), appetite

    def complete(self, plan: Plan) -> Plan:
        """The model's plan, with the tower's memory and what pictures ask of the scheduler."""
        if self.whole_pictures and plan.limits.rows < min(self.most_tokens, plan.ctx):
            raise VkinferError(
                f"A picture needs steps of {self.most_tokens} tokens, and the GPU's memory is too short."
            )
        return replace(plan, limits=replace(plan.limits, whole_pictures=self.whole_pictures), projector=self.bytes)

    def build(self, loader: WeightLoader, ctx: int) -> "Tower":
        """A view that can shrink leaves a quarter of the context to the text."""
        return _build_tower(self.file, self.model, loader, min(self.most_tokens, ctx - ctx // 4))

    @property
    def _rows(self) -> int:
        return at_least(min(self.most_tokens, PREFILL_ROWS[-2]), PREFILL_ROWS)

    @classmethod
    def _survey(cls, file: GgufFile, model: GgufFile, most_tokens: int) -> "Projector":
        sizes = []

        def note(size: int, use: Use) -> Buffer:
            sizes.append(padded_size(size))
            return nowhere(size)

        tower = _build_tower(file, model, WeightLoader(note), most_tokens)
        source, pixels = tower.source, 3 * tower.patches.side**2
        hidden = max((max(each.shape) for name, each in file.tensors.items() if ".0.ffn_up." in name), default=0)
        # For each patch: the residual and the rows like it, the MLP's and the pixels', each with its staged copy.
        floats = 14 * round_up(source.hidden_size, GROUP) + 5 * hidden // 2 + 3 * pixels
        results = tower.most_tokens * tower.mode.levels * round_up(source.model_width, GROUP)
        scratch = (16 << 20) + 4 * (round_up(tower.most_patches, PAGE) * floats + results)
        whole_pictures, layers = tower.mode.both_ways != "nowhere", tower.mode.levels - 1
        return cls(file, model, tower.most_tokens, sum(sizes), scratch, whole_pictures, layers)


def open_projector(
    model: GgufFile, settings: LoadSettings, device: Description, progress: Progress | None
) -> Projector | str:
    """The projector that the settings ask for, or why there is none. If they insist on one, that is raised instead.

    Without a `progress` to show, nothing is downloaded.
    """
    wanted, memory = settings.mmproj, min(device.memory, settings.max_memory or device.memory)
    if wanted is False:
        return "This model reads only text, since it was loaded without a projector for pictures."
    if wanted is not None and wanted is not True:
        return Projector.of(read_gguf(Path(wanted)), model, memory)
    reasons = []
    for find in _candidates(model, progress):
        try:
            if path := find():
                return Projector.of(read_gguf(path), model, memory)
        except VkinferError as error:
            reasons.append(str(error))
    reason = next(iter(reasons), NO_PROJECTOR)
    if wanted:
        raise VkinferError(reason)
    return reason


def plan_beside(
    projector: Projector | str,
    settings: LoadSettings,
    budget: Budget,
    appetite: Appetite,
    plan: Callable[[Budget, Appetite], Sequence[Plan]],
) -> tuple[Sequence[Plan], Projector | str]:
    """Plans a model, and any draft model, in what a projector leaves.

    One that nobody asked for is left out if it would push weights to the host, where every token waits for them.
    """
    if isinstance(projector, str):
        return plan(budget, appetite), projector
    with suppress(*[VkinferError] * (settings.mmproj is None)):
        first, *others = plan(*projector.terms(budget, appetite))
        slows = first.hosted.total() > first.hosted[Use.LOOKUP]
        if settings.mmproj is not None or not slows:
            return [projector.complete(first), *others], projector
    first, *others = plan(budget, appetite)
    note = f"The GPU's memory is short, so the model reads no pictures. To insist, give --mmproj {projector.file.path}."
    return [replace(first, notes=[*first.notes, note]), *others], note


def _candidates(model: GgufFile, progress: Progress | None) -> list[Callable[[], Path | None]]:
    if (on_disk := projectors_on_disk(model.path)) or not progress:
        return [partial(Path, path) for path in on_disk]
    return [partial(download_projector, model.path, model.metadata.string("general.architecture"), progress)]


def _build_tower(file: GgufFile, model: GgufFile, loader: WeightLoader, most_tokens: int) -> "Tower":
    from vkinfer.arch.vision import build_tower  # most loads have no projector, and needn't wait for the towers

    return build_tower(file, model, loader, most_tokens)
