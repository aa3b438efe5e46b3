"""What is the same in every request of a conversation, so that all of them can go to the replica with its prefix."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from vkinfer.server.bodies import Echoed, parse
from vkinfer.server.dialects.ollama import from_context
from vkinfer.server.errors import ApiError

OPENING = 256
"""The tokens of a raw prompt that count, at four characters each. A shorter one is cheap to compute again."""


class Clues(Echoed):
    """The fields of any dialect's body that routing looks at. It is for the replica to refuse a bad one."""

    messages: Any = None
    input: Any = None
    prompt: Any = None
    context: Any = None
    prompt_cache_key: Any = None
    previous_response_id: Any = None

    @classmethod
    def of(cls, body: bytes) -> "Clues":
        try:
            return parse(cls, body)[0]
        except ApiError:
            return cls()

    @property
    def previous(self) -> str:
        """The id of the stored response that it goes on from, if any."""
        return self.previous_response_id if isinstance(self.previous_response_id, str) else ""

    def references(self) -> list[str]:
        """The ids of the stored items that it may refer to."""
        items = _objects(self.input)
        return [item["id"] for item in items if item.keys() <= {"type", "id"} and isinstance(item.get("id"), str)]

    def conversation(self, salt: str, is_chat: bool) -> str:
        """A hash of the user's first message, or of a raw prompt's opening. It is empty if there is neither.

        The system prompt is left out, since clients put the date or a counter there. `is_chat` says that a `prompt` is
        a user's message, as it is to Ollama.
        """
        opening = self._first_message()
        if not opening and isinstance(self.prompt, str):
            opening = self.prompt if is_chat else self.prompt[: 4 * OPENING]
        elif not opening and isinstance(self.prompt, list):
            opening = json.dumps(self.prompt[:OPENING])
        return opening and hashlib.sha256(json.dumps([salt, self.prompt_cache_key, opening]).encode()).hexdigest()

    def _first_message(self) -> str:
        messages = _objects(self.messages) or _objects(self.input)
        with suppress(ApiError, OverflowError, TypeError, ValueError):
            messages += [message.model_dump() for message in from_context(self.context)] if self.context else []
        content = next((message.get("content") for message in messages if message.get("role") == "user"), self.input)
        # A client may send a text as parts in one turn and as a string in the next, and move its marks for caching.
        texts = [content, *(part.get("text") for part in _objects(content))]
        return "".join(text for text in texts if isinstance(text, str))


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
