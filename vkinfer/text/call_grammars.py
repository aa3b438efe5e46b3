"""A grammar for each way in which models write calls of tools, in llguidance's dialect of Lark.

llguidance compiles a schema by itself where arguments are JSON. XML, Python's calls and Gemma's notation are not, so
their schemas are translated here. That covers the usual keywords, and a finished call is checked against the rest.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from vkinfer.text.call_parsers import (
    DEEPSEEK_CALL,
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALLS,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_SEPARATOR,
    KIMI_ARGUMENTS,
    KIMI_CALL,
    KIMI_CALL_END,
    KIMI_CALLS,
    KIMI_CALLS_END,
    LFM_CALLS,
    LFM_CALLS_END,
    Functions,
)
from vkinfer.text.scanner import GEMMA_QUOTE
from vkinfer.text.schema import Schema
from vkinfer.text.schema_types import alternatives, types_of

# Free whitespace would let a model that is pushed off its path write spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PYTHON_WORDS = {"True": "boolean", "False": "boolean", "None": "null"}  # as templates show values to the model
_ANYTHING = "(?s:.*)"
_ANY_KEY, _NEWLINE = r"[^<>\n]+", "\n"
_MOST_MEMBERS = 64  # a bit for each says whether it has been written

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[-+]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": r"[-+.a-zA-Z0-9_]+@[-a-zA-Z0-9]+(\.[-a-zA-Z0-9]+)*",
    "uri": "[a-zA-Z][-+.a-zA-Z0-9]*:[!#-;=?-Z_a-z~]*",
}


_Member = Callable[["Rules", str, Any, Schema], str]
"""Gives the rule for one argument, from the pattern of its key (empty for any), its schema and the function's."""


class Rules:
    """A grammar under construction. In its rules, W is a little whitespace."""

    def __init__(self) -> None:
        self._lines = ['%llguidance {"no_forcing": true}', r"W: /[ \n]{1,2}/"]
        self._names: dict[Any, str] = {}
        self._pending: list[tuple[str, Callable[[], str]]] = []

    def lark(self, start: str) -> str:
        for name, make in self._pending:  # it grows meanwhile
            self._lines.append(f"{name}: {make()}")
        return "\n".join([*self._lines, f"start: W? ({start})"])

    def named(self, key: Any, make: Callable[[], str], prefix: str = "r") -> str:
        """The rule for a key. It is made once, and later, so that it may lead back to itself."""
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self._pending.append((self._names[key], make))
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.named(body, lambda: body, "T")

    def json(self, schema: Schema, root: Schema | None = None) -> str:
        """`root` has the definitions, if `schema` is a part of it."""
        definitions = {"$defs": root.get("$defs", {})} if root and '"$ref"' in json.dumps(schema) else {}
        body = f"%json {json.dumps({**schema, **definitions, 'x-guidance': _LAYOUT | schema.get('x-guidance', {})})}"
        return self.named(body, lambda: body)

    def any_order(self, required: list[str], optional: list[str], separator: str) -> str:
        """Each member at most once. A fixed order would cost a model the optional ones that it meant to write later."""
        members = required + optional
        if not members:
            return '""'
        name = self._names[object()] = f"m{len(self._names)}"
        options = (f"{member} {name}_on::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members))
        complete = f"%if is_ones([0:{len(required)}])" if required else ""
        more = f"{separator} {name}::_ %if not(is_ones([0:{len(members)}]))"
        self._lines += [f"{name}::_: " + "\n | ".join(options), f'{name}_on::_: "" {complete}\n | {more}']
        return f"{name}::0x0" if required else f"({name}::0x0)?"


def forced(rules: Rules, functions: Functions) -> str:
    openings = {f'{{"name": {json.dumps(name)}, "arguments": ': schema for name, schema in functions.items()}
    return _any(f'{_text(opening)} {rules.json(schema)} "}}"' for opening, schema in openings.items())


def tagged_json(rules: Rules, functions: Functions) -> str:
    return f'("<tool_call>" W? {_objects(rules, functions)} W? "</tool_call>" W?)+'


def bare(rules: Rules, functions: Functions) -> str:
    call = _objects(rules, functions, "(parameters|arguments)")
    return f'"<|python_tag|>"? {call} (";" W? {call})*'


def mistral_list(rules: Rules, functions: Functions) -> str:
    call = _objects(rules, functions, after='/, ?"id": ?"[a-zA-Z0-9]{9}"/?')
    return f'"[TOOL_CALLS]" W? "[" {call} ("," W? {call})* "]"'


def granite(rules: Rules, functions: Functions) -> str:
    call = _objects(rules, functions)
    return f'"<|tool_call|>" W? "[" {call} ("," W? {call})* "]"'


def mistral(rules: Rules, functions: Functions) -> str:
    call = _by_name(rules, functions, "", r"(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]")
    return f'("[TOOL_CALLS]" {call})+'


def harmony(rules: Rules, functions: Functions) -> str:
    header = r"(<\|channel\|>commentary)?( ?<\|constrain\|>json| json| )?<\|message\|>"
    return _by_name(rules, functions, r"to=functions\.", header)


def deepseek(rules: Rules, functions: Functions) -> str:
    fenced = _by_name(rules, functions, f"function{DEEPSEEK_SEPARATOR}", r"\n```json\n") + r' "\n```"'
    plain = _by_name(rules, functions, "", DEEPSEEK_SEPARATOR)
    call = f'"{DEEPSEEK_CALL}" ({fenced} | {plain}) "{DEEPSEEK_CALL_END}" W?'
    return f'"{DEEPSEEK_CALLS}"? ({call})+ "{DEEPSEEK_CALLS_END}"?'


def tagged_xml(rules: Rules, functions: Functions) -> str:
    calls, as_json = [], {}
    for name, schema in functions.items():
        if bodies := _parameters(rules, schema, _qwen_parameter):
            opening = _text(f"<function={name}>\n")
            calls.append(f'{opening} {bodies} "</function>"')
        else:
            as_json[name] = schema
    bodies = rules.named("xml", lambda: _any(calls)) if calls else ""
    tagged = _any(filter(None, [bodies, as_json and _objects(rules, as_json)]))
    untagged = f' | {bodies} W? ("</tool_call>" W?)?' if calls else ""
    return f'("<tool_call>" W? {tagged} W? "</tool_call>" W?{untagged})+'


def glm(rules: Rules, functions: Functions) -> str:
    calls, as_json = [], {}
    for name, schema in functions.items():
        if bodies := _parameters(rules, schema, _glm_parameter):
            calls.append(f"{_text(name)} W? {bodies}")
        else:
            as_json[name] = schema
    calls += [f"W? {_objects(rules, as_json)} W?"] if as_json else []
    return f'("<tool_call>" {_any(calls)} "</tool_call>" W?)+'


def kimi(rules: Rules, functions: Functions) -> str:
    call = _by_name(rules, functions, r"functions\.", f":[0-9]{{1,4}}{_literal(KIMI_ARGUMENTS)}")
    return f'("{KIMI_CALLS}" W?)? ("{KIMI_CALL}" {call} "{KIMI_CALL_END}" W?)+ "{KIMI_CALLS_END}"?'


def nemotron(rules: Rules, functions: Functions) -> str:
    call = _objects(rules, functions)
    return f'"<TOOLCALL>" W? "[" {call} ("," W? {call})* "]" W? "</TOOLCALL>"'


def lfm(rules: Rules, functions: Functions) -> str:
    calls = []
    for name, schema in functions.items():
        bodies = _parameters(rules, schema, _python_parameter, "/, ?/")
        calls.append(f'{_text(name + "(")} {bodies} ")"' if bodies else _objects(rules, {name: schema}))
    call = rules.named("python", lambda: _any(calls))
    return f'"{LFM_CALLS}" "[" {call} (/, ?/ {call})* "]" "{LFM_CALLS_END}"'


def gemma(rules: Rules, functions: Functions) -> str:
    calls = _any(f"{_text(f'call:{name}')} {_gemma_value(rules, each, each)}" for name, each in functions.items())
    return f'("<|tool_call>" {calls} "<tool_call|>" W?)+'


def _objects(rules: Rules, functions: Functions, key: str = "arguments", after: str = "") -> str:
    """{"name": ..., "arguments": ...}"""
    spelled = {json.dumps(name, ensure_ascii=False): schema for name, schema in functions.items()}
    calls = _by_name(rules, spelled, r'\{[ \n]{0,5}"name": ?', rf',[ \n]{{0,5}}"{key}": ?')
    return rules.named(calls + after, lambda: f"{calls} {after} /\\n?\\}}/")


def _by_name(rules: Rules, functions: Functions, before: str, after: str) -> str:
    """A function's name between two regular expressions, and then its arguments as JSON."""
    return _any(f"{_regex(before + _literal(name) + after)} {rules.json(each)}" for name, each in functions.items())


def _parameters(rules: Rules, root: Schema, member: _Member, separator: str = "") -> str:
    """A function's arguments, in a notation that has each by itself. Empty if there are too many."""
    bodies = []
    for option in alternatives(root, root):
        required, optional, others = _members(option)
        if len(required) + len(optional) > _MOST_MEMBERS:
            return ""
        if others is False:
            groups = [[member(rules, _literal(key), each[key], root) for key in each] for each in (required, optional)]
            bodies.append(rules.any_order(groups[0], groups[1], separator))
        else:
            free = member(rules, "", others, root)
            bodies.append(f"({free} ({separator} {free})*)?")
    return _any(bodies) if bodies else ""


def _qwen_parameter(rules: Rules, key: str, schema: Any, root: Schema) -> str:
    opening = _regex(rf"<parameter={key or _ANY_KEY}>\n")
    return f"{opening} {_xml_value(rules, schema, root, '</parameter>', _NEWLINE)}"


def _glm_parameter(rules: Rules, key: str, schema: Any, root: Schema) -> str:
    opening = _regex(rf"<arg_key>{key or _ANY_KEY}</arg_key>\n?<arg_value>")
    return f"{opening} {_xml_value(rules, schema, root, '</arg_value>', also_barred='<arg_key>')} W?"


def _python_parameter(rules: Rules, key: str, schema: Any, root: Schema) -> str:
    """Its value is JSON, or one of the simple values that Python writes otherwise."""
    options = []
    for option in alternatives(schema, root):
        options.append(rules.json(option, root))
        if "enum" in option:
            options += [_text(repr(value)) for value in option["enum"] if str(value).isprintable()]
            continue
        options += [f'"{word}"' for word, kind in _PYTHON_WORDS.items() if kind in types_of(option)]
        if "string" in types_of(option) and not _string_limits(option):
            options.append(r"""/'([^'\\]|\\['"\\nrt])*'/""")
    return f"{_regex((key or '[a-zA-Z_][-a-zA-Z0-9_]*') + '=')} {_any(options)}"


def _xml_value(rules: Rules, schema: Any, root: Schema, tag: str, gap: str = "", also_barred: str = "") -> str:
    """A value with no quotes, and the tag that closes it, which has a `gap` on both sides."""
    closer, options = _text(gap + tag + gap), []
    barred = [tag, also_barred] if also_barred else [tag]
    for option in alternatives(schema, root):
        kinds = types_of(option)
        if "enum" in option:
            texts = (value if isinstance(value, str) else json.dumps(value) for value in option["enum"])
            options += [_text(text + gap + tag + gap) for text in texts]
        elif "string" in kinds and not _string_limits(option):
            return _any([rules.terminal(f"{_string({}, *barred)} {_text(tag + gap)}")])
        else:
            options += [rules.terminal(f"{_string(option, *barred)} {closer}")] if "string" in kinds else []
            if others := sorted(kinds - {"string"}):
                options.append(f"{rules.json({**option, 'type': others}, root)} {closer}")
            options += [f'"{word}" {closer}' for word, kind in _PYTHON_WORDS.items() if kind in kinds]
    return _any(options)


def _gemma_value(rules: Rules, schema: Any, root: Schema) -> str:
    def make() -> str:
        options = alternatives(schema, root)
        return _any(rule for option in options for rule in _gemma_options(rules, option, root))

    return rules.named((id(root), json.dumps(schema)), make)


def _gemma_options(rules: Rules, schema: Schema, root: Schema) -> Iterable[str]:
    """What has no translation is written as JSON, which the parser reads as well."""
    quote = _text(GEMMA_QUOTE)
    if "enum" in schema:
        for value in schema["enum"]:
            yield _text(f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value))
        return
    required, optional, others = _members(schema)
    for kind in sorted(types_of(schema)):
        if kind == "string":
            yield rules.terminal(f"{quote} {_string(schema, GEMMA_QUOTE)} {quote}")
        elif kind == "array" and "prefixItems" not in schema and schema.get("maxItems") != 0:
            item, least = _gemma_value(rules, schema.get("items", {}), root), int(schema.get("minItems", 0))
            most = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
            more = f"(/, ?/ {item}){{{max(least - 1, 0)},{most}}}" if most != 0 else ""
            yield f'"[" ({item} {more}){"" if least else "?"} "]"'
        elif kind == "object" and others is not False:
            member = rf"""/[^:,{{}}\[\]<"'\s]+:/ {_gemma_value(rules, others, root)}"""
            yield f'"{{" ({member} ("," {member})*)? "}}"'
        elif kind == "object" and len(required) + len(optional) <= _MOST_MEMBERS:
            groups = [
                [f"{_gemma_key(key)} {_gemma_value(rules, value, root)}" for key, value in group.items()]
                for group in (required, optional)
            ]
            yield f'"{{" {rules.any_order(groups[0], groups[1], "/, ?/")} "}}"'
        else:
            yield rules.json({**schema, "type": kind}, root) + ' | "None"' * (kind == "null")


def _gemma_key(key: str) -> str:
    spelled = key if re.fullmatch(r"[-.$\w]+", key) else GEMMA_QUOTE + key + GEMMA_QUOTE
    return _regex(f"{_literal(spelled)}: ?")


def _members(schema: Schema) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """An object's required and optional properties, and the schema of its other ones: False if it names any."""
    named = {key: value for key, value in schema.get("properties", {}).items() if value is not False}
    others = schema.get("additionalProperties", {})
    required = {key: named.pop(key, others or {}) for key in dict.fromkeys(schema.get("required", ()))}
    if patterned := list(schema.get("patternProperties", {}).values()):
        others = {"anyOf": [*patterned, others]}
    return required, named, False if required or named else others


def _string(schema: Schema, *closers: str) -> str:
    """The text of a string that has no escapes, and so can't hold what closes it."""
    limits = "".join(f" & {_regex(limit)}" for limit in _string_limits(schema))
    barred = "".join(f" & ~{_regex(_ANYTHING + _literal(closer) + _ANYTHING)}" for closer in closers)
    return f"(/{_ANYTHING}/{barred}{limits})"


def _string_limits(schema: Schema) -> list[str]:
    limits = [_FORMATS[schema["format"]]] if schema.get("format") in _FORMATS else []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if pattern := schema.get("pattern"):  # it may match anywhere, unless it is anchored
        opens, closes = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
        inner = pattern[opens : len(pattern) - closes].replace("$|^", "|")
        limits.append(f"{'' if opens else _ANYTHING}({inner}){'' if closes else _ANYTHING}")
    return limits


def _any(options: Iterable[Any]) -> str:
    return f"({' | '.join(options)})"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _literal(text: str) -> str:
    """A regular expression for just this text."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"
