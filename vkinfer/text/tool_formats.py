"""How each family of models writes a call of a tool.

<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>                             (Qwen2.5, Qwen3, Granite 4)
<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>        (Qwen3.5, Nemotron 3)
{"name": "f", "parameters": {"x": 1}}                                                       (Llama 3)
<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>                                        (Gemma 4)
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>           (gpt-oss)
[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]                                          (Mistral)
[TOOL_CALLS]f[ARGS]{"x": 1}                                                                 (Mistral since Small 3.2)
<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]                                         (Granite 3)
<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"x": 1}\n```<｜tool▁call▁end｜>     (DeepSeek R1 and V3)
<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": 1}<｜tool▁call▁end｜>                              (DeepSeek V3.1)
<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>                        (GLM)
<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"x": 1}<|tool_call_end|>       (Kimi K2)
<TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>                                 (Nemotron Nano 2)
<|tool_call_start|>[f(x=1)]<|tool_call_end|>                                                (LFM2)
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vkinfer.text import call_grammars as grammars
from vkinfer.text import call_parsers as parsers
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
    Calls,
    Functions,
)
from vkinfer.text.scanner import GEMMA_QUOTE, Parse, Scanner


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={_as_json(value) if isinstance(value, str) else value}" for key, value in arguments.items()
    )


@dataclass(frozen=True)
class CallFormat:
    openers: tuple[str, ...]
    parse: Callable[[Scanner, Calls], Parse[None]]
    grammar: Callable[[grammars.Rules, Functions], str]
    """The rule for one or more calls of these functions, from the first opener to the end of the reply."""
    shape: str
    """A call as the model is shown it if its template doesn't, with NAME and ARGUMENTS to be filled in."""
    other_tags: tuple[str, ...] = ()
    leftovers: tuple[str, ...] = ()
    """What may follow a call, and is no part of the answer."""
    whole_answer: bool = False
    """Whether only the start of an answer can open a call, and only a function's name shows that it is one."""
    in_header: bool = False
    """Whether a call opens in the header of a message rather than in its text."""
    spell: Callable[[Mapping[str, Any]], str] = _as_json
    """Writes the ARGUMENTS of `shape`."""
    names_in_ids: bool = False
    """Whether the model knows a call by an id that has the function's name, as in functions.NAME:0."""

    @property
    def tags(self) -> tuple[str, ...]:
        """The texts in a call that a vocabulary may have as control tokens."""
        return self.openers + self.other_tags + self.leftovers


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_DEEPSEEK_SHAPE = f"{DEEPSEEK_CALLS}{DEEPSEEK_CALL}%s{DEEPSEEK_CALL_END}{DEEPSEEK_CALLS_END}"

TAGGED_JSON = CallFormat(
    ("<tool_call>",),
    parsers.tagged,
    grammars.tagged_json,
    f"<tool_call>\n{_OBJECT}\n</tool_call>",
    leftovers=("</tool_call>",),
)
TAGGED_XML = replace(TAGGED_JSON, openers=("<tool_call>", "<function="), grammar=grammars.tagged_xml)
BARE_JSON = CallFormat(("{",), parsers.bare, grammars.bare, _OBJECT, ("<|python_tag|>",), (";",), whole_answer=True)
FORCED = replace(BARE_JSON, grammar=grammars.forced, other_tags=())
"""A call that must happen is one in plain JSON, which any model can write."""
GEMMA = CallFormat(
    ("<|tool_call>",),
    parsers.gemma,
    grammars.gemma,
    "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    (GEMMA_QUOTE,),
    ("<tool_call|>",),
)
HARMONY = CallFormat(
    ("to=functions.",),
    parsers.harmony,
    grammars.harmony,
    "<|channel|>commentary to=functions.NAME<|message|>ARGUMENTS",
    ("<|channel|>", "<|constrain|>", "<|message|>"),
    in_header=True,
)
MISTRAL_LIST = CallFormat(("[TOOL_CALLS]",), parsers.mistral, grammars.mistral_list, f"[TOOL_CALLS][{_OBJECT}]")
MISTRAL = replace(
    MISTRAL_LIST, grammar=grammars.mistral, shape="[TOOL_CALLS]NAME[ARGS]ARGUMENTS", other_tags=("[CALL_ID]", "[ARGS]")
)
GRANITE_3 = CallFormat(("<|tool_call|>",), parsers.granite, grammars.granite, f"<|tool_call|>[{_OBJECT}]")
DEEPSEEK = CallFormat(
    (DEEPSEEK_CALLS, DEEPSEEK_CALL),
    parsers.deepseek,
    grammars.deepseek,
    _DEEPSEEK_SHAPE % f"NAME{DEEPSEEK_SEPARATOR}ARGUMENTS",
    (DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END),
    (DEEPSEEK_CALLS_END,),
)
DEEPSEEK_R1 = replace(DEEPSEEK, shape=_DEEPSEEK_SHAPE % f"function{DEEPSEEK_SEPARATOR}NAME\n```json\nARGUMENTS\n```")
GLM = replace(
    TAGGED_JSON,
    parse=parsers.glm,
    grammar=grammars.glm,
    other_tags=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
KIMI = CallFormat(
    (KIMI_CALLS, KIMI_CALL),
    parsers.kimi,
    grammars.kimi,
    f"{KIMI_CALLS}{KIMI_CALL}functions.NAME:0{KIMI_ARGUMENTS}ARGUMENTS{KIMI_CALL_END}{KIMI_CALLS_END}",
    (KIMI_ARGUMENTS, KIMI_CALL_END),
    (KIMI_CALLS_END,),
    names_in_ids=True,
)
NEMOTRON = CallFormat(
    ("<TOOLCALL>",), parsers.nemotron, grammars.nemotron, f"<TOOLCALL>[{_OBJECT}]</TOOLCALL>", (), ("</TOOLCALL>",)
)
LFM = CallFormat(
    (LFM_CALLS,),
    parsers.lfm,
    grammars.lfm,
    f"{LFM_CALLS}[NAME(ARGUMENTS)]{LFM_CALLS_END}",
    leftovers=(LFM_CALLS_END,),
    spell=_as_keywords,
)

# What a template's source must all contain. The first that fits counts.
_BY_SIGNS = {
    ("<|tool_call>",): GEMMA,
    ("<tool_call>", "<function="): TAGGED_XML,
    ("<tool_call>", "<arg_key>"): GLM,
    (KIMI_CALL,): KIMI,
    ("<TOOLCALL>",): NEMOTRON,
    (LFM_CALLS,): LFM,
    ("<|im_start|>", "List of tools: "): LFM,  # some of its templates never write a call
    ("<|tool_call|>",): GRANITE_3,
    ("<tool_call>",): TAGGED_JSON,
    ("<|call|>",): HARMONY,
    ("[TOOL_CALLS]", "[ARGS]"): MISTRAL,
    ("[TOOL_CALLS]",): MISTRAL_LIST,
    (DEEPSEEK_CALL, "```json"): DEEPSEEK_R1,
    (DEEPSEEK_CALL,): DEEPSEEK,
    ("ipython",): BARE_JSON,
}


def own_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model, if it is one of these."""
    return next((format for signs, format in _BY_SIGNS.items() if all(sign in template for sign in signs)), None)


def call_format(template: str) -> CallFormat:
    """A model whose template has no known format is asked for Qwen's JSON, which is the most widely taught."""
    return own_format(template) or TAGGED_JSON
