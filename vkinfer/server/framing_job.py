"""What a process of the prompt pool does for an embedder. It is apart, so that the process imports no GPU code."""

from collections.abc import Sequence

from vkinfer.engine.prompter import Prompter
from vkinfer.text.framing import Framed, Framer


def frame(prompter: Prompter, texts: Sequence[str], query: str | None, truncate: bool, first: int) -> list[Framed]:
    framer = Framer(prompter.metadata, prompter.tokenizer, prompter.ctx)
    return framer.texts(texts, truncate, first) if query is None else framer.pairs(query, texts, truncate, first)
