"""How much of one GPU's memory each of several models needs, worked out before any of them is loaded."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

from vkinfer.engine.encoder_plan import EncoderSurvey, device_bytes, plan_encoder
from vkinfer.engine.model import Model
from vkinfer.engine.plan import DRIVER_BYTES, Appetite, Budget, Plan, plan
from vkinfer.engine.projector import open_projector, plan_beside
from vkinfer.engine.settings import LoadSettings
from vkinfer.engine.survey import Survey
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.gguf import GgufFile, is_embedder
from vkinfer.gpu.capabilities import configured_capabilities
from vkinfer.gpu.device import find_device
from vkinfer.gpu.physical import physical_devices
from vkinfer.loading import loader_for
from vkinfer.measure.check.first_use import open_probed
from vkinfer.ops.weights import PART_BYTES
from vkinfer.progress import Progress
from vkinfer.server.residency import Need


class Needs:
    """Each model is promised the context and the parallel requests that it would have with the GPU to itself.

    Its need is the least memory whose plan keeps that promise. More goes to the pool of pages.
    """

    def __init__(
        self, files: Mapping[str, GgufFile], settings: LoadSettings, wanted: int | str | None, progress: Progress
    ) -> None:
        self._files, self._settings, self._device = files, settings, find_device(wanted)
        physical = physical_devices()[self._device.index]
        untouched = Budget.of(physical, None).device
        with closing(open_probed(self._device.index, progress)):
            self._budget, free = Budget.of(physical, settings.max_memory), Budget.of(physical, None).device

        # The budget allows for one logical device, and each model opens its own. --max-memory doesn't count those.
        overhead = DRIVER_BYTES + max(untouched - free, 0)
        self._overhead = overhead if self._budget.device + (len(files) - 1) * overhead > free else 0
        self.memory = self._budget.device + self._overhead
        self.plans: dict[str, Plan] = {}
        self.of: dict[str, Need] = {}
        for name, file in files.items():
            try:
                self.plans[name], self.of[name] = self._measure(file, progress)
            except VkinferError as error:
                raise VkinferError(f"{name}: {error}") from None
            for note in self.plans[name].notes:
                warnings.warn(f"{name}: {note}", VkinferWarning, stacklevel=1)

    def load(self, name: str, share: int, progress: Progress) -> Model:
        promised, budget = self.plans[name], replace(self._budget, device=share - self._overhead)
        settings = replace(self._settings, ctx=promised.ctx, parallel=promised.limits.parallel)
        if promised.projector:
            settings = replace(settings, mmproj=settings.mmproj or True)
        return loader_for(self._files[name])(self._files[name], settings, self._device.index, progress, budget)

    def _measure(self, file: GgufFile, progress: Progress) -> tuple[Plan, Need]:
        part_bytes = min(self._device.max_allocation, PART_BYTES)
        appetite = Appetite.of(configured_capabilities(self._device))
        if is_embedder(file):
            alone = plan_encoder(EncoderSurvey(file, part_bytes), self._budget, appetite, self._settings.ctx)
            return alone, Need(*[device_bytes(alone) + self._overhead] * 2)
        survey = Survey(file, self._settings.kv_type, part_bytes)
        settings, projector = self._settings, open_projector(file, self._settings, self._device, progress)
        (alone,), projector = plan_beside(
            projector,
            settings,
            self._budget,
            appetite,
            lambda left, wanted: [plan(survey, left, wanted, settings.ctx, settings.parallel)],
        )

        def least_with(kept: Callable[[Plan], object]) -> int:
            def keeps(size: int) -> bool:
                try:
                    terms, promised = (replace(self._budget, device=size), appetite), (alone.ctx, alone.limits.parallel)
                    if isinstance(projector, str):
                        other = plan(survey, *terms, *promised)
                    else:
                        other = projector.complete(plan(survey, *projector.terms(*terms), *promised))
                except VkinferError:
                    return False
                return kept(other) == kept(alone)

            return bisect_left(range(self._budget.device), True, key=keeps) + self._overhead

        least = least_with(lambda plan: (plan.hosted, plan.expert_cache, plan.limits.parallel))
        return alone, Need(least, max(least, least_with(lambda plan: (plan.hosted, plan.limits, plan.pools))))
