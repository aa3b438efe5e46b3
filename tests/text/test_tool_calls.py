"""A model writes a call as its template would, so what a published template renders must read back the same."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shared import shared_file
from tests.text.replies import END, PLAIN, VOCABULARIES, WRITTEN, Replying, any_format, any_vocabulary, dictated
from tests.text.replies import FOUND as OSLO
from vkinfer.engine.events import CallArguments, CallEnd, CallStart, Logprobs
from vkinfer.text.template import ChatTemplate
from vkinfer.text.tool_calls import Tools
from vkinfer.text.tool_formats import BARE_JSON as LLAMA
from vkinfer.text.tool_formats import (
    DEEPSEEK,
    GEMMA,
    GLM,
    GRANITE_3,
    HARMONY,
    KIMI,
    LFM,
    MISTRAL,
    NEMOTRON,
    call_format,
)
from vkinfer.text.tool_formats import TAGGED_JSON as QWEN
from vkinfer.text.tool_formats import TAGGED_XML as XML

KINDS = {"text": "string", "count": "integer", "exact": "boolean", "tags": "array", "more": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in KINDS.items()}}


def read(tokenizer, format, reply, only_one=False, schema=SCHEMA):
    return dictated(tokenizer, reply, tools=Tools(format, {"find": schema}, only_one)).parts


@cache
def published(name):
    return ChatTemplate(shared_file(f"templates/{name}.jinja").read_text("utf-8"), PLAIN)


texts = st.lists(st.sampled_from([*'a1 ,:{}[]"\\\né日', "true", "None", "</"]), max_size=6).map("".join)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.integers(-99, 99),
        "exact": st.booleans(),
        "tags": st.lists(texts | st.floats(-9, 9), max_size=2),
        "more": st.dictionaries(st.sampled_from(["a", "b_c"]), texts | st.lists(st.booleans(), max_size=2)),
    },
)


@any_vocabulary
@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_start|>assistant\n"),
        ("Qwen-Qwen3-0.6B", "<|im_start|>assistant\n"),
        ("Qwen3-Coder", "<|im_start|>assistant\n"),
        ("Qwen3.5-4B", "<|im_start|>assistant\n"),
        ("meta-llama-Llama-3.1-8B-Instruct", "assistant<|end_header_id|>\n\n"),
        ("google-gemma-4-31B-it", "<|turn>model\n"),
        ("openai-gpt-oss-120b", "<|start|>assistant"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[/INST]"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<｜Assistant｜>"),
        ("deepseek-ai-DeepSeek-V3.1", "</think>"),
        ("GLM-4.6", "<|assistant|>\n"),
        ("GLM-4.7-Flash", "<|assistant|></think>"),
        ("moonshotai-Kimi-K2", "assistant<|im_middle|>"),
        ("LFM2-8B-A1B", "<|im_start|>assistant\n"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "<|im_start|>assistant\n"),
        ("NVIDIA-Nemotron-Nano-v2", "<SPECIAL_11>Assistant\n"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST]"),
        ("ibm-granite-granite-4.0", "assistant<|end_of_role|>"),
        ("Qwen3-VL", "<|im_start|>assistant\n"),
    ],
)
@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(arguments=arguments)
def test_what_a_template_writes_reads_back(tokenizer, name, turn, arguments):
    template = published(name)
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "Done"})
    tools = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": SCHEMA}}]
    reply = PLAIN.decode(template.encode(messages, tools=tools)).partition(turn)[2]
    reply = re.sub(r"<\|observation\|>|<SPECIAL_12>|<\|end_of_text\|>", END, reply)  # ends that these vocabularies lack
    assert read(tokenizer, call_format(template.source), reply) == ("", "", [("find", arguments)])


CALL = '<tool_call>\n{"name": "find", "arguments": {"count": 1}}\n</tool_call>'
FOUND = ("find", {"count": 1})


@any_vocabulary
@pytest.mark.parametrize(
    ("format", "reply", "expected"),
    [
        (QWEN, f"<think>Hm</think>\n\nI'll look.\n\n{CALL}\n{CALL}\n<|im_end|>", ("Hm", "I'll look.", [FOUND] * 2)),
        (QWEN, "a < b <tool \n<|im_end|>", ("", "a < b <tool \n", [])),
        (QWEN, CALL[:30], ("", CALL[:30], [])),
        (QWEN, "<tool_call>oops</tool_call><|im_end|>", ("", "<tool_call>oops</tool_call>", [])),
        (QWEN, CALL.replace("1", "NaN"), ("", CALL.replace("1", "NaN"), [])),
        (QWEN, CALL.replace("1", '"</tool_call>"'), ("", "", [("find", {"count": "</tool_call>"})])),
        (
            GEMMA,
            "<|channel>thought\nHm<channel|><|tool_call>call:find{count:1}<tool_call|><turn|>",
            ("Hm", "", [FOUND]),
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"count":1}<|call|>',
            ("Hm", "", [FOUND]),
        ),
        (HARMONY, "<|channel|>final<|message|>Say to=functions.find<|return|>", ("", "Say to=functions.find", [])),
        (LLAMA, '{"name": "Ada"}<|eot_id|>', ("", '{"name": "Ada"}', [])),
        (LLAMA, 'Say {"name": "find"}<|eot_id|>', ("", 'Say {"name": "find"}', [])),
    ],
)
def test_calls_among_other_text(tokenizer, format, reply, expected):
    assert read(tokenizer, format, reply) == expected


def test_a_call_that_is_only_thought_of_is_not_made():
    assert read(PLAIN, QWEN, f"<think>{CALL}</think>No<|im_end|>") == (CALL, "No", [])


def test_the_reply_can_end_with_its_first_call():
    assert read(PLAIN, QWEN, f"{CALL}\n{CALL}<|im_end|>", only_one=True) == ("", "", [FOUND])


def xml(body):
    return f"<tool_call>\n<function=find>\n{body}</function>\n</tool_call>"


def parameter(key, value, closer="</parameter>\n"):
    return f"<parameter={key}>\n{value}\n{closer}"


def glm(key, value):
    return f"<tool_call>find<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


def lfm(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def as_object(**arguments):
    return json.dumps({"name": "find", "arguments": arguments})


ONE, TWO = {"count": 1}, {"count": 2}


@any_vocabulary
@any_format
def test_each_format(tokenizer, format, written):
    assert read(tokenizer, format, written + END) == ("", "", [OSLO])


@any_vocabulary
@pytest.mark.parametrize(
    ("format", "reply", "calls"),
    [
        (XML, xml(parameter("count", 1) + parameter("text", "a", "")), [{"count": 1, "text": "a"}]),
        (XML, xml(parameter("text", "a", "") + parameter("count", 1)), [{"text": "a", "count": 1}]),
        (XML, xml(parameter("text", "a", "</parameter>\n" * 2) + parameter("count", 1)), [{"text": "a", "count": 1}]),
        (XML, xml(parameter("text", "a", "</parameter>\n" * 2)), [{"text": "a"}]),
        (XML, xml(parameter("text", "a</parameter>b\n</function>c")), [{"text": "a</parameter>b\n</function>c"}]),
        (XML, xml(parameter("text", "a\n<parameter=b>")), [{"text": "a\n<parameter=b>"}]),
        (XML, xml(parameter("text", " a\n")), [{"text": " a\n"}]),
        (XML, xml(parameter("text", "")), [{"text": ""}]),
        (XML, xml("<parameter=text>\n</parameter>\n"), [{"text": ""}]),
        (XML, xml("<parameter=count>1</parameter>"), [ONE]),
        (XML, xml(parameter("count", 1) * 2), [ONE]),
        (XML, xml(parameter("count", 1)).removeprefix("<tool_call>\n"), [ONE]),
        (XML, "<function=find>\n<parameter=count>\n1\n</parameter>\n</function>" * 2, [ONE, ONE]),
        (XML, xml(parameter("count", 1)).replace("</function>\n", ""), [ONE]),
        (XML, CALL, [ONE]),
        (QWEN, xml(parameter("count", 1)), [ONE]),
        (QWEN, CALL.removesuffix("</tool_call>"), [ONE]),
        (QWEN, CALL.replace("}}", "}}}"), [ONE]),
        (QWEN, CALL.replace("}}", "}"), [ONE]),
        (QWEN, '<tool_call>{"arguments": "{\\"count\\": 1}", "name": "find"}</tool_call>', [ONE]),
        (QWEN, "<tool_call>{'name': 'find', 'arguments': {'exact': True,}}</tool_call>", [{"exact": True}]),
        (QWEN, '<tool_call>{"name": "find"}</tool_call>', [{}]),
        (GEMMA, '<|tool_call>call:find{more:{"hue": "teal"}}<tool_call|>', [{"more": {"hue": "teal"}}]),
        (GEMMA, '<|tool_call>call:find{more:{<|"|>hue<|"|>:1}}<tool_call|>', [{"more": {"hue": 1}}]),
        (LLAMA, f"{as_object(count=1)}; {as_object(count=2)}", [ONE, TWO]),
        (LLAMA, f"{as_object(count=1)}\n{as_object(count=2)};", [ONE, TWO]),
        (MISTRAL, '[TOOL_CALLS]find[ARGS]{"count": 1}[TOOL_CALLS]find[CALL_ID]a1[ARGS]{"count": 2}', [ONE, TWO]),
        (MISTRAL, f"[TOOL_CALLS] [{as_object(count=1)}, {as_object(count=2)}]", [ONE, TWO]),
        (GRANITE_3, f"<|tool_call|>[{as_object(count=1)}, {as_object(count=2)}]", [ONE, TWO]),
        (DEEPSEEK, WRITTEN["DEEPSEEK"].replace("<｜tool▁calls▁end｜>", "\n") * 2, [OSLO[1]] * 2),
        (GLM, CALL, [ONE]),
        (GLM, "<tool_call>find</tool_call>\n" + glm("count", 2), [{}, TWO]),
        (GLM, glm("text", "12"), [{"text": "12"}]),
        (GLM, glm("text", "a</arg_value> b\n"), [{"text": "a</arg_value> b\n"}]),
        (KIMI, WRITTEN["KIMI"].replace("functions.", "").replace("<|tool_calls_section_end|>", "") * 2, [OSLO[1]] * 2),
        (NEMOTRON, f"<TOOLCALL>[{as_object(count=1)}, {as_object(count=2)}]", [ONE, TWO]),
        (LFM, lfm("find(), find(exact=True, tags=['a', None],)"), [{}, {"exact": True, "tags": ["a", None]}]),
        (LFM, lfm('find(text="it\'s (so), x=1")'), [{"text": "it's (so), x=1"}]),
        (LFM, lfm(as_object(count=1)), [ONE]),
    ],
)
def test_a_call_with_one_reading_is_recovered(tokenizer, format, reply, calls):
    assert read(tokenizer, format, reply + END) == ("", "", [("find", arguments) for arguments in calls])


@any_vocabulary
@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (XML, xml(parameter("count", 1) + parameter("count", 2))),
        (XML, "<tool_call>\n<function=find>\n<parameter=text>\nand so"),
        (XML, xml(parameter("count", 1) + "text: a\n")),
        (XML, xml(parameter("text", "a", "") + parameter("count", 1)).replace("find", "unknown")),
        (GLM, "<tool_call>find<arg_key>text</arg_key><arg_value>a<arg_key>count"),
        (GLM, "<tool_call>find<arg_key>text</arg_key><arg_value>and so"),
        (GLM, "The tag <tool_call> opens a call."),
        (LFM, lfm("find('Oslo')")),
        (LFM, lfm("find(count=1 + 1)")),
        (LFM, lfm("find(text='it's')")),
        (XML, "The tag <function=name> opens a call."),
        (QWEN, '<tool_call>{"name": "find", "count": 1}</tool_call>'),
        (QWEN, '<tool_call>{"name": "find", "arguments": {"count": 1}, "text": "a"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "find", "arguments": {"count": 1}}, "text": "a"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "find", "arguments": {"text": "a "b" c"}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "find", "arguments": {"text": "C:\\data"}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "find", "arguments": {"count": 1e999}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "find", "arguments": [1]}</tool_call>'),
        (GEMMA, "<|tool_call>call:find{text:two words}<tool_call|>"),
        (MISTRAL, '[TOOL_CALLS]find[ARGS]{"count": 1}, "text": "a"}'),
        (LLAMA, as_object(count=1) + " is how I would call it."),
    ],
)
def test_a_call_with_no_reading_or_several_is_text(tokenizer, format, reply):
    replying = dictated(tokenizer, reply + END, tools=Tools(format, {"find": SCHEMA}))
    assert replying.parts == ("", reply, []) and replying.reply.finish.reason == "stop"


TEXT, LIST = {"type": "string"}, {"type": "array"}


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"$ref": "#/$defs/text"}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "null"}, "null", "null"),
        ({"oneOf": [{"const": "1"}, {"const": "2"}]}, "1", "1"),
        ({"anyOf": [TEXT, LIST]}, '["a"]', ["a"]),
        ({"anyOf": [TEXT, LIST]}, "[a", "[a"),
        ({"anyOf": [TEXT, LIST]}, "1", "1"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "1", "1"),
        (TEXT, '{"a": 1}', '{"a": 1}'),
        (TEXT, '"a"', '"a"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "1.50", 1.5),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/x"}, "1", 1),
    ],
)
def test_in_xml_the_schema_says_what_type_a_value_has(schema, written, meant):
    root = {"type": "object", "properties": {"x": schema}, "$defs": {"text": TEXT}}
    ((_, arguments),) = read(PLAIN, XML, xml(parameter("x", written)) + END, schema=root)[2]
    assert json.dumps(arguments) == json.dumps({"x": meant})


@any_vocabulary
@pytest.mark.parametrize(
    ("format", "reply", "expected"),
    [
        (QWEN, f"<think>Hm\n{CALL}\n{END}", ("Hm", "", [FOUND])),
        (QWEN, f"<think>Hm\n{CALL}\n{CALL}\n</think>\n\n{END}", ("Hm", "", [FOUND] * 2)),
        (XML, f"<think>Hm\n{xml(parameter('count', 1))}{END}", ("Hm", "", [FOUND])),
        (QWEN, f"<think>{CALL} or not{END}", (f"{CALL} or not", "", [])),
        (QWEN, f"<think>{CALL}", (CALL, "", [])),
        (QWEN, f"<think>{CALL}</think>{CALL}{END}", (CALL, "", [FOUND])),
        (QWEN, f"<think>Use <tool_call></think>{CALL}{END}", ("Use <tool_call>", "", [FOUND])),
        (XML, f"<think>Use <function=find</think>Yes{END}", ("Use <function=find", "Yes", [])),
        (MISTRAL, f'[THINK]Hm[/THINK][TOOL_CALLS]find[ARGS]{{"count": 1}}{END}', ("Hm", "", [FOUND])),
    ],
)
def test_a_call_in_the_reasoning_is_made_only_if_nothing_follows_it(tokenizer, format, reply, expected):
    assert read(tokenizer, format, reply) == expected


def streamed(replying):
    return "".join(event.text for event in replying.events if isinstance(event, CallArguments))


@any_vocabulary
@any_format
def test_arguments_stream_as_they_are_written(tokenizer, format, written):
    replying = Replying(tokenizer, tools=Tools(format, {"find": SCHEMA}))
    replying.say(written[: written.index("Oslo") + 2])
    assert streamed(replying) == '{"text": "Os' and replying.events[0].name == "find"


@any_vocabulary
@any_format
def test_a_call_that_is_cut_off_anywhere_is_whole_or_broken(tokenizer, format, written):
    tokens = tokenizer.encode(written, special=True)
    for limit in range(1, len(tokens) + 1):
        replying = Replying(tokenizer, limit, tools=Tools(format, {"find": SCHEMA}))
        replying.say(written)
        ends = [event.broken for event in replying.events if isinstance(event, CallEnd)]
        assert len(ends) == sum(isinstance(event, CallStart) for event in replying.events)
        assert replying.events[-1].reason == "length"
        assert replying.parts[2] == ([OSLO] if ends == [False] else [])
        assert streamed(replying).endswith("}") == (ends == [False])


def test_a_streamed_call_that_breaks_makes_the_reply_incomplete():
    replying = dictated(PLAIN, CALL.replace("}}", '}, "text": "a"}') + END, tools=Tools(QWEN, {"find": SCHEMA}))
    assert streamed(replying) == '{"count": 1' and CallEnd(0, broken=True) in replying.events
    assert replying.events[-1].reason == "length"


@any_vocabulary
def test_stop_strings_and_log_probabilities_are_for_the_answer_alone(tokenizer):
    reply = f"<think>Hm, count</think>\n\nSo{CALL} I count on.{END}"
    replying = dictated(tokenizer, reply, tools=Tools(QWEN, {"find": SCHEMA}), stop=["count"])
    assert replying.parts == ("Hm, count", "So I ", [FOUND]) and replying.reply.finish.stop == "count"
    assert b"".join(event.chosen.data for event in replying.events if isinstance(event, Logprobs)) == b"So I count"


def test_llamas_python_tag_may_come_before_a_call():
    assert read(VOCABULARIES["control"], LLAMA, f"<|python_tag|>{as_object(count=1)}<|eom_id|>") == ("", "", [FOUND])


@pytest.mark.parametrize(("stop", "calls"), [('<|"|>', []), ("<tool_call|>", [OSLO])])
def test_a_control_token_that_is_a_stop_string_leaves_no_call_open(stop, calls):
    replying = dictated(
        VOCABULARIES["control"], WRITTEN["GEMMA"] * 2, tools=Tools(GEMMA, {"find": SCHEMA}), stop=[stop]
    )
    assert CallEnd(0, broken=not calls) in replying.events
    assert (replying.parts[2], replying.reply.finish.stop) == (calls, stop)
