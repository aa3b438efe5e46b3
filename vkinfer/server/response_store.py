"""The replies that OpenAI's Responses API remembers, so that a request can go on from one without sending it again."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

MOST_RESPONSES = 1000
MOST_BYTES = 64 << 20

_STRING_BYTES = 64  # what Python adds to each, with the pointer to it


@dataclass(frozen=True)
class Stored:
    """One response, as JSON texts in ASCII, whose size is their length."""

    response: str
    history: Sequence[str]
    """All the items before the reply, so that a conversation doesn't depend on its earlier responses being kept."""
    output: Mapping[str, str]
    """The reply's items, by their ids."""
    conversation: str = ""
    """With replicas, the key by which its request was routed."""

    @cached_property
    def size(self) -> int:
        return sum(len(text) + _STRING_BYTES for text in (self.response, *self.history, *self.output.values()))


class ResponseStore:
    """One client's responses, in memory. Past either limit, the least recently used are forgotten."""

    def __init__(self, most_responses: int = MOST_RESPONSES, most_bytes: int = MOST_BYTES) -> None:
        self._most_responses, self._most_bytes, self._bytes = most_responses, most_bytes, 0
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._owners: dict[str, str] = {}  # the id of each output item's response

    def add(self, id: str, stored: Stored) -> None:
        if stored.size > self._most_bytes:
            return
        self._responses[id] = stored
        self._owners |= dict.fromkeys(stored.output, id)
        self._bytes += stored.size
        while len(self._responses) > self._most_responses or self._bytes > self._most_bytes:
            self.remove(next(iter(self._responses)))

    def get(self, id: str) -> Stored | None:
        if id in self._responses:
            self._responses.move_to_end(id)
        return self._responses.get(id)

    def item(self, id: str) -> str | None:
        stored = self.get(self._owners.get(id, ""))
        return stored.output[id] if stored else None

    def excerpt(self, id: str, items: Iterable[str] = ()) -> dict[str, Stored]:
        """All that a request needs to go on from a response and to refer to items, as far as that is here."""
        owners = {self._owners[item] for item in items if item in self._owners}
        found = {owner: replace(stored, response="", history=()) for owner in owners if (stored := self.get(owner))}
        return found | ({id: stored} if (stored := self.get(id)) else {})

    def remove(self, id: str) -> None:
        stored = self._responses.pop(id)
        self._bytes -= stored.size
        for item in stored.output:
            del self._owners[item]
