"""Saved chats: `{"format": "vkinfer-chat", "version": 1, "messages": [{"role": ..., "content": ...}, ...]}`.

In version 2 a user's message may have `images`, a list of data URLs. Only a chat with pictures is saved as that.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from vkinfer.atomic import atomic_write
from vkinfer.cli.chat.conversation import Conversation, Messages, Question, Turn
from vkinfer.cli.inputs import MAX_CHARACTERS, parse_json, read_text
from vkinfer.errors import VkinferError
from vkinfer.pictures.picture import Picture

FORMAT, VERSIONS = "vkinfer-chat", (1, 2)
_MOST_BYTES = 512 << 20  # a hundred photos


def save_chat(conversation: Conversation, path: Path, may_replace: Callable[[Conversation], bool]) -> None:
    """Writes a file that only its owner can read, whole or not at all.

    It replaces nothing but a saved chat, and only one that `may_replace` agrees to.
    """
    if len(data := as_json(conversation).encode()) > _MOST_BYTES:
        raise VkinferError(f"The chat is larger than the {_MOST_BYTES >> 20} MiB that /load reads.")
    try:
        if path.exists():
            _require_replaceable(path, may_replace)
        with atomic_write(path, 0o600) as partial:
            partial.write_bytes(data)
    except OSError as error:
        raise VkinferError(f"Cannot save to {path}: {error.strerror}. Choose another place.") from error


def rescue_chat(conversation: Conversation) -> Path:
    """Saves a chat that can't go on under a new name, in a place that outlasts a reboot if there is one."""
    folder: Path | None
    try:
        folder = user_state_path("vkinfer", ensure_exists=True)
    except OSError:
        folder = None
    folder = folder if folder and os.access(folder, os.W_OK) else None
    descriptor, name = tempfile.mkstemp(".json", time.strftime("chat-%Y-%m-%d-"), folder)  # its mode is 0600
    with os.fdopen(descriptor, "wb") as file:
        file.write(as_json(conversation).encode())
        file.flush()
        os.fsync(descriptor)
    return Path(name)


def load_chat(path: Path) -> Conversation:
    try:
        has_pictures = MAX_CHARACTERS < path.stat().st_size <= _MOST_BYTES  # or it wouldn't be so large
        saved = parse_json(path.read_text("utf-8-sig") if has_pictures else read_text(path))
    except ValueError as error:
        raise _not_a_chat(path, str(error)) from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT or not isinstance(saved.get("messages"), list):
        raise _not_a_chat(path, f'it needs "format": "{FORMAT}" and a list of "messages"')
    if not isinstance(version := saved.get("version"), int | float):
        raise _not_a_chat(path, 'it needs a number as its "version"')
    if version not in VERSIONS:
        raise VkinferError(
            f"{path} is a chat of version {version!r:.20}, and this vkinfer reads 1 and 2. Upgrade vkinfer."
        )

    conversation, question, expected = Conversation(), Question(""), "user"
    for number, message in enumerate(saved["messages"], 1):
        if not isinstance(message, dict) or not _is_text(message.get("content")):
            raise _not_a_chat(path, f'message {number} has no text as its "content"')
        role, content, reasoning = message.get("role"), message["content"], message.get("reasoning_content") or ""
        if not _is_text(reasoning):
            raise _not_a_chat(path, f'message {number} has no text as its "reasoning_content"')
        if role == "system" and number == 1:
            conversation.system = content
        elif role != expected:
            raise _not_a_chat(path, f'message {number} should have the role "{expected}"')
        elif role == "user":
            question, expected = Question.parse(content, _pictures(message, number, path)), "assistant"
        else:
            conversation.turns.append(Turn(question, content, reasoning))
            expected = "user"
    if expected == "assistant":
        raise _not_a_chat(path, "its last message has no reply")
    return conversation


def as_json(conversation: Conversation) -> str:
    """The text of its file."""
    messages: Messages = [{"role": "system", "content": conversation.system}] if conversation.system else []
    for turn in conversation.turns:
        reasoning = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
        images = {"images": [picture.data_url() for picture in turn.question.pictures]}
        messages += [
            {"role": "user", "content": turn.question.content} | (images if turn.question.pictures else {}),
            {"role": "assistant", "content": turn.answer} | reasoning,
        ]
    version = VERSIONS[conversation.has_pictures]
    return json.dumps({"format": FORMAT, "version": version, "messages": messages}, ensure_ascii=False, indent=2) + "\n"


def _pictures(message: dict[str, Any], number: int, path: Path) -> tuple[Picture, ...]:
    urls = message.get("images", [])
    if not isinstance(urls, list) or not all(isinstance(url, str) for url in urls):
        raise _not_a_chat(path, f'message {number} has no list of data URLs as its "images"')
    try:
        pictures = tuple(map(Picture.from_base64, urls))
        for picture in pictures:
            picture.size()
    except VkinferError:
        raise _not_a_chat(path, f"message {number} has a picture that can't be read") from None
    return pictures


def _require_replaceable(path: Path, may_replace: Callable[[Conversation], bool]) -> None:
    def left_alone(reason: str) -> VkinferError:
        return VkinferError(f"{path} {reason}, so it is left alone. Choose another name.")

    if not path.is_file():
        raise left_alone("is not a regular file")
    if not os.access(path, os.W_OK):  # a rename would not ask
        raise left_alone("is read-only")
    if path.stat().st_size == 0:
        return
    try:
        stored = load_chat(path)
    except VkinferError:
        raise left_alone("exists and is not a saved chat") from None
    if not may_replace(stored):
        raise left_alone("holds messages that this chat neither loaded nor saved")


def _is_text(value: Any) -> bool:
    """JSON can spell half a surrogate pair, which no tokenizer takes."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _not_a_chat(path: Path, reason: str) -> VkinferError:
    return VkinferError(f"{path} is not a saved chat: {reason}. Mend it, or give a file that /save wrote.")
