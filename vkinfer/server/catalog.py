"""The models that a server offers, wherever they are loaded, and which one a request means."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from vkinfer.server.cards import Card, Task
from vkinfer.server.errors import ApiError


class Catalog(ABC):
    """`Models` has them in this process, and a `Fleet` in others.

    From `start` to `stop` it belongs to the event loop.
    """

    failure: Exception | None = None
    """Why the server can't go on, if it can't."""

    @property
    def status(self) -> str:
        """What `/health` says."""
        return "failed" if self.failure else "ok"

    @abstractmethod
    def cards(self) -> list[Card]: ...

    @abstractmethod
    async def start(self, on_failure: Callable[[], None]) -> None:
        """`on_failure` is called if the server can't go on, as when the GPU is lost."""

    @abstractmethod
    async def stop(self) -> None: ...

    def card(self, wanted: str, task: Task = Task.GENERATE) -> Card:
        """A lone model answers to any name, and the only one for a task to a request that names none."""
        cards = self.cards()
        if not wanted and len(able := [card for card in cards if card.task == task]) == 1:
            return able[0]
        if found := [card for card in cards if len(cards) == 1 or plain_name(card.name) == plain_name(wanted)]:
            return found[0]
        choice = f"Set 'model' to one of {', '.join(repr(card.name) for card in cards)}."
        if not wanted:
            raise ApiError(400, f"This server has several models. {choice}", "model")
        raise ApiError(404, f"The model {wanted[:100]!r} was not found. {choice}", "model", "model_not_found")


def plain_name(name: str) -> str:
    """Ollama's clients ignore case, and add the tag `latest` to a name that has none."""
    return name.casefold().removesuffix(":latest")
