"""A parser for each way in which models write calls of tools. `tool_formats.py` shows them.

Each begins at a call's opener, and writes the arguments as JSON as soon as no further text can change them.
"""

import json
import re
from collections.abc import Mapping
from typing import Protocol

from vkinfer.text.scanner import (
    Malformed,
    Members,
    Parse,
    Scanner,
    Write,
    as_json,
    escaped,
    next_item,
    next_key,
    read_value,
    whole_value,
)
from vkinfer.text.schema import Schema
from vkinfer.text.schema_types import alternatives, json_type, parameters, types_of

Functions = Mapping[str, Schema]
"""The schema of each function's arguments, by its name."""

DEEPSEEK_CALLS, DEEPSEEK_CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
DEEPSEEK_CALL, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
KIMI_CALLS, KIMI_CALLS_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
KIMI_CALL, KIMI_ARGUMENTS, KIMI_CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
LFM_CALLS, LFM_CALLS_END = "<|tool_call_start|>", "<|tool_call_end|>"


class Calls(Protocol):
    """Where a parser puts what it reads."""

    @property
    def functions(self) -> Functions: ...
    def begin(self, name: str) -> None: ...
    def write(self, arguments: str) -> None: ...
    def end(self) -> None: ...


def tagged(scanner: Scanner, calls: Calls) -> Parse[None]:
    """Qwen's and Granite 4's, with JSON or XML between the tags. Models mix the two up, and forget the tags of XML."""
    yield from scanner.take("<tool_call>")
    yield from scanner.spaces()
    if (yield from scanner.take("<function=")):
        yield from _xml_call(scanner, calls)
        calls.end()
        return
    if (yield from scanner.sees("[")):
        yield from _json_list(scanner, calls)
        return
    yield from _json_call(scanner, calls, closer="</tool_call>")
    yield from scanner.run(r"[\s}]")
    if not (yield from scanner.ends_with("</tool_call>", "<tool_call>")):
        raise Malformed
    yield from scanner.take("</tool_call>")
    calls.end()


def bare(scanner: Scanner, calls: Calls) -> Parse[None]:
    """Llama 3's. Only a function's name tells it from an answer that happens to be JSON."""
    yield from _json_call(scanner, calls, known_only=True)
    if not (yield from scanner.ends_with(";", "{")):
        raise Malformed
    calls.end()


def gemma(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.expect("<|tool_call>")
    yield from scanner.expect("call:")
    yield from _arguments(scanner, calls, (yield from scanner.run(r"[^\s{<]")))
    if not (yield from scanner.ends_with("<tool_call|>", "<|tool_call>")):
        raise Malformed
    yield from scanner.take("<tool_call|>")
    calls.end()


def harmony(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.expect("to=functions.")
    name = yield from scanner.run(r"[^\s<]")
    yield from scanner.until(lambda header: None, "<|message|>")
    yield from _arguments(scanner, calls, name)
    if not (yield from scanner.ends_with("<|call|>", "<|end|>")):
        raise Malformed
    calls.end()


def mistral(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.expect("[TOOL_CALLS]")
    yield from scanner.spaces()
    if (yield from scanner.sees("[")):
        yield from _json_list(scanner, calls)
        return
    name = yield from scanner.run(r"[^\s\[{]")
    if (yield from scanner.take("[CALL_ID]")):
        yield from scanner.run(r"\w")
    yield from scanner.take("[ARGS]")
    yield from _arguments(scanner, calls, name)
    yield from scanner.spaces()
    if (yield from scanner.sees(",", "}", '"')):  # a brace too many closed the arguments early
        raise Malformed
    calls.end()


def granite(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.expect("<|tool_call|>")
    yield from _json_list(scanner, calls)


def deepseek(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.take(DEEPSEEK_CALLS)
    yield from scanner.expect(DEEPSEEK_CALL)
    name = (yield from scanner.run("[^<]")).strip()
    yield from scanner.expect(DEEPSEEK_SEPARATOR)
    yield from scanner.spaces()
    name = (yield from scanner.run(r"[^\s{`<]")) or name  # R1 and V3 write the call's type first
    yield from scanner.spaces()
    yield from scanner.take("```")
    yield from scanner.take("json")
    yield from _arguments(scanner, calls, name)
    yield from scanner.run(r"[\s`]")
    if not (yield from scanner.ends_with(DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END)):
        raise Malformed
    yield from scanner.take(DEEPSEEK_CALL_END)
    calls.end()


def glm(scanner: Scanner, calls: Calls) -> Parse[None]:
    """A name, and then each key and each value between tags. As in Qwen's XML, a string has no quotes."""
    yield from scanner.expect("<tool_call>")
    yield from scanner.spaces()
    if (yield from scanner.sees("{", "[", "<function=")):
        yield from tagged(scanner, calls)
        return
    name = yield from scanner.run(r"[^\s<]")
    tag = yield from scanner.expect("<arg_key>", "</tool_call>")
    calls.begin(name)
    calls.write("{")
    root, members = calls.functions.get(name, {}), Members(calls.write)
    while tag == "<arg_key>":
        key = (yield from scanner.run(r"[^<>\n]")).strip()
        yield from scanner.expect("</arg_key>")
        yield from scanner.expect("<arg_value>")
        value = _XmlValue(members.begin(key), alternatives(parameters(root).get(key, {}), root))
        tag = yield from _glm_text(scanner, value.add)
        value.end()
        members.end()
    calls.write("}")
    calls.end()


def _glm_text(scanner: Scanner, write: Write) -> Parse[str]:
    """A value's text, and the tag after it. Nothing is escaped, so its closer is text unless the call goes on."""
    while (yield from scanner.until(write, "</arg_value>", "<arg_key>")) == "</arg_value>":
        start = scanner.at - len("</arg_value>")
        if (yield from scanner.ends_with("<arg_key>", "</tool_call>")):
            return (yield from scanner.expect("<arg_key>", "</tool_call>"))
        write(scanner.text[start : scanner.at])
    raise Malformed  # a closer is missing, or the next key is a part of this value


def kimi(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.take(KIMI_CALLS)
    yield from scanner.expect(KIMI_CALL)
    id = (yield from scanner.run("[^<]")).strip()
    yield from scanner.expect(KIMI_ARGUMENTS)
    yield from _arguments(scanner, calls, re.sub(r"^functions\.|:\d+$", "", id))
    if not (yield from scanner.ends_with(KIMI_CALL_END, KIMI_CALLS_END)):
        raise Malformed
    yield from scanner.take(KIMI_CALL_END)
    calls.end()


def nemotron(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.expect("<TOOLCALL>")
    yield from _json_list(scanner, calls)


def lfm(scanner: Scanner, calls: Calls) -> Parse[None]:
    """A list of calls in Python, with keyword arguments. A system prompt may ask these models for JSON instead."""
    yield from scanner.expect(LFM_CALLS)
    yield from scanner.expect("[")
    first = True
    while (yield from next_item(scanner, "]", first)):
        yield from _json_call(scanner, calls) if (yield from scanner.sees("{")) else _python_call(scanner, calls)
        if not (yield from scanner.ends_with(",", "]")):
            raise Malformed
        calls.end()
        if scanner.at == len(scanner.text):
            return
        first = False
    if first:
        raise Malformed


def _python_call(scanner: Scanner, calls: Calls) -> Parse[None]:
    name = yield from scanner.run(r"[^\s(<\]]")
    yield from scanner.expect("(")
    calls.begin(name)
    calls.write("{")
    members = Members(calls.write)
    while (yield from next_item(scanner, ")", first=not members.values)):
        key = (yield from scanner.run(r"""[^=,()<"'\n]""")).strip()
        yield from scanner.expect("=")
        if not key:
            raise Malformed
        yield from read_value(scanner, members.begin(key))
        members.end()
    calls.write("}")


def _arguments(scanner: Scanner, calls: Calls, name: str) -> Parse[None]:
    yield from scanner.spaces()
    if not (yield from scanner.sees("{")):
        raise Malformed
    calls.begin(name)
    yield from read_value(scanner, calls.write)


def _json_list(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.expect("[")
    while True:
        yield from _json_call(scanner, calls)
        if not (yield from scanner.ends_with(",", "]")):
            raise Malformed
        calls.end()
        if scanner.at == len(scanner.text) or not (yield from next_item(scanner, "]", first=False)):
            return


def _json_call(scanner: Scanner, calls: Calls, closer: str = "", known_only: bool = False) -> Parse[None]:
    """{"name": ..., "arguments": ...}, in any order. Any key but a label may be a misplaced argument."""
    yield from scanner.expect("{")
    name, arguments, begun, first = None, None, False, True
    while (key := (yield from next_key(scanner, first))) is not None:
        yield from scanner.spaces()
        if key == "name" and name is None:
            name = json.loads((yield from whole_value(scanner)))
            if not isinstance(name, str) or (known_only and name not in calls.functions):
                raise Malformed
        elif key in ("arguments", "parameters") and not begun and arguments is None:
            if begun := name is not None and bool((yield from scanner.sees("{"))):
                yield from _arguments(scanner, calls, str(name))
            else:
                arguments = yield from whole_value(scanner)
        elif key in ("id", "type"):
            yield from whole_value(scanner)
        else:
            raise Malformed
        first = False
        yield from scanner.spaces()
        if closer and (yield from scanner.sees(closer)):  # the last brace is missing
            break
    if begun:
        return
    if arguments and arguments.startswith('"'):  # as OpenAI's API has them
        arguments = as_json(json.loads(arguments) or "{}") or ""
    arguments = "{}" if arguments in (None, "null") else str(arguments)
    if name is None or not arguments.startswith("{"):
        raise Malformed
    calls.begin(name)
    calls.write(arguments.encode(errors="backslashreplace").decode())  # a lone surrogate, as JSON spells it


def _xml_call(scanner: Scanner, calls: Calls) -> Parse[None]:
    name = (yield from scanner.run(r"[^<>\n]")).strip(" \"'")
    yield from scanner.expect(">")
    tag = yield from scanner.expect("<parameter=", "</function>")
    calls.begin(name)
    calls.write("{")
    root, members = calls.functions.get(name, {}), Members(calls.write)
    schemas = parameters(root)
    while tag == "<parameter=":
        key = (yield from scanner.run(r"[^<>\n]")).strip(" \"'")
        yield from scanner.expect(">")
        yield from scanner.take("\n")
        value = _XmlValue(members.begin(key), alternatives(schemas.get(key, {}), root))
        unseen = [f"{name}>" for name in schemas if name != key and name not in members.values]
        tag = yield from _xml_text(scanner, value.add, unseen if schemas else None)
        value.end()
        members.end()
    calls.write("}")


def _xml_text(scanner: Scanner, write: Write, unseen: list[str] | None) -> Parse[str]:
    """A parameter's text, up to the tag that follows it, which is returned.

    Nothing is escaped, so a tag is text unless the call can go on from it. `</parameter>` may be doubled. It may also
    be missing, unless the text has other tags in it. `unseen` has the parameters that may follow, if they are known.
    """
    closers, has_tags = ("</parameter>", "</function>"), False
    while True:
        mark = yield from scanner.until(write, *closers, *(f"\n{tag}" for tag in (*closers, "<parameter=")))
        start, tag = scanner.at - len(mark), mark.lstrip()
        is_closed = tag == "</parameter>"
        while tag == "</parameter>":
            yield from scanner.spaces()
            tag = yield from scanner.take(*closers, "<parameter=", "</tool_call>")
        if tag == "</function>":
            ends = yield from scanner.ends_with("</tool_call>", "<tool_call>", "<function=")
            ends = ends or (is_closed and not (yield from scanner.sees(*closers)))
        elif tag == "<parameter=" and not is_closed:
            if unseen is None:
                raise Malformed
            ends = bool((yield from scanner.sees(*unseen)))
        else:
            ends = bool(tag)
        if ends:
            if has_tags and not is_closed:
                raise Malformed
            if tag == "</function>":
                yield from scanner.take("</tool_call>")
            return tag
        write(scanner.text[start : scanner.at])
        has_tags = True


class _XmlValue:
    """XML has the string "1" and the number 1 alike, so only the schema tells them apart."""

    def __init__(self, write: Write, options: list[Schema]) -> None:
        self._write, self._options, self._held = write, options, ""
        self._types = {kind for option in options for kind in types_of(option)}
        self._is_string = False

    def add(self, text: str) -> None:
        self._held += text
        if not self._is_string and self._can_only_be_a_string(self._held.strip()):
            self._is_string = True
            self._write('"')
        if self._is_string:
            self._write(escaped(self._held))
            self._held = ""

    def end(self) -> None:
        if self._is_string:
            self._write('"')
        else:
            self._write(self._other_than_a_string() or f'"{escaped(self._held)}"')

    def _can_only_be_a_string(self, start: str) -> bool:
        if self._types == {"string"}:
            return True
        return len(start) > len("false") and (self._types == {"string", "null"} or start[0] not in "[{-0123456789")

    def _other_than_a_string(self) -> str | None:
        written = as_json(self._held)
        if written is None or any(self._held in option.get("enum", ()) for option in self._options):
            return None
        kind = json_type(json.loads(written))
        fits = kind in self._types or (kind == "integer" and "number" in self._types)
        return written if kind != "string" and (fits or "string" not in self._types) else None
