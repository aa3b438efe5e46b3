"""The arguments of the Python API's `generate` and `chat`: their types, their checks, and the request they make."""

import json
import math
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from vkinfer.engine.request import Chat, Effort, Infill, Request, SamplingOptions, Tool
from vkinfer.errors import VkinferError
from vkinfer.ops.sample import MOST_LOGPROBS
from vkinfer.pictures.picture import Picture

ToolChoice = Literal["auto", "none", "required"]
Messages = Iterable[Mapping[str, Any]]

_OTHER_MEDIA = ("audio", "input_audio", "video", "file", "input_file")


class Options(TypedDict, total=False):
    """The keywords that `generate` and `chat` share. None stands for the default; docs/python.md explains each."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | Mapping[int | str, float] | None
    stop: str | Collection[str] | None
    ignore_eos: bool | None
    schema: Mapping[str, Any] | None
    grammar: str | None
    logprobs: int | None


class GenerateOptions(Options, total=False):
    echo: bool | None
    suffix: str | None


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: ToolChoice | None
    allowed_tools: Collection[str] | None
    parallel_tool_calls: bool | None
    reasoning_effort: Effort | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class _Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, kind) for item in value)


def _is_json_object(value: object) -> bool:
    try:
        return isinstance(value, Mapping) and bool(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return False


def _are_biases(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        (_is_whole(key) or isinstance(key, str)) and _NUMBER.holds(bias) and (bias == -math.inf or abs(bias) <= 1e6)
        for key, bias in value.items()
    )


def _one_of(choices: Sequence[str]) -> _Rule:
    return _Rule(f"one of {', '.join(map(repr, choices))}", lambda value: isinstance(value, str) and value in choices)


_NUMBER = _Rule("a number", lambda value: isinstance(value, Real))
_WHOLE = _Rule("a whole number", _is_whole)
_SWITCH = _Rule("True or False", lambda value: isinstance(value, bool))
_TEXT = _Rule("a string", lambda value: isinstance(value, str))
_SCHEMA = _Rule("a JSON schema as a dict of plain JSON values", _is_json_object)

# `Sampling` checks the ranges of its own settings.
_RULES = {
    **dict.fromkeys(
        ("temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"), _NUMBER
    ),
    **dict.fromkeys(("top_k", "repeat_last_n", "seed"), _WHOLE),
    **dict.fromkeys(("ignore_eos", "echo", "parallel_tool_calls", "continue_final_message", "strict"), _SWITCH),
    **dict.fromkeys(("grammar", "suffix", "name", "description"), _TEXT),
    **dict.fromkeys(("schema", "parameters"), _SCHEMA),
    "max_tokens": _Rule("a whole number, 0 or more", lambda value: _is_whole(value) and value >= 0),
    "think": _Rule("True, False or None", lambda value: isinstance(value, Integral) and value in (0, 1)),
    "logit_bias": _Rule("a dict from token ids or texts to numbers within a million, or to -inf", _are_biases),
    "stop": _Rule("a string or a list of them", lambda value: isinstance(value, str) or _is_list_of(str, value)),
    "logprobs": _Rule(
        f"a number of alternatives from 0 to {MOST_LOGPROBS}", lambda n: _is_whole(n) and 0 <= n <= MOST_LOGPROBS
    ),
    "tools": _Rule(
        "a list of dicts that describe functions in plain JSON values",
        lambda value: _is_list_of(Mapping, value) and all(map(_is_json_object, value)),
    ),
    "tool_choice": _one_of(get_args(ToolChoice)),
    "allowed_tools": _Rule("a list of the names of tools", lambda value: _is_list_of(str, value)),
    "reasoning_effort": _one_of(get_args(Effort)),
    "chat_template_kwargs": _Rule(
        "a dict of plain JSON values by their names",
        lambda value: _is_json_object(value) and _is_list_of(str, [*value]),
    ),
}


class Arguments:
    """The checked arguments of one call. They make the request for a prompt, or those for many."""

    def __init__(self, max_tokens: int | None, think: bool | None, options: Mapping[str, Any], kind: type) -> None:
        """`kind` is `GenerateOptions` or `ChatOptions`."""
        self._given = given = _checked(options, kind.__annotations__)
        given |= _checked({"max_tokens": max_tokens, "think": think}, ("max_tokens", "think"))
        self._tools = [_tool(each) for each in given.get("tools", ())]
        names = {tool.name for tool in self._tools}
        if given.get("tool_choice") == "required" and not names:
            raise VkinferError("A call is required, but there are no `tools` to call.")
        if "allowed_tools" in given and not (given["allowed_tools"] and names.issuperset(given["allowed_tools"])):
            raise VkinferError("`allowed_tools` must name one or more of the functions in `tools`.")

    def for_prompt(self, prompt: str | Iterable[int]) -> Request:
        if suffix := self._given.get("suffix"):
            if not isinstance(prompt, str) or self._given.get("echo"):
                raise VkinferError("A `suffix` needs a prompt that is text, and no `echo`.")
            return self.request(Infill(prompt, suffix))
        if isinstance(prompt, bytes | bytearray):
            raise VkinferError("The prompt is bytes. Decode it to a text, or give a list of token ids.")
        return self.request(prompt if isinstance(prompt, str) else token_ids(prompt))

    def for_chat(self, messages: Messages) -> Request:
        given = self._given
        chat = Chat(
            _messages(messages),
            self._tools,
            given.get("tool_choice", "auto"),
            given.get("allowed_tools"),
            given.get("parallel_tool_calls", True),
            given.get("think"),
            given.get("reasoning_effort"),
            given.get("chat_template_kwargs", {}),
            given.get("continue_final_message"),
        )
        return self.request(chat)

    def request(self, prompt: Chat | Infill | str | Sequence[int]) -> Request:
        given, stop = self._given, self._given.get("stop", ())
        return Request(
            prompt,
            given.get("max_tokens"),
            [stop] if isinstance(stop, str) else list(stop),
            given.get("ignore_eos", False),
            SamplingOptions(**{field.name: given.get(field.name) for field in fields(SamplingOptions)}),
            given.get("logit_bias", {}),
            _plain(given["schema"]) if "schema" in given else None,
            given.get("grammar"),
            given.get("logprobs"),
            given.get("echo", False),
        )


def token_ids(ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise VkinferError(f"Token ids must be a sequence of whole numbers, not {reprlib.repr(ids)}.") from None


def _checked(given: Mapping[str, Any], known: Collection[str], what: str = "option") -> dict[str, Any]:
    """Returns the values that aren't None, once each has a known name and obeys its rule."""
    for name, value in given.items():
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            hint = f"Did you mean `{close[0]}`?" if close else f"There are {', '.join(known)}."
            raise VkinferError(f"There is no {what} {name!r} here. {hint}")
        if value is not None and not _RULES[name].holds(value):
            raise VkinferError(f"`{name}` must be {_RULES[name].wanted}, not {reprlib.repr(value)}.")
    return {name: value for name, value in given.items() if value is not None}


def _plain(schema: Mapping[str, Any]) -> Any:
    """Returns a copy of the schema in which every array is a list."""
    return json.loads(json.dumps(dict(schema)))


def _tool(described: Mapping[str, Any]) -> Tool:
    """Reads a function's description, with or without OpenAI's wrapper of `type` and `function`."""
    function = described.get("function", described)
    if described.get("type", "function") != "function" or not isinstance(function, Mapping) or not function.get("name"):
        raise VkinferError('A tool must be like {"name": "weather", "description": "...", "parameters": {...}}.')
    function = {key: value for key, value in function.items() if key != "type"}
    given = _checked(function, [field.name for field in fields(Tool)], "key of a tool")
    return Tool(**given | ({"parameters": _plain(given["parameters"])} if "parameters" in given else {}))


def _messages(given: Messages) -> list[Mapping[str, Any]]:
    """Returns the messages as a list, once their calls and parts are known to be what a template can take."""
    messages = list(given) if isinstance(given, Iterable) else []
    if not messages or not _is_list_of(Mapping, messages):
        raise VkinferError('A chat must be a list of one or more messages like {"role": "user", "content": "Hi"}.')
    for message in messages:
        calls = message.get("tool_calls")
        if not all(isinstance(message.get(key), str | None) for key in ("reasoning", "reasoning_content")):
            raise VkinferError("A message's reasoning must be a string.")
        if not (calls is None or (isinstance(calls, list | tuple) and all(map(_is_call, calls)))):
            raise VkinferError('`tool_calls` must be a list like [{"function": {"name": "f", "arguments": "{}"}}].')
    return list(map(_with_pictures, messages))


def _with_pictures(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The message with a `Picture` for each part that is one. Those in `images`, as Ollama has them, come first."""
    content, images = message.get("content"), message.get("images")
    if not isinstance(images, list | tuple | None):
        raise VkinferError("A message's `images` must be a list of pictures.")
    if not images and not isinstance(content, list):
        return message
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": [*map(Picture.of, images or ()), *map(_part, parts)]}


def _part(part: Any) -> Any:
    """Only transformers' form of a picture may name a file. OpenAI's often comes from outside the program."""
    match part:
        case {"type": "image", "image": given} | {"type": "image", "path": given}:
            return Picture.of(given)
        case {"type": "image", "url": str(data)} | {"type": "image", "base64": str(data)}:
            return Picture.from_base64(data)
        case {"type": "image_url" | "input_image", "image_url": {"url": str(data)} | str(data)}:
            return Picture.from_base64(data)
        case {"type": "image" | "image_url" | "input_image"}:
            raise VkinferError('A picture must be a part like {"type": "image", "image": "cat.jpg"}.')
        case {"type": kind} if kind in _OTHER_MEDIA:
            raise VkinferError(f"vkinfer reads only text and pictures, and a message has a part of the type {kind!r}.")
    return part


def _is_call(call: object) -> bool:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        return False
    return isinstance(arguments := function.get("arguments"), str | None) or _is_json_object(arguments)
