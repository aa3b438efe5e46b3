"""The host's part of a step for a model with a table of n-grams: copying each row's embeddings from the file."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from vkinfer.engine.scheduler import Work
from vkinfer.files.gguf import GgufFile
from vkinfer.ops.batch import LAST_SAMPLED, Draw
from vkinfer.ops.ngrams import NgramTable
from vkinfer.ops.sample import Mailboxes


class NgramLookups:
    """Looks up the tokens of each step that is queued.

    A decoding row's token may not have been sampled yet. Everything else about its step is still prepared ahead, so
    that only this one lookup comes between the end of a step and the start of the next.
    """

    def __init__(self, table: NgramTable, file: GgufFile) -> None:
        self._table, self._file = table, file
        self._draws: dict[int, tuple[Mailboxes, int]] = {}  # where each slot's latest token will be

    def expect(self, draws: Sequence[Draw], mailboxes: Mailboxes) -> None:
        """Notes the tokens that the step which was last written will sample."""
        self._draws |= {draw.slot: (mailboxes, index) for index, draw in enumerate(draws) if draw.settings}

    def write(self, works: Sequence[Work], into: NDArray[np.uint8]) -> Callable[[], None] | None:
        """Writes the embeddings of the batch's rows.

        If some must wait, it returns a function that writes those. Call that once the earlier steps have finished, and
        all but the last have given their tokens to their sequences.
        """
        self._file.require_intact()
        late = max((index + 1 for index, work in enumerate(works) if work.tokens[0] >= LAST_SAMPLED), default=0)
        if known := works[late:]:
            first_row = sum(len(work.tokens) for work in works[:late])
            self._look_up(known, [work.tokens for work in known], into[first_row * self._table.token_bytes :])
        if not late:
            return None
        draws = self._draws.copy()

        def complete() -> None:
            drawn: dict[Mailboxes, list[int]] = {}

            def sampled(slot: int) -> list[int]:
                mailboxes, index = draws[slot]
                if mailboxes not in drawn:
                    count = 1 + max(number for each, number in draws.values() if each is mailboxes)
                    drawn[mailboxes] = [result.token or 0 for result in mailboxes.read([0] * count)]
                return [drawn[mailboxes][index]]

            given = (work.tokens for work in works[:late])
            tokens = [sampled(each[0] - LAST_SAMPLED) if each[0] >= LAST_SAMPLED else each for each in given]
            self._look_up(works[:late], tokens, into)

        return complete

    def _look_up(self, works: Sequence[Work], tokens: list[list[int]], into: NDArray[np.uint8]) -> None:
        contexts = (self._table.context(work.sequence.tokens, work.start) for work in works)
        self._table.look_up([context + own for context, own in zip(contexts, tokens, strict=True)], into)
