"""Getting the reply to one message of a chat, with room made for it in the context."""

import os
import sys
from collections.abc import Iterable

from vkinfer.cli.chat.conversation import Conversation, Messages, Question
from vkinfer.cli.chat.markdown import Highlighter
from vkinfer.cli.chat.settings import Settings
from vkinfer.cli.replies import Reply
from vkinfer.cli.terminal import say
from vkinfer.cli.views import TextView
from vkinfer.engine.generation import Generation, Piece
from vkinfer.engine.model import Model
from vkinfer.engine.request import Chat


def answer(model: Model, settings: Settings, conversation: Conversation, question: Question, reply: Reply) -> None:
    """Shows the reply, and records it in `reply` as it comes.

    No turn is dropped for a reply that might be long, since nobody knows its length beforehand. If the prompt leaves
    less than a quarter of the context and the reply runs into its end, turns are dropped and the reply starts again.
    """
    values = settings.values
    model.prompter.refuse_far_too_long(question.content, "The message")

    def encode(messages: Messages) -> list[int]:
        return model.prompter.chat_tokens(Chat(messages, think=values["think"]))

    def prepare(make_room: bool) -> Generation:
        before = conversation.dropped
        conversation.prompt(question, encode, model.ctx, make_room)
        if (count := conversation.dropped - before) > 0:
            what = "oldest turn was" if count == 1 else f"{count} oldest turns were"
            say(f"The chat outgrew the context of {model.ctx} tokens, so its {what} dropped.")
        chat = Chat(conversation.messages(question), think=values["think"])
        return model.generation(settings.request(chat))

    def show(generation: Generation, pieces: Iterable[Piece]) -> None:
        styled = values["markdown"] and _shows_styles()
        view = MarkdownView() if styled else TextView(close_line=True)
        reply.show(generation, pieces, view, reasoning=values["think"] is not False)

    generation = prepare(make_room=False)
    room, terminal = model.ctx - len(generation.prompt), sys.stdout.isatty()
    may_restart = room < model.ctx // 4 and conversation.dropped < len(conversation.turns)
    pieces: Iterable[Piece] = model.pieces(generation)
    if may_restart and not terminal:
        pieces = list(pieces)  # a program gets one reply to a message, and no false start
    else:
        show(generation, pieces)
    if may_restart and generation.finish == "length" and generation.count != values["max_tokens"]:
        generation = prepare(make_room=True)
        if terminal:
            say("The reply starts again.")
        show(generation, model.pieces(generation))
    elif may_restart and not terminal:
        show(generation, pieces)
    reply.conclude(generation)


def _shows_styles() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class MarkdownView(TextView):
    """For a terminal: the answer has colour and weight."""

    def __init__(self) -> None:
        super().__init__(close_line=True)
        self._highlighter = Highlighter()

    def reason(self, text: str) -> None:
        self._flush()
        super().reason(text)

    def answer(self, text: str) -> None:
        self._end_reasoning("\n\n")
        for span in self._highlighter.push(text):
            self._write(span.text, **span.style)

    def close(self) -> None:
        self._flush()
        super().close()

    def _flush(self) -> None:
        for span in self._highlighter.flush():
            self._write(span.text, **span.style)
