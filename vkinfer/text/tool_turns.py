"""Ways to put tools, calls and results into a chat, for templates that would leave some of them out."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from vkinfer.text.tool_formats import CallFormat
from vkinfer.text.turns import Chat, Message, joined, text_of

Tool = Mapping[str, Any]
"""{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}"""


def with_instructions(chat: Chat, tools: Sequence[Tool], format: CallFormat) -> Chat:
    """The system prompt lists the tools, and says how to call one."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = format.shape.replace("NAME", "function_name").replace("ARGUMENTS", format.spell({"parameter": "value"}))
    text = f"You can call these functions:\n{listed}\n\nTo call one, write this, and wait for its result:\n{example}"
    if chat[0]["role"] == "system":
        return [{**chat[0], "content": joined(chat[0].get("content"), text)}, *chat[1:]]
    return [{"role": "system", "content": text}, *chat]


def with_schema_in_description(tool: Tool, keep_parameters: bool) -> Tool:
    function = tool["function"]
    schema = json.dumps(function.get("parameters"), ensure_ascii=False)
    changed = {"description": joined(function.get("description"), f"The JSON schema of its arguments: {schema}")}
    changed |= {} if keep_parameters else {"parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {**function, **changed}}


def map_calls(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    """`change` gets the `function` of each call."""

    def changed(message: Message) -> Message:
        return {**message, "tool_calls": [{**c, "function": change(c["function"])} for c in message["tool_calls"]]}

    return [changed(message) if message.get("tool_calls") else message for message in chat]


def with_short_ids(chat: Chat) -> Chat:
    """Mistral's templates insist on nine letters or digits."""

    def short(id: Any) -> str:
        fits = isinstance(id, str) and re.fullmatch("[a-zA-Z0-9]{9}", id)
        return id if fits else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    def changed(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [{**call, "id": short(call.get("id"))} for call in calls]}
        return {**message, "tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message

    return [changed(message) for message in chat]


def with_names_in_ids(chat: Chat) -> Chat:
    """Kimi's templates show only a call's id, which the model expects to be functions.NAME:NUMBER."""
    changed: list[Message] = []
    numbers = count()
    for message, results in _rounds(chat):
        calls = [{**c, "id": f"functions.{c['function'].get('name')}:{next(numbers)}"} for c in _calls(message)]
        changed.append({**message, "tool_calls": calls} if calls else message)
        changed += [{**result, "tool_call_id": c["id"]} for c, result in zip(calls, results, strict=True) if result]
    return changed


def _calls(message: Message) -> Sequence[Message]:
    return message.get("tool_calls") or ()


def with_named_results(chat: Chat) -> Chat:
    """Each result has the name of its function, and comes in the order of the calls, by which templates match them."""
    named: list[Message] = []
    for message, results in _rounds(chat):
        named.append(message)
        for call, result in zip(message.get("tool_calls") or (), results, strict=False):
            named += [{"name": call["function"].get("name"), **result}] if result else []
    return named


def text_before_calls(chat: Chat) -> Chat:
    """A message that has both becomes two."""
    apart: list[Message] = []
    for message in chat:
        if message.get("tool_calls") and text_of(message.get("content")).strip():
            apart += [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
        else:
            apart.append(message)
    return apart


def one_call_at_a_time(chat: Chat) -> Chat:
    """Each call is a message of its own, and its result follows it."""
    apart: list[Message] = []
    for message, results in _rounds(chat):
        apart += [] if results else [message]
        for index, result in enumerate(results):
            rest = {"role": "assistant", "content": ""} if index else message
            apart += [{**rest, "tool_calls": [message["tool_calls"][index]]}, *([result] if result else [])]
    return apart


def results_in_calls(chat: Chat) -> Chat:
    """Gemma 4's own form, in which results are part of the message that made the calls."""
    merged: list[Message] = []
    for message, results in _rounds(chat):
        responses = [{"name": each.get("name"), "response": text_of(each.get("content"))} for each in results if each]
        merged.append({**message, "tool_responses": responses} if responses else message)
    return merged


def calls_as_text(chat: Chat, format: CallFormat) -> Chat:
    def written(call: Message) -> str:
        name, arguments = call["function"].get("name"), call["function"].get("arguments", {})
        before, after = format.shape.split("ARGUMENTS")
        text = arguments if isinstance(arguments, str) else format.spell(arguments)
        return before.replace("NAME", str(name), 1) + text + after

    def changed(message: Message) -> Message:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": joined(message.get("content"), "\n".join(map(written, message["tool_calls"])))}

    return [changed(message) if message.get("tool_calls") else message for message in chat]


def results_as_text(chat: Chat, only_strays: bool = False) -> Chat:
    """The user passes on the results, and whatever has an unknown role. A stray one answers no call before it."""
    changed: list[Message] = []
    owed, passed_on = 0, False
    for message in chat:
        role, owed = message["role"], owed - 1
        if role in ("system", "user", "assistant") or (only_strays and role == "tool" and owed >= 0):
            changed.append(message)
            owed, passed_on = owed if role == "tool" else len(message.get("tool_calls") or ()), False
            continue
        text = text_of(message.get("content"))
        text = f"<tool_response>\n{text}\n</tool_response>" if role == "tool" else f"{role}: {text}"
        changed.append({"role": "user", "content": joined(changed.pop()["content"] if passed_on else "", text)})
        passed_on = True
    return changed


def _rounds(chat: Chat) -> Iterator[tuple[Message, list[Message | None]]]:
    """Each message, with a result or None for each of its calls. A result that answers no call is a message too."""
    at = 0
    while at < len(chat):
        message, start = chat[at], at + 1
        at, calls = start, message.get("tool_calls") or ()
        while calls and at < len(chat) and chat[at]["role"] == "tool":
            at += 1
        places = {str(call.get("id")): index for index, call in reversed(list(enumerate(calls)))}
        results: list[Message | None] = [None] * len(calls)
        others = []
        for result in chat[start:at]:
            index = places.pop(str(result.get("tool_call_id")), None)
            if index is None:
                others.append(result)
            else:
                results[index] = result
        others.reverse()
        yield message, [result or (others.pop() if others else None) for result in results]
        yield from ((result, []) for result in reversed(others))
