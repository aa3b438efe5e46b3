"""What each line of a chat does: a message gets a reply, and a command changes the conversation."""

import re
from collections.abc import Iterable
from typing import Any

from vkinfer.cli.progress import bars
from vkinfer.cli.replies import Reply
from vkinfer.cli.terminal import say
from vkinfer.engine.conversation import Conversation, Turn
from vkinfer.engine.model import Model
from vkinfer.errors import VkinferError

HELP = """\
/system TEXT  set the system prompt; alone, remove it
/clear        forget every turn, but not the system prompt
/retry        answer the last message again
/undo         forget the last message and its reply
/bye          leave, as Ctrl-D does
Ctrl-C ends a reply, and Alt-Enter starts a new line.
Put a space before a message that looks like a command."""

_COMMAND = re.compile(r"/(\w+)(?:\s+(.*))?", re.DOTALL)  # so "/etc/hosts is what?" is a message


class ChatSession:
    """`options` are the keywords of `Model.chat`."""

    def __init__(self, model: Model, system: str, options: dict[str, Any]) -> None:
        self.failed = False  # whether any line was refused
        self._model, self._options = model, options
        self._conversation = Conversation(model, system)

    def follow(self, lines: Iterable[str]) -> None:
        """Until the lines end, or at /bye. Neither an error nor Ctrl-C in one line's work ends the chat."""
        for line in lines:
            if line.rstrip() == "/bye":
                return
            try:
                if command := _COMMAND.fullmatch(line):
                    self._obey(command[1], (command[2] or "").strip())
                elif line.strip():
                    self._answer(line)
            except KeyboardInterrupt:
                say("[interrupted]", dim=True)
            except VkinferError as error:
                self.failed = True
                say(f"Error: {error}")
            bars.close()

    def _obey(self, command: str, text: str) -> None:
        turns = self._conversation.turns
        match command, text:
            case "help", _:
                say(HELP)
            case "system", _:
                self._conversation.system = text
                say(f"The system prompt is {'set' if text else 'removed'}.", dim=True)
            case "clear", "":
                turns.clear()
                say("The chat is cleared.", dim=True)
            case "retry" | "undo", "" if not turns:
                raise VkinferError(f"There is no message to {command}.")
            case "retry", "":
                self._answer(turns.pop().question)
            case "undo", "":
                turns.pop()
                say("The last message and its reply are forgotten.", dim=True)
            case "clear" | "retry" | "undo" | "bye", _:
                raise VkinferError(f"/{command} takes no text after it.")
            case _:
                raise VkinferError(f"There is no command /{command}. /help lists them.")

    def _answer(self, question: str) -> None:
        conversation, model = self._conversation, self._model
        if dropped := conversation.make_room(question, self._options["max_tokens"]):
            what = "oldest turn was" if dropped == 1 else f"{dropped} oldest turns were"
            say(f"The chat outgrew the context of {model.ctx} tokens, so its {what} dropped.")
        messages = conversation.messages(question)
        reply = Reply(model, len(model.chat_tokens(messages)))
        try:
            reply.show(model.chat(messages, **self._options), close_line=True)
        finally:
            conversation.turns.append(Turn(question, reply.text))  # however it ended, so that /retry can follow
