"""Fits a chat to its template, so that every message, call and tool reaches the prompt.

Templates reject some ordinary chats, and leave parts of others out in silence. No list of such faults would last, so
the template is asked: it renders a chat whose texts are markers, and the markers that come out show what it keeps.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.text import tool_turns
from vkinfer.text.tool_formats import call_format, own_format
from vkinfer.text.tool_turns import Tool
from vkinfer.text.turns import Chat, Message, alternate, fold_systems, merge_systems, text_of

Variables = Mapping[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_USUAL_EFFORTS = ("low", "medium", "high")
_SCHEMA_WORDS = {"description", "type", "properties", "required", "nullable", "items", "enum", "name", "default"}
_FOLDED = "This model's chat template has no system role, so the system prompt opens the user's message."
_ROLES = {"developer": "system", "function": "tool"}


class TemplateRefusal(VkinferError):
    """The template failed on this chat, and may well take another."""


def _marker(name: object) -> str:
    return f"Mark{name}Kram"


def _said(role: str, name: str, /, **more: Any) -> Message:
    return {"role": role, "content": name and _marker(name), **more}


def _round(*names: str, text: str = "") -> list[Message]:
    """A question, a call and a result for each name, an answer, and another question."""
    calls = [
        {"id": f"call_{name * 12}", "type": "function", "function": {"name": "f", "arguments": {"a": _marker(name)}}}
        for name in names
    ]
    results = [_said("tool", name * 2, tool_call_id=f"call_{name * 12}", name="f") for name in names]
    answer = _said("assistant", "answer")
    return [
        _said("user", "question"),
        _said("assistant", text, tool_calls=calls),
        *results,
        answer,
        _said("user", "end"),
    ]


_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
_SPELLINGS: list[Callable[[Chat], Chat]] = [
    lambda chat: chat,
    tool_turns.with_short_ids,
    lambda chat: tool_turns.map_calls(
        chat, lambda f: {**f, "arguments": json.dumps(f["arguments"], ensure_ascii=False)}
    ),
]


class Fitter:
    """For one template, which `run` renders."""

    def __init__(self, source: str, run: Callable[[Chat, Variables], str]) -> None:
        self._source, self._run, self._format = source, run, call_format(source)
        self._listed = lru_cache(maxsize=1024)(self._list)  # a client sends the same tools again and again

    def fit(self, messages: Chat, variables: Variables) -> tuple[Chat, Variables]:
        chat: Chat = [_in_common_words(message) for message in messages]
        if (tools := variables.get("tools")) and isinstance(tools, list):
            if self._lists_tools:
                variables = {**variables, "tools": [self._listed(json.dumps(tool)) for tool in tools]}
            else:
                chat, variables = tool_turns.with_instructions(chat, tools, self._format), {**variables, "tools": None}
        if any(message.get("tool_calls") for message in chat):
            chat = self._fit_calls(self._identified(tool_turns.with_named_results(chat)))
        return self._fit_turns([_with_thinking(message) for message in chat], variables), variables

    def _try(self, chat: Chat, variables: Variables | None = None) -> str:
        """The text, which is empty if the template refuses."""
        try:
            return self._run(chat, {"add_generation_prompt": True, **(variables or {})})
        except TemplateRefusal:
            return ""

    # Reasoning

    def nearest_effort(self, effort: str) -> str:
        """Of two levels that are as near, the higher."""
        return min(reversed(self._efforts), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))

    @cached_property
    def _efforts(self) -> Sequence[str]:
        """The usual levels and those that the template names, without those that it refuses."""
        code = "".join(tag for tag in re.split(r"\{[%{]", self._source) if "effort" in tag.lower())
        levels = [level for level in EFFORTS if level in _USUAL_EFFORTS or re.search(f"[\"']{level}[\"']", code)]
        chat = [_said("user", "question")]
        return [level for level in levels if not code or self._try(chat, {"reasoning_effort": level})] or levels

    # Tools

    @cached_property
    def _lists_tools(self) -> bool:
        chat = [_said("user", "question")]
        return own_format(self._source) is not None and self._try(chat, {"tools": [_TOOL]}) not in ("", self._try(chat))

    def _list(self, encoded: str) -> Tool:
        """The tool as the template is to get it. If that would skip a parameter, the description has them all."""
        tool: Tool = json.loads(encoded)
        if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
            return tool
        function["description"] = function.get("description") or ""
        expected: list[str] = []
        # The description of the arguments as a whole says no more than the function's own.
        schema = function.get("parameters")
        schema = {key: each for key, each in schema.items() if key != "description"} if isinstance(schema, dict) else {}
        marked = {**function, "description": _marker("tool"), "parameters": _marked(schema, expected)}
        text = self._try([_said("user", "question")], {"tools": [{**tool, "function": marked}]})
        if text and (_marker("tool") not in text or all(each in text for each in expected)):
            return tool
        return tool_turns.with_schema_in_description(tool, keep_parameters=bool(text))

    # Calls and results

    def _identified(self, chat: Chat) -> Chat:
        return tool_turns.with_names_in_ids(chat) if self._format.names_in_ids else chat

    def _fit_calls(self, chat: Chat) -> Chat:
        for change in self._changes_to_calls:
            chat = change(chat)
        return chat

    @cached_property
    def _changes_to_calls(self) -> list[Callable[[Chat], Chat]]:
        def as_text(chat: Chat) -> Chat:
            return tool_turns.calls_as_text(chat, self._format)

        def shown(chat: Chat) -> str:
            for change in changes:
                chat = change(chat)
            return self._try(chat, {"tools": [_TOOL]})

        if own_format(self._source) is None:
            return [as_text, tool_turns.results_as_text]
        last = [tool_turns.results_in_calls] if "tool_responses" in self._source else []
        for spelling in [*_SPELLINGS, as_text]:
            changes = [spelling, *last]
            if _marker("a") in (plain := shown(_round("a"))):
                break
        if _marker("aa") not in plain:
            return [as_text, tool_turns.results_as_text]
        if not all(_marker(name) in shown(_round("a", "b")) for name in ("a", "b", "aa", "bb")):
            changes.insert(0, tool_turns.one_call_at_a_time)
        if _marker("text") not in shown(_round("a", text="text")).partition(_marker("a"))[0]:
            changes.insert(0, tool_turns.text_before_calls)
        changes.append(_without_empty_content)
        if not 0 < len(shown(_round("a"))) < len(plain):  # DeepSeek R1's would add an empty turn
            changes.pop()
        return changes

    # Turns

    def _fit_turns(self, chat: Chat, variables: Variables) -> Chat:
        """The least changed chat of which the template keeps every message."""
        roles = ["user", "assistant"]
        if all(m["role"] == roles[at % 2] and isinstance(m.get("content"), str) for at, m in enumerate(chat)):
            return chat
        expected: list[str] = []
        marked = self._identified([_marked_message(message, expected) for message in chat])
        tried: list[Chat] = []
        for change, folds in self._changes_to_turns():
            if (changed := change(marked)) not in tried and changed:
                tried.append(changed)
                text = self._try(changed, variables)
                if text and set(expected) <= set(re.findall(_marker(r"\d+"), text)):
                    if folds:
                        warnings.warn(_FOLDED, VkinferWarning, stacklevel=1)
                    return change(chat)
        if self._keeps_history and self._try(marked, variables):
            raise VkinferError(
                "This model's chat template would leave a message out. Give another with --chat-template."
            )
        return chat

    def _changes_to_turns(self) -> Iterator[tuple[Callable[[Chat], Chat], bool]]:
        """From the mildest on, each with whether it folds system messages into the user's."""

        def plain(chat: Chat) -> Chat:
            chat = tool_turns.results_as_text(tool_turns.calls_as_text(chat, self._format))
            return [{**message, "content": text_of(message.get("content"))} for message in chat]

        results: list[Callable[[Chat], Chat]] = [
            lambda chat: chat,
            lambda chat: tool_turns.results_as_text(chat, only_strays=True),
            plain,
        ]
        systems = [None, (False, False), (False, True), (True, False), (True, True)]
        for first, folded, alternates in product(results, systems, (False, True)):

            def change(chat: Chat, first: Any = first, folded: Any = folded, alternates: bool = alternates) -> Chat:
                chat = fold_systems(merge_systems(first(chat)), *folded) if folded else first(chat)
                return alternate(chat) if alternates else chat

            yield change, any(folded or ())

    @cached_property
    def _keeps_history(self) -> bool:
        """One that shows only the last message, say, does so on purpose."""
        text = self._try([_said("user", "a"), _said("assistant", "b"), _said("user", "c")])
        return all(_marker(name) in text for name in "abc")


def _in_common_words(message: Message) -> Message:
    """With the roles, keys and types that templates know."""
    common = {**message, "role": _ROLES.get(message["role"], message["role"]), "content": message.get("content") or ""}
    if reasoning := common.pop("reasoning", None):
        common.setdefault("reasoning_content", reasoning)
    if calls := common.pop("tool_calls", None):
        if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
            raise VkinferError("A message's 'tool_calls' must be a list of objects.")
        common["tool_calls"] = [{"type": "function", **c, "function": _function(c.get("function", c))} for c in calls]
    return common


def _function(function: Any) -> Message:
    """Templates need the arguments as an object. What isn't one is still shown to the model, which may do better."""
    if not isinstance(function, Mapping):
        raise VkinferError("The 'function' of an earlier call must be an object.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = {"arguments": arguments}
    return {**function, "arguments": arguments if isinstance(arguments, Mapping) else {"arguments": arguments}}


def _with_thinking(message: Message) -> Message:
    """gpt-oss has its own name for reasoning, and refuses it beside text."""
    reasoning = message.get("reasoning_content")
    return {"thinking": reasoning, **message} if reasoning and not message.get("content") else message


def _without_empty_content(chat: Chat) -> Chat:
    return [{**m, "content": m.get("content") or None} if m.get("tool_calls") else m for m in chat]


def _new_marker(expected: list[str]) -> str:
    expected.append(_marker(len(expected)))
    return expected[-1]


def _marked_message(message: Message, expected: list[str]) -> Message:
    """A message whose text and whose calls' names are markers. They are added to `expected`."""
    (message,) = tool_turns.map_calls([message], lambda function: {**function, "name": _new_marker(expected)})
    if not (content := message.get("content")):
        return message
    marker = _new_marker(expected)
    return {**message, "content": [{"type": "text", "text": marker}] if isinstance(content, list) else marker}


def _marked(schema: Any, expected: list[str]) -> Any:
    """A schema whose descriptions and listed strings are markers. They are added to `expected`, with its names."""
    if isinstance(schema, list):
        return [_marked(item, expected) for item in schema]
    if not isinstance(schema, dict):
        return schema
    marked: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            expected += [name for name in value if name.isidentifier()]
            # A name like these is in any prompt, so only a description shows whether its property is.
            value = {
                k: {**v, "description": k} if k in _SCHEMA_WORDS and isinstance(v, dict) else v
                for k, v in value.items()
            }
            marked[keyword] = {name: _marked(own, expected) for name, own in value.items()}
        elif keyword in ("description", "const") and isinstance(value, str) and value:
            marked[keyword] = _new_marker(expected)
        elif keyword == "enum" and isinstance(value, list):
            marked[keyword] = [_new_marker(expected) if isinstance(item, str) else item for item in value[:3]]
        else:
            marked[keyword] = value if keyword in ("default", "examples") else _marked(value, expected)
    return marked
