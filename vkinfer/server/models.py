"""The models in this process, and their loading and unloading."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Self

from vkinfer.engine.embedder import Embedder
from vkinfer.engine.model import Model
from vkinfer.engine.plan import Plan
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import DeviceLost, VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.loading import loader_for
from vkinfer.progress import Progress, silent
from vkinfer.server.cards import Card, Defaults, Task
from vkinfer.server.catalog import Catalog
from vkinfer.server.errors import ApiError
from vkinfer.server.log import escaped, log
from vkinfer.server.needs import Needs
from vkinfer.server.residency import Need, Residency
from vkinfer.server.served import ServedModel
from vkinfer.server.served_embedder import ServedEmbedder
from vkinfer.server.worker import Worker, stopping
from vkinfer.text.tokenizer import Tokenizer


class Models(Catalog):
    """Making it checks every file and loads the first. A request can only choose among these files, by their names."""

    def __init__(
        self,
        files: Mapping[str, GgufFile],
        settings: LoadSettings,
        device: int | str | None = None,
        defaults: Defaults | None = None,
        progress: Progress = silent,
    ) -> None:
        self._files, self._settings, self._device, self._defaults = files, settings, device, defaults or Defaults()
        self.opened: dict[str, Model] = {}
        """Those that are on the GPU, which includes any that is about to serve or to be unloaded."""
        self._cards: dict[str, Card] = {}
        self._stopped, self._preemptions = False, Counter[str]()

        self._needs = needs = Needs(files, settings, device, progress) if len(files) > 1 else None
        memory, sizes = (needs.memory, needs.of) if needs else (1, dict.fromkeys(files, Need(1, 1)))
        self._residency = Residency(memory, sizes, self._load, self._unload)
        self.loaded, self.waiting = self._residency.loaded, self._residency.waiting
        self._first, *others = files
        for name in others:
            self._check(name)
        self._open(self._first, self._residency.share(self._first), progress)

    def cards(self) -> list[Card]:
        self._require_working()
        return [self._cards[name] for name in self._files]

    def use(self, wanted: str) -> AbstractAsyncContextManager[ServedModel]:
        """The model that a request names. It stays loaded until the block ends."""
        return self._residency.use(self.card(wanted).name)

    async def unload(self, wanted: str) -> None:
        """Unless a request is using it."""
        await self._residency.release([self.card(wanted).name])

    def preemptions(self, name: str) -> int:
        served = self.loaded.get(name)
        return self._preemptions[name] + (_preemptions(served) if served else 0)

    async def start(self, on_failure: Callable[[], None]) -> None:
        # Every Vulkan call gives up the interpreter's lock. While another thread tokenizes, the engine would wait the
        # usual 5 ms to get it back each time, which is longer than a step.
        sys.setswitchinterval(0.0002)
        self._on_failure = on_failure
        async with self.use(self._first):
            pass

    async def stop(self) -> None:
        self._stopped = True
        for served in list(self.loaded.values()):
            await served.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self.opened:
            self.opened.popitem()[1].close()

    def _check(self, name: str) -> None:
        """So that a bad vocabulary is refused now, and not at the model's first request."""
        assert self._needs
        try:
            self._describe(name, self._needs.plans[name], Tokenizer(self._files[name].metadata))
        except VkinferError as error:
            raise VkinferError(f"{name}: {error}") from None

    def _describe(self, name: str, plan: Plan, tokenizer: Tokenizer) -> None:
        source = self._settings.chat_template
        self._cards[name] = Card.of(name, self._files[name], plan, tokenizer, source, self._defaults)

    def _open(self, name: str, share: int, progress: Progress) -> None:
        file, needs = self._files[name], self._needs
        file.require_unchanged()
        load = loader_for(file)
        model = needs.load(name, share, progress) if needs else load(file, self._settings, self._device, progress)
        try:
            self._describe(name, model.plan, model.tokenizer)
            model.warm_up()
        except BaseException:
            model.close()
            raise
        self.opened[name] = model

    async def _load(self, name: str, share: int) -> ServedModel:
        if name not in self.opened:
            began = time.perf_counter()
            try:
                await asyncio.to_thread(self._open, name, share, lambda *_: self._require_working())
            except DeviceLost as failure:
                self._fail(failure)
                raise
            except (VkinferError, OSError) as error:
                self._require_working()
                raise ApiError(500, f"The model {name!r} can't be loaded. {error}") from None
            log.info("Loaded %s in %.1f s.", escaped(name), time.perf_counter() - began)
        self._require_working()
        model = self.opened[name]
        if isinstance(model, Embedder):
            served: ServedModel = ServedEmbedder(self._cards[name], model, self._fail)
        else:
            worker: Worker = Worker(model.engine, on_failure=lambda: self._fail(worker.failure))
            served = ServedModel(self._cards[name], model, worker, self._defaults)
        try:
            await served.warm_up()
        except BaseException:
            await served.close()
            raise
        return served

    async def _unload(self, served: ServedModel) -> None:
        self._preemptions[served.name] += _preemptions(served)

        async def close() -> None:
            await served.close()
            await asyncio.to_thread(self.opened.pop(served.name).close)

        await asyncio.shield(close())
        log.info("Unloaded %s.", escaped(served.name))

    def _fail(self, failure: Exception | None) -> None:
        self.failure = self.failure or failure
        self._on_failure()

    def _require_working(self) -> None:
        if self.failure or self._stopped:
            raise stopping()


def _preemptions(served: ServedModel) -> int:
    return served.model.engine.scheduler.preemptions if served.card.task == Task.GENERATE else 0
