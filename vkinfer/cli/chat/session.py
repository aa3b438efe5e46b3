"""What each entry of a chat does: a message gets a reply, and a command changes the conversation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vkinfer.cli.chat.answering import answer
from vkinfer.cli.chat.commands import HELP, typed_path
from vkinfer.cli.chat.conversation import Conversation, Question, Turn, attachment
from vkinfer.cli.chat.current_model import CurrentModel
from vkinfer.cli.chat.saved import as_json, load_chat, rescue_chat, save_chat
from vkinfer.cli.chat.settings import Settings
from vkinfer.cli.chat.showing import show
from vkinfer.cli.inputs import is_file, read_text
from vkinfer.cli.progress import bars
from vkinfer.cli.replies import Reply
from vkinfer.cli.terminal import complain, say
from vkinfer.engine.model import Model
from vkinfer.engine.picture_prompts import count_tokens
from vkinfer.errors import DeviceLost, PromptTooLong, VkinferError
from vkinfer.pictures.picture import Picture

Parse = Callable[[str], tuple[str | None, str]]
"""From an entry to a command's name and its text, or to None and a message."""


@dataclass
class _Chat:
    """All that /clear and /load replace, and that /undo brings back."""

    conversation: Conversation
    files: list[str | Picture] = field(default_factory=list)  # for the next message
    unanswered: str | None = None  # the last message, if it got no reply
    stored: dict[Path, str] = field(default_factory=dict)  # what it loaded from each file or saved there
    replaced: "_Chat | None" = None
    loaded_turns: int = 0

    @property
    def unsent(self) -> str:
        """The command that gave the last of `files`."""
        return "/image" if isinstance(self.files[-1], Picture) else "/file"


class ChatSession:
    """A chat under way. `confirm` asks the user a question that takes a yes or a no."""

    def __init__(
        self,
        current: CurrentModel,
        system: str,
        settings: Settings,
        confirm: Callable[[str], bool],
        pictures: Sequence[Picture] = (),
    ) -> None:
        self.status = 0  # for a script: 1 once an entry has failed, and 130 once Ctrl-C has cut one short
        self._current, self._settings, self._confirm = current, settings, confirm
        self._system_flag = system  # until /system replaces it
        self._chat = _Chat(Conversation(system), [*pictures])

    @property
    def _model(self) -> Model:
        return self._current.loaded()

    def follow(self, entries: Iterable[str], parse: Parse) -> None:
        """Until the entries end, or at /bye. Of all that can go wrong in an entry, only a lost device ends the chat."""
        for entry in entries:
            try:
                command, text = parse(entry)
                if command == "bye":
                    break
                if command:
                    self._obey(command, text)
                elif text.strip():
                    self._ask(text)
            except KeyboardInterrupt:
                self.status = 130
                say("[interrupted]", dim=True)
            except DeviceLost:
                self._rescue()
                raise
            except (VkinferError, OSError) as error:
                self.status = self.status or 1
                complain(error)
            bars.close()
        if self._chat.files:
            self.status = self.status or 1
            say(f"The last {self._chat.unsent} was never sent, because no message that followed it was answered.")

    def _obey(self, command: str, text: str) -> None:
        chat = self._chat
        match command:
            case "help":
                say(HELP)
            case "system":
                chat.conversation.system, chat.conversation.dropped, self._system_flag = text, 0, ""
                say(f"The system prompt is {'set' if text else 'removed'}.", dim=True)
            case "set" if text:
                say(self._settings.change(text), dim=True)
            case "set":
                say(self._settings.table())
            case "show":
                say(show(text, self._current, chat.conversation, self._settings))
            case "model" if text:
                self._switch(text)
            case "model":
                say(f"The model is {self._current.name}.")
            case "file":
                self._attach(typed_path(text))
            case "image":
                self._attach_picture(typed_path(text))
            case "undo":
                say(self._undo(), dim=True)
            case "retry":
                self._retry()
            case "clear":
                self._replace(_Chat(Conversation(chat.conversation.system)))
                say("The chat is cleared. /undo brings it back.", dim=True)
            case "save":
                self._save(typed_path(text))
            case "load":
                self._load(typed_path(text))

    def _ask(self, text: str) -> None:
        """A message that gets no reply is no turn. It waits for /retry, and its files stay unsent."""
        chat = self._chat
        pictures = tuple(file for file in chat.files if isinstance(file, Picture))
        question = Question(text, tuple(file for file in chat.files if isinstance(file, str)), pictures)
        if pictures or chat.conversation.has_pictures:
            self._current.load_projector()
        conversation, reply = replace(chat.conversation), Reply(self._model.ctx)
        refused = False
        try:
            answer(self._model, self._settings, conversation, question, reply)
        except PromptTooLong:
            refused = True
            raise
        finally:
            if reply.complete or reply.answer:
                conversation.turns.append(Turn(question, reply.answer, reply.reasoning))
                chat.conversation, chat.files, chat.unanswered = conversation, [], None
            elif not refused:
                chat.unanswered = text
                say("That message got no answer, so it is not part of the chat.", dim=True)

    def _retry(self) -> None:
        """The old answer stays unless the new one is whole."""
        chat = self._chat
        if chat.unanswered:
            return self._ask(chat.unanswered)
        if not chat.conversation.turns:
            raise VkinferError("There is no message to retry.")
        *earlier, last = chat.conversation.turns
        if chat.conversation.has_pictures:
            self._current.load_projector()
        conversation, reply = replace(chat.conversation, turns=earlier), Reply(self._model.ctx)
        try:
            answer(self._model, self._settings, conversation, last.question, reply)
        finally:
            if reply.complete:
                conversation.turns.append(Turn(last.question, reply.answer, reply.reasoning))
                chat.conversation = conversation
            else:
                say("The earlier answer stays.", dim=True)

    def _undo(self) -> str:
        chat, turns = self._chat, self._chat.conversation.turns
        if chat.files:
            return f"The last {'picture' if isinstance(chat.files.pop(), Picture) else 'file'} is forgotten."
        if chat.unanswered:
            chat.unanswered = None
            return "The last message, which got no reply, is forgotten."
        if chat.replaced and len(turns) == chat.loaded_turns:
            self._chat = chat.replaced
            return f"The earlier chat is back, with {_turns(self._chat.conversation)}."
        if not turns:
            raise VkinferError("There is no message to undo.")
        turns.pop()
        chat.conversation.dropped = 0  # what was dropped may fit again
        return "The last message and its reply are forgotten."

    def _replace(self, chat: _Chat) -> None:
        old = self._chat
        loses_system = old.conversation.system not in ("", chat.conversation.system)
        chat.replaced = old if old.conversation.turns or old.files or old.replaced or loses_system else None
        chat.loaded_turns = len(chat.conversation.turns)
        self._chat = chat

    def _switch(self, typed: str) -> None:
        path = str(typed_path(typed))
        self._current.switch(path if is_file(path) else typed)
        self._settings.adopt(self._model.sampling)
        self._chat.conversation.dropped = 0  # what was dropped may fit in this model's context
        say(f"The chat goes on with {self._current.name}.", dim=True)

    def _attach(self, path: Path) -> None:
        text = read_text(path)
        if not text.strip():
            raise VkinferError(f"{path} is empty. Give a file that holds text.")
        self._model.prompter.refuse_far_too_long(text, str(path))
        count, ctx = len(self._model.tokenizer.encode(text)), self._model.ctx
        if count >= ctx:
            raise PromptTooLong(f"{path} has {count} tokens, but the context holds {ctx}. Shorten it, or raise --ctx.")
        self._chat.files.append(attachment(path.name.encode(errors="replace").decode(), text))
        say(f"{path} ({count} tokens) will go with the next message.", dim=True)

    def _attach_picture(self, path: Path) -> None:
        picture = Picture.read(path)
        self._current.load_projector()
        count, ctx = count_tokens(self._model.prompter.require_cutter(), picture), self._model.ctx
        if count >= ctx:
            raise PromptTooLong(f"{path} takes {count} tokens, but the context holds {ctx}. Raise --ctx.")
        self._chat.files.append(picture)
        say(f"{path} ({count} tokens) will go with the next message.", dim=True)

    def _save(self, path: Path) -> None:
        chat = self._chat

        def may_replace(stored: Conversation) -> bool:
            question = f"{path} holds {_turns(stored)} that this chat neither loaded nor saved. Replace it?"
            return as_json(stored) == chat.stored.get(path.resolve()) or self._confirm(question)

        save_chat(chat.conversation, path, may_replace)
        chat.stored[path.resolve()] = as_json(chat.conversation)
        unsent = f" The unsent {chat.unsent} is not in it." if chat.files else ""
        say(f"Saved {_turns(chat.conversation)} to {path}.{unsent}", dim=True)

    def _load(self, path: Path) -> None:
        stored = load_chat(path)
        chat = _Chat(Conversation(self._system_flag or stored.system, [*stored.turns]), self._chat.files)
        if stored.system in ("", chat.conversation.system):
            chat.stored[path.resolve()] = as_json(stored)
        else:  # so saving there would lose its system prompt
            say(f"--system is used in place of the system prompt in {path}.")
        self._chat.files = []
        self._replace(chat)
        say(f"Loaded {_turns(stored)} from {path}.", dim=True)

    def _rescue(self) -> None:
        """Saves the latest chat that has turns, which may be one that only /undo would bring back."""
        chat: _Chat | None = self._chat
        while chat and not chat.conversation.turns:
            chat = chat.replaced
        if chat:
            say(f"The chat can't go on, so it is saved. To resume it, type: /load {rescue_chat(chat.conversation)}")


def _turns(conversation: Conversation) -> str:
    return "1 turn" if len(conversation.turns) == 1 else f"{len(conversation.turns)} turns"
