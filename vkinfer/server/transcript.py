"""Makes a chat's messages for the APIs that send a turn as separate parts: reasoning, text, calls and results."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from vkinfer.engine.request import Call, Content, Message, content_of
from vkinfer.errors import VkinferError
from vkinfer.pictures.picture import Picture
from vkinfer.server.errors import ApiError

_PACKED = "vkinfer:"


@dataclass
class _Turn:
    """The assistant's parts between two messages from anyone else. Templates want them as one message."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


class Transcript:
    """A chat that is being put together, part by part."""

    def __init__(self) -> None:
        self._entries: list[Message | _Turn] = []
        self._names: dict[str, str] = defaultdict(str)

    def say(self, role: Literal["system", "user", "assistant"], content: Content) -> None:
        if role != "assistant":
            self._entries.append(Message(role, content))
        elif isinstance(content, str):
            self._turn().texts.append(content)
        else:
            raise ApiError(400, "The assistant's message can't have a picture. Put it in the user's.")

    def reason(self, text: str) -> None:
        self._turn().reasoning.append(text)

    def call(self, call: Call) -> None:
        self._turn().calls.append(call)
        self._names[call.id] = call.name

    def result(self, call_id: str, content: Content) -> None:
        self._entries.append(Message("tool", content, call_id=call_id, name=self._names[call_id]))

    def messages(self, past_turns: int | None = None) -> list[Message]:
        """With `past_turns`, reasoning is left out where more than that many of the user's messages follow it."""
        messages, later = [], 0
        for entry in reversed(self._entries):
            if isinstance(entry, _Turn):
                kept = entry.reasoning if past_turns is None or later <= past_turns else []
                entry = Message("assistant", _joined(entry.texts), _joined(kept), entry.calls)
            later += entry.role == "user"
            messages.append(entry)
        return messages[::-1]

    def _turn(self) -> _Turn:
        if not self._entries or not isinstance(turn := self._entries[-1], _Turn):
            self._entries.append(turn := _Turn())
        return turn


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))


def pack_reasoning(text: str) -> str:
    """For the opaque field in which clients send reasoning back. It is encoded, but not encrypted."""
    return _PACKED + base64.b64encode(text.encode(errors="replace")).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty if another server made it."""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""


def refuse_media(kind: str, param: str) -> NoReturn:
    message = f"vkinfer reads only text and pictures, and the request has {kind}. Leave it out, or send its text."
    raise ApiError(400, message, param)


def picture_from(data: str, param: str) -> Picture:
    """A picture comes as its data. A server that fetched URLs or opened paths would do so for anyone."""
    try:
        return Picture.from_base64(data)
    except VkinferError as error:
        raise ApiError(400, str(error), param) from None


def lines(parts: Sequence[str | Picture]) -> Content:
    """A message's parts as its content, with each text on a line of its own."""
    return content_of(parts, "\n")
