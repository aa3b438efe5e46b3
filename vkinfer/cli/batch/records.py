"""A JSON record of a batch, and the request that it makes. Its fields have the names that the server takes."""

import json
import math
import warnings
from dataclasses import asdict, replace
from typing import Any

from vkinfer.cli.asking import Asking
from vkinfer.cli.inputs import parse_json
from vkinfer.cli.reply_flags import checked_sampling
from vkinfer.cli.schema_file import bare_schema
from vkinfer.engine.model import Model
from vkinfer.engine.request import Chat, Message, Request, content_of
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.pictures.picture import Picture

Record = dict[str, Any]

ID_FIELDS = ("id", "custom_id")
"""They are copied to the result."""

_FIELDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("prompt", "system", "grammar"), ((str,), "a string")),
    **dict.fromkeys(("max_tokens", "seed", "top_k", "repeat_last_n"), ((int,), "a whole number")),
    **dict.fromkeys(("temperature", "top_p", "min_p"), ((int, float), "a number")),
    **dict.fromkeys(("repeat_penalty", "presence_penalty", "frequency_penalty"), ((int, float), "a number")),
    **dict.fromkeys(("think", "ignore_eos"), ((bool,), "true or false")),
    **dict.fromkeys(("schema", "logit_bias"), ((dict,), "an object")),
    **dict.fromkeys(("messages", "images"), ((list,), "a list")),
    "stop": ((str, list), "a string or a list of strings"),
}
_OTHER_NAMES = {
    **dict.fromkeys(("json_schema", "response_format"), "schema"),
    **dict.fromkeys(("max_completion_tokens", "n_predict"), "max_tokens"),
    "repetition_penalty": "repeat_penalty",
    "temp": "temperature",
}
# Fields of the server that would change the result, each with the value that asks for nothing.
_UNSUPPORTED = {"tools": [], "n": 1, "logprobs": False, "echo": False, "suffix": ""}
_MOST_WARNINGS = 20  # a file may have new fields in every record


def parse_record(line: str) -> Record:
    """A string alone is a prompt. A record of OpenAI's batches has its fields in `body`. A null counts as absent."""
    try:
        value = parse_json(line)
    except ValueError as error:
        raise VkinferError(f"The line is not a record: {str(error).replace('line 1, ', '', 1)}.") from None
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise VkinferError('The line is not a record, which is an object like {"prompt": "Hi"}.')
    if isinstance(value.get("body"), dict):
        value = value["body"] | {name: value.get(name) for name in ID_FIELDS}
    record = {name: each for name, each in value.items() if each is not None}
    try:
        known = [each for name, each in record.items() if _OTHER_NAMES.get(name, name) in (*_FIELDS, *ID_FIELDS)]
        json.dumps(known, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError:
        raise VkinferError("The record has half of a surrogate pair, which is no character. Remove it.") from None
    except (ValueError, RecursionError):
        raise VkinferError("The record has NaN or an infinite number, or nests too deeply. Mend it.") from None
    return record


class RequestMaker:
    """Makes the requests of one batch. `question` follows every prompt."""

    def __init__(self, model: Model, asking: Asking, question: str) -> None:
        self._model, self._asking, self._question = model, asking, question
        self._ignored: set[str] = set()

    def request(self, record: Record) -> Request:
        fields, asking = self._checked(record), self._asking
        if ("prompt" in fields) == ("messages" in fields):
            raise VkinferError('A record needs either a "prompt" or "messages", and not both.')
        if asking.raw and fields.keys() & {"messages", "system", "think"}:
            raise VkinferError('--raw uses no chat template, so a record can\'t have "messages", "system" or "think".')
        pictures = (*asking.pictures, *(Picture.from_base64(str(data)) for data in fields.get("images", ())))
        if pictures and (asking.raw or "messages" in fields):
            raise VkinferError('--image and "images" go with a "prompt", and not with --raw or "messages".')
        if len(fields) > 1:
            system, think = fields.get("system", asking.system), fields.get("think", asking.think)
            asking = Asking(_changed(asking.options, fields), system, think, asking.raw, pictures)
        if "messages" in fields:
            return replace(asking.options, prompt=self._chat(fields["messages"], asking, "system" in fields))
        if not fields["prompt"]:
            raise VkinferError("The prompt is empty.")
        return asking.request(self._model, "\n\n".join(filter(None, (fields["prompt"], self._question))))

    def _chat(self, given: list[Any], asking: Asking, system_is_own: bool) -> Chat:
        """`--system` gives way to a chat's own system message."""
        if not (messages := [_message(each) for each in given]):
            raise VkinferError('"messages" is empty.')
        if asking.system and (system_is_own or messages[0].role != "system"):
            messages.insert(0, Message("system", asking.system))
        if self._question:
            messages.append(Message("user", self._question))
        return Chat(messages, think=asking.think)

    def _checked(self, record: Record) -> Record:
        """The fields that shape the request, by their usual names."""
        fields = {}
        for given, value in record.items():
            if (name := _OTHER_NAMES.get(given, given)) in _FIELDS:
                kinds, described = _FIELDS[name]
                if kinds == (int,) and isinstance(value, float) and value.is_integer():
                    value = int(value)  # a table with gaps in a column writes 40 as 40.0
                if type(value) not in kinds:
                    raise VkinferError(f'"{given}" must be {described}.')
                fields[name] = value
            elif name in _UNSUPPORTED:
                if value != _UNSUPPORTED[name]:
                    raise VkinferError(f'A batch doesn\'t support "{name}". Leave it out, or use the server.')
            elif name not in (*ID_FIELDS, *self._ignored) and len(self._ignored) < _MOST_WARNINGS:
                self._ignored.add(name)
                warnings.warn(f"The records' field {name[:80]!r} is ignored.", VkinferWarning, stacklevel=1)
        return fields


def _message(given: Any) -> Message:
    match given:
        case {"tool_calls": [_, *_]}:
            raise VkinferError("A batch doesn't support calls of tools. Use the server.")
        case {"role": "system" | "developer" | "user" | "assistant" as role, "content": str() | list() as content}:
            parts = [{"text": content}] if isinstance(content, str) else content
            said = list(map(_part, parts))
            reasoning, name = given.get("reasoning_content") or "", given.get("name") or ""
            if None not in said and isinstance(reasoning, str) and isinstance(name, str):
                return Message("system" if role == "developer" else role, content_of(said), reasoning, name=name)
    raise VkinferError('Each message must be like {"role": "user", "content": "Hi"}, or the system\'s or assistant\'s.')


def _part(given: Any) -> Any:
    """A text or a picture, or None. A record is data, and so it can't name a file."""
    match given:
        case {"text": str(text)}:
            return text
        case {"image_url": {"url": str(data)} | str(data)}:
            return Picture.from_base64(data)
    return None


def _changed(options: Request, fields: Record) -> Request:
    """What the flags ask for, with the record's own settings in their place."""
    sampling = {name: fields.get(name, value) for name, value in asdict(options.sampling).items()}
    changes: dict[str, Any] = {"sampling": checked_sampling(sampling)}
    for name, value in fields.items():
        match name:
            case "max_tokens":
                changes[name] = None if value == -1 else value
            case "stop":
                stops = [value] if isinstance(value, str) else value
                if not all(isinstance(stop, str) for stop in stops):
                    raise VkinferError(f'"stop" must be {_FIELDS["stop"][1]}.')
                changes[name] = [stop for stop in stops if stop]
            case "schema":
                changes[name] = None if value == {"type": "text"} else bare_schema(value, "The record's schema")
            case "logit_bias":
                changes[name] = {**options.logit_bias, **dict(map(_bias, value.items()))}
            case "grammar" | "ignore_eos":
                changes[name] = None if value == "" else value
    return replace(options, **changes)


def _bias(item: tuple[str, Any]) -> tuple[int | str, float]:
    """As in the server, a key is a token id or a text, and -100 or false bans it."""
    key, bias = item
    if bias is not False and not (type(bias) in (int, float) and -100 <= bias <= 100):
        raise VkinferError('Each value of "logit_bias" must be a number from -100 to 100, or false.')
    is_id = key.isascii() and key.isdecimal() and len(key) < 10
    return int(key) if is_id else key, -math.inf if bias is False or bias == -100 else bias
