"""How each family of models writes a call of a tool.

<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>                             (Qwen2.5, Qwen3)
<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>        (Qwen3.5, Qwen3-Coder)
{"name": "f", "parameters": {"x": 1}}                                                       (Llama 3)
<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>                                        (Gemma 4)
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>           (gpt-oss)
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Functions = Mapping[str, Mapping[str, Any]]
"""The schema of each function's arguments, by its name."""

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates show values to the model this way


@dataclass(frozen=True)
class CallFormat:
    opener: str
    closer: str
    """Where there is none, the end of the reply closes the call."""
    parse: Callable[[str, Functions], tuple[Any, Any]]
    """From the text between the two to the name and the arguments. It raises ValueError if that is malformed."""
    whole_answer: bool = False
    """Whether only the start of an answer can open a call."""


def _bare(text: str, functions: Functions) -> tuple[Any, Any]:
    name, arguments = _named(json.loads("{" + text))
    if not isinstance(name, str) or name not in functions:
        raise ValueError("an answer that happens to be JSON")
    return name, arguments


def _named(call: Any) -> tuple[Any, Any]:
    if not isinstance(call, dict):
        raise ValueError("not an object")
    return call.get("name"), call.get("arguments", call.get("parameters", {}))


def _qwen(text: str, functions: Functions) -> tuple[Any, Any]:
    if not text.lstrip().startswith("<"):
        return _named(json.loads(text))
    name, body = _match(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text)
    schemas = functions.get(name, {}).get("properties")
    pairs = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", body, re.DOTALL)
    if body.strip() and not pairs:
        raise ValueError("no parameters")
    return name, {key: _typed(value, schemas.get(key) if isinstance(schemas, dict) else None) for key, value in pairs}


def _typed(text: str, schema: Any) -> Any:
    """This format writes the string "1" and the number 1 alike, so only the schema tells them apart."""
    types = _types(schema)
    if "string" in types and not ("null" in types and text in ("None", "null")):
        return text
    try:
        return json.loads(_PYTHON_WORDS.get(text, text))
    except ValueError:
        return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own, options = schema.get("type"), schema.get("anyOf")
    others = [kind for option in options for kind in _types(option)] if isinstance(options, list) else []
    return (own if isinstance(own, list) else [own]) + others


def _gemma(text: str, functions: Functions) -> tuple[Any, Any]:
    """JSON, but for a token in place of quotes, nothing escaped and bare keys."""
    name, body = _match(r"\s*call:([^{\s]+)(\{.*\})\s*", text)
    parts = body.split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    keyed = (re.sub(r"(?<=[{,])([^:,{}\[\]]+):", lambda key: f"{json.dumps(key[1].strip())}:", p) for p in parts[::2])
    parts[::2] = (re.sub(r"(?<=[:,\[])None(?=[,}\]])", "null", part) for part in keyed)
    return name, json.loads("".join(parts))


def _harmony(text: str, functions: Functions) -> tuple[Any, Any]:
    name, body = _match(r"([^\s<]++).*?<\|message\|>(.*)", text)
    return name, json.loads(body)


def _match(pattern: str, text: str) -> tuple[str, ...]:
    if match := re.fullmatch(pattern, text, re.DOTALL):
        return match.groups()
    raise ValueError("malformed")


BARE_JSON = CallFormat("{", "", _bare, whole_answer=True)

_BY_SIGN = {
    "<|tool_call>": CallFormat("<|tool_call>", "<tool_call|>", _gemma),
    "<tool_call>": CallFormat("<tool_call>", "</tool_call>", _qwen),
    "<|call|>": CallFormat("to=functions.", "<|call|>", _harmony),
    "ipython": BARE_JSON,
}


def call_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model."""
    return next((format for sign, format in _BY_SIGN.items() if sign in template), None)
