"""A sequence: one request as the scheduler sees it, with its tokens and the pages that hold them."""

from dataclasses import dataclass, field
from functools import cached_property

from vkinfer.engine.pages import Page
from vkinfer.pictures.views import Span


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, and then the sampled tokens that the host has seen."""
    limit: int
    """The length at which sampling ends."""
    salt: str | None = ""
    """Only sequences with the same salt share a prefix. With None, it shares nothing."""
    checkpoints: set[int] = field(default_factory=set)
    """Positions at which a later prompt may well part from this one."""
    reproducible: bool = False
    """Whether it must get the very logits that it would with an empty cache, and so reuse only what is `exact`."""
    lockstep: bool = False
    """Whether the host must see each token before the next is sampled, as it must to compute a grammar's mask."""
    scored_rows: int = 0
    """If each token of its prompt needs logits, how many a step can give. Such a prompt has steps of its own."""
    undo: int = 0
    """How many of its latest tokens may be taken back, as a draft model's are. Their window pages are kept."""
    target: "Sequence | None" = None
    """The sequence that it drafts for, whose hidden states a prediction head reads."""
    pictures: tuple[Span, ...] = ()
    """The views in its prompt, in order. `tokens` has a stand-in for each of their rows."""

    pending: int = 0
    """Tokens that queued steps will sample."""
    reused: int | None = None
    """How much of the prompt was cached, once it has been admitted."""

    # The rest is set anew at each admission.
    slot: int = 0
    prefill_end: int = 0
    computed: int = 0
    """Tokens whose keys and values are in its pages, or will be when the queued steps have run."""
    exact: int = 0
    """How many of the computed tokens prefill made, from nothing else.

    Decode rounds otherwise, and gives other bits.
    """
    long_rope: bool = False
    pages: list[Page] = field(default_factory=list)
    window_pages: dict[int, Page] = field(default_factory=dict)
    """The pages of sliding windows, by their numbers in the sequence, in order.

    Those that the window has left are gone.
    """
    state: Page | None = None
    draft_states: list[Page] = field(default_factory=list)
    """While a draft is verified, the recurrent state after each of its tokens."""

    def afresh(self, salt: str | None) -> "Sequence":
        """The same request with nothing computed, to go on from the tokens that the host has seen."""
        kept = self.checkpoints, self.reproducible, self.lockstep, self.scored_rows
        return Sequence(self.tokens, self.limit, salt, *kept, pictures=self.pictures)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def in_prefill(self) -> bool:
        return self.computed < self.prefill_end

    @property
    def keys(self) -> list[int]:
        """Its tokens as the prefix cache knows them: a view's rows are the negative of its pixels' SHA-256."""
        return self._keys_to_last_view + self.tokens[self.pictures[-1].end :] if self.pictures else self.tokens

    @cached_property
    def _keys_to_last_view(self) -> list[int]:
        keys = self.tokens[: self.pictures[-1].end]
        for span in self.pictures:
            keys[span.start : span.end] = [~int.from_bytes(span.view.digest)] * span.view.tokens
        return keys


def common_prefix(these: list[int], those: list[int]) -> int:
    """How many tokens two lists begin with alike. It bisects, because comparing slices is far faster than a loop."""
    low, high = 0, min(len(these), len(those))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if these[low:middle] == those[low:middle] else (low, middle - 1)
    return low
