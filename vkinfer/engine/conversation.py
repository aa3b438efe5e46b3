"""A chat's messages, kept within the model's context."""

from bisect import bisect_left
from dataclasses import dataclass, field

from vkinfer.engine.model import Model
from vkinfer.errors import VkinferError


@dataclass
class Turn:
    question: str
    answer: str


@dataclass
class Conversation:
    """It holds only text: the model itself notices what a prompt shares with the one before, and skips that."""

    model: Model
    system: str = ""
    turns: list[Turn] = field(default_factory=list)

    def messages(self, question: str, skipped: int = 0) -> list[dict[str, str]]:
        """The chat that ends in a new question, without its `skipped` oldest turns."""
        said = [("system", self.system)] if self.system else []
        for turn in self.turns[skipped:]:
            said += [("user", turn.question), ("assistant", turn.answer)]
        return [{"role": role, "content": content} for role, content in [*said, ("user", question)]]

    def make_room(self, question: str, max_tokens: int | None = None) -> int:
        """Drop the oldest turns if the answer might not fit. Returns how many went; the system prompt never does.

        A drop shifts every later token, so the whole prompt is read again. Freeing half the context makes that rare.
        """

        def length(skipped: int) -> int:
            return len(self.model.chat_tokens(self.messages(question, skipped)))

        ctx, count = self.model.ctx, len(self.turns)
        for_answer = max(1, min(ctx // 4, ctx if max_tokens is None else max_tokens))
        if length(0) + for_answer <= ctx:
            return 0
        if (least := length(count)) >= ctx:
            raise VkinferError(
                f"The prompt alone has {least} tokens, but the context holds {ctx}. Shorten it, or raise --ctx."
            )
        dropped = bisect_left(range(count), True, key=lambda skipped: length(skipped) <= ctx // 2)
        del self.turns[:dropped]
        return dropped
