"""Which pages each sequence has: those it shares with the prefix cache, those it gets, and those it gives back.

This is vLLM's block manager (https://arxiv.org/abs/2309.06180). It only keeps the books. The copies that it asks for
are left in `copies`, and must run before the next step.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from vkinfer.engine.pages import Page, PagePool
from vkinfer.engine.prefix_cache import Node, PrefixCache
from vkinfer.engine.sequence import Sequence
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.batch import PAGE


@dataclass(frozen=True)
class Prefix:
    """The part of a prompt that need not be computed."""

    length: int = 0
    matched: int = 0
    """How many tokens are cached. That is more than `length` where a window page or a snapshot is missing."""
    exact: bool = True
    nodes: dict[int, Node] = field(default_factory=dict)
    """For each page's number, the prefix cache's last node in that page."""


class KvManager:
    """Gives sequences their pages of the KV cache.

    A model without sliding windows has no `window_pages`, and one without recurrent layers no `states`.
    """

    def __init__(
        self, pages: PagePool, window_pages: PagePool | None = None, states: PagePool | None = None, window: int = 0
    ) -> None:
        self.pages, self.window_pages, self.states, self._window = pages, window_pages, states, window
        self.cache = PrefixCache(window_pages)
        self.copies: list[tuple[Page, Page]] = []
        """The pages to copy before the next step, from the first of each pair to the second, in this order."""

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """Finds the longest cached prefix that the sequence can go on from.

        The last token is always left to compute, since its logits are needed.
        """
        path = [] if sequence.salt is None else self.cache.match(_salt(sequence), sequence.keys[:-1])
        if sequence.reproducible:
            path = path[: next((index for index, node in enumerate(path) if not node.exact), None)]
        matched = path[-1].end if path else 0
        while path and not self._can_resume(path):
            path.pop()
        exact = all(node.exact for node in path)
        return Prefix(path[-1].end if path else 0, matched, exact, {node.page_number: node for node in path})

    def has_room(self, sequence: Sequence, prefix: Prefix, running: list[Sequence]) -> bool:
        """Whether this sequence and the running ones can all get as far as their next tokens."""
        shared = sum(node.page.users > 0 for node in prefix.nodes.values() if node.end % PAGE == 0)
        everyone = [(divide_up(each.length + 1, PAGE), each) for each in (*running, sequence)]
        wanted = sum(max(pages - len(each.pages), 0) for pages, each in everyone) - shared
        in_windows = sum(min(pages, self._window // PAGE + 2) for pages, _ in everyone)
        return (
            self.pages.in_use + wanted <= self.pages.size
            and (not self.window_pages or in_windows <= self.window_pages.size)
            and (not self.states or len(everyone) <= self.states.size)
        )

    def admit(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Starts a sequence after its cached prefix.

        Returns False if there is no memory for that, and then it has nothing.
        """
        nodes, last = prefix.nodes, (prefix.length - 1) // PAGE
        sequence.computed, sequence.prefill_end = prefix.length, len(sequence.tokens)
        sequence.exact = len(sequence.tokens) if prefix.exact else 0
        if prefix.matched > prefix.length:  # prompts part here, so the next one should find a snapshot
            sequence.checkpoints.add(prefix.matched)

        # Everything is taken into use first, so that making room for a copy evicts none of it.
        sequence.pages = [node.page.use() for node in nodes.values()]
        if pool := self.window_pages:
            first = self._first_in_window(prefix.length)
            sequence.window_pages = {number: nodes[number].extras[pool].use() for number in range(first, last + 1)}
        if self.states and nodes:
            self.cache.attach(nodes[last], snapshot := nodes[last].extras[self.states], at_checkpoint=True)
            sequence.state = snapshot.use()

        try:
            if prefix.length % PAGE:  # it will write the rest of this page, so it needs its own
                sequence.pages[last] = self._copy_of(sequence.pages[last])
                if self.window_pages:
                    sequence.window_pages[last] = self._copy_of(sequence.window_pages[last])
            if self.states:
                sequence.state = self._copy_of(sequence.state) if sequence.state else self._take(self.states)
        except _NoPage:
            self.release(sequence)
            return False
        return True

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Gives a sequence pages up to this position. Returns False if the running sequences have them all."""
        windowed = sequence.window_pages
        while windowed and (oldest := next(iter(windowed))) < self._first_in_window(sequence.computed - sequence.undo):
            windowed.pop(oldest).end_use()
        return self._extend(sequence, end)

    def reserve_draft(self, sequence: Sequence, length: int, sequences: int) -> int:
        """Make room for up to that many tokens after those computed, and say for how many there is.

        A recurrent state can't take a token back, so each draft token gets one, out of a fair share of the spare ones.
        """
        if self.states:
            length = min(length, self.states.size // sequences - 2)  # one is its own, and one is left to a snapshot
        if length <= 0 or not self._extend(sequence, sequence.computed + length):
            return 0
        with suppress(_NoPage):
            while self.states and len(sequence.draft_states) < length:
                sequence.draft_states.append(self._take(self.states))
        return len(sequence.draft_states) if self.states else length

    def accept_draft_token(self, sequence: Sequence) -> None:
        if sequence.state:
            sequence.state.end_use()
            sequence.state = sequence.draft_states.pop(0)

    def drop_draft(self, sequence: Sequence) -> None:
        """Frees what was reserved for a draft. The keys and values of its wrong tokens stay, to be overwritten."""
        while sequence.draft_states:
            sequence.draft_states.pop().end_use()

    def publish(self, sequence: Sequence) -> None:
        """Offers what a sequence has computed to later prompts. They may have it at once, since steps run in order."""
        length = min(sequence.computed, len(sequence.tokens))
        if sequence.salt is None or not length:
            return
        nodes = self.cache.insert(_salt(sequence), sequence.keys[:length], sequence.pages, sequence.exact)
        checkpoints = {*sequence.checkpoints, sequence.prefill_end}
        for node in nodes:
            if page := sequence.window_pages.get(node.page_number):
                pages = (range(self._first_in_window(at), divide_up(at, PAGE)) for at in checkpoints)
                self.cache.attach(node, page, any(node.page_number in needed for needed in pages))
        if sequence.state and nodes and nodes[-1].end == sequence.computed:
            self._snapshot(sequence.state, nodes[-1], sequence.computed in (sequence.checkpoints or checkpoints))

    def release(self, sequence: Sequence) -> None:
        self.drop_draft(sequence)
        for page in (*sequence.pages, *sequence.window_pages.values(), *filter(None, [sequence.state])):
            page.end_use()
        sequence.pages, sequence.window_pages, sequence.state, sequence.computed = [], {}, None, 0

    def forget(self, sequence: Sequence, keep: int = 0) -> None:
        """Take out of the cache whatever this sequence may have read from it or put there, after `keep` tokens."""
        path = self.cache.match(_salt(sequence), sequence.keys[: keep + 1])
        if path and path[-1].end > keep:
            self.cache.match(_salt(sequence), sequence.keys[:keep])  # which ends a node there
            self.cache.remove(path[-1])

    def reset(self) -> None:
        for pool in filter(None, (self.pages, self.window_pages, self.states)):
            pool.reset()
        self.cache, self.copies = PrefixCache(self.window_pages), []

    def _extend(self, sequence: Sequence, end: int) -> bool:
        count = divide_up(end, PAGE)
        try:
            while len(sequence.pages) < count:
                sequence.pages.append(self._take(self.pages))
            for number in range(sequence.computed // PAGE, count):
                if self.window_pages and number not in sequence.window_pages:
                    sequence.window_pages[number] = self._take(self.window_pages)
        except _NoPage:
            return False
        return True

    def _can_resume(self, path: list[Node]) -> bool:
        """Whether a sequence can go on from the end of this cached path.

        Full attention can go on from any position, a window only with its pages, and recurrence from a snapshot.
        """
        if self.states and self.states not in path[-1].extras:
            return False
        if not self.window_pages:
            return True
        first, number = self._first_in_window(path[-1].end), None
        for node in reversed(path):
            if node.page_number < first:
                break
            if node.page_number != number and self.window_pages not in node.extras:
                return False
            number = node.page_number
        return True

    def _first_in_window(self, position: int) -> int:
        """The first page that a token at this position needs, or that a kernel loads ahead for it."""
        return max(position - self._window, 0) // PAGE

    def _snapshot(self, state: Page, node: Node, at_checkpoint: bool) -> None:
        if snapshot := node.extras.get(state.pool):
            self.cache.attach(node, snapshot, at_checkpoint)
            return
        try:
            snapshot = self._take(state.pool, checkpoints_too=at_checkpoint)
        except _NoPage:
            return
        self.copies.append((state, snapshot))
        self.cache.attach(node, snapshot, at_checkpoint)
        snapshot.end_use()

    def _copy_of(self, shared: Page) -> Page:
        own = self._take(shared.pool)
        self.copies.append((shared, own))
        shared.end_use()
        return own

    def _take(self, pool: PagePool, checkpoints_too: bool = True) -> Page:
        while (page := pool.take()) is None:
            if not (self.cache.evict_page() if pool is self.pages else self.cache.evict_extra(pool, checkpoints_too)):
                raise _NoPage
        return page


class _NoPage(Exception):
    """Raised when sequences use every page of a pool."""


def _salt(sequence: Sequence) -> tuple[str | None, bool]:
    """The key that divides the prefix cache among sequences that must not share.

    Keys that were turned by LongRoPE's long factors are of no use with the short ones.
    """
    return sequence.salt, sequence.long_rope
