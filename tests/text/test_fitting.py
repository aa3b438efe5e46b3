"""Every message, call and tool reaches the prompt, under each published template."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shared import shared_file
from tests.text.replies import END, PLAIN, dictated
from tests.text.test_template import PUBLIC_TEMPLATES
from tests.text.vocabularies import byte_level, metadata
from vkinfer.engine.prompter import Prompter
from vkinfer.engine.request import Call, Chat, Message, Request, Tool
from vkinfer.errors import PromptTooLong, VkinferError
from vkinfer.files.metadata import Metadata

pytestmark = pytest.mark.filterwarnings("ignore:This model's chat template has no system role")
any_template = pytest.mark.parametrize("name", [name.removesuffix(".jinja") for name in PUBLIC_TEMPLATES])

GEMMA, QWEN, GPT_OSS = "google-gemma-4-31B-it", "Qwen3.5-4B", "openai-gpt-oss-120b"
HI = Message("user", "Hi")
FIND = Tool("find", "Finds", {"type": "object", "properties": {"text": {"type": "string"}}})


def prompter_of(source, ctx=1 << 16, **keys):
    vocabulary = dict(metadata(byte_level(controls=[END], bos_token_id=0, eos_token_id=259)).items())
    return Prompter(Metadata(vocabulary | {"tokenizer.chat_template": source} | keys), None, ctx, False)


@cache
def published(name, ctx=1 << 16):
    return prompter_of(shared_file(f"templates/{name}.jinja").read_text("utf-8"), ctx)


def prompt(prompter, *messages, **options):
    return prompter.tokenizer.decode(prompter.prompt(Request(Chat(messages, **options))).tokens)


def a_round(text="", reasoning="", arguments='{"text": "Oslo"}'):
    return [Message("assistant", text, reasoning, [Call("1", "find", arguments)]), Message("tool", "Rain", call_id="1")]


@any_template
@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(st.lists(st.sampled_from(["system", "user", "assistant", "tool", "call", "calls", "talk"]), max_size=6))
def test_all_that_was_said_is_there_in_any_order_of_roles(name, steps):
    said, messages = [], []

    def word():
        said.append(f"Word{len(said)}x")
        return said[-1]

    for step in [*steps[:2], "user", *steps[2:]]:
        if step in ("call", "calls", "talk"):
            arguments = [json.dumps({"text": word()})] + ([f"{{{word()}"] if step == "calls" else [])
            calls = [Call(f"call_{len(said)}_{at}", "find", each) for at, each in enumerate(arguments)]
            messages.append(Message("assistant", word() if step == "talk" else "", calls=calls))
            messages += [Message("tool", word(), call_id=call.id) for call in calls]
        else:
            messages.append(Message(step, word()))
    text = prompt(published(name), *messages, tools=[Tool("find", word(), FIND.parameters)])
    assert [each for each in said if text.count(each) != 1] == []


@any_template
def test_the_model_sees_every_parameter(name):
    names = ["description", "type", "properties", "required", "nullable", "plain"]
    properties = {key: {"type": "string", "description": f"About {key}"} for key in names}
    properties["nested"] = {"anyOf": [{"$ref": "#/$defs/inner"}, {"type": "null"}]}
    inner = {"type": "object", "properties": {"deep": {"enum": ["Choice"]}}}
    for own in [*({key: properties[key]} for key in names), properties]:
        schema = {"type": "object", "properties": own} | ({"$defs": {"inner": inner}} if "nested" in own else {})
        text = prompt(published(name), HI, tools=[Tool("find", "", schema)])
        assert all(f"About {key}" in text for key in own if key != "nested")
    assert "deep" in text and "Choice" in text


@any_template
def test_a_last_message_from_the_assistant_is_continued(name):
    chat = [Message("system", "Be brief."), HI, Message("assistant", "Well, I ")]
    text, closed = prompt(published(name), *chat), prompt(published(name), *chat, continue_last=False)
    assert text.endswith("Well, I ") and "Be brief." in text
    assert "<think>" not in text.rpartition("</think>")[2].rpartition("Hi")[2]
    assert len(closed.partition("Well, I")[2]) > 1 or name == "NVIDIA-Nemotron-Nano-v2"  # which never closes it
    assert prompt(published(name), HI, Message("assistant")) == prompt(published(name), HI)


@pytest.mark.parametrize(
    ("last", "ending", "reply", "expected"),
    [
        (Message("assistant", "A <think> tag"), "</think>\n\nA <think> tag", " is", ("", " is")),
        (Message("assistant", "So", "Hm"), "<think>\nHm\n</think>\n\nSo", "<think>", ("", "<think>")),
        (Message("assistant", "", "Let me"), "assistant\n<think>\nLet me", " see</think>Yes", (" see", "Yes")),
        (Message("assistant", "<think>Let me"), "assistant\n<think>Let me", " see</think>Yes", (" see", "Yes")),
    ],
)
def test_a_continued_message_goes_on_as_reasoning_or_as_the_answer(last, ending, reply, expected):
    made = published(QWEN).prompt(Request(Chat([HI, last])))
    text = published(QWEN).tokenizer.decode(made.tokens)
    assert text.endswith(ending)
    assert dictated(PLAIN, reply + END, prompt=text, begun=made.begun).parts[:2] == expected


def test_a_reply_that_a_grammar_binds_is_a_new_turn():
    prompter, chat = published(QWEN), [HI, Message("assistant", "Well")]
    made = prompter.prompt(Request(Chat(chat), schema={"type": "object"}))
    assert prompter.tokenizer.decode(made.tokens) == prompt(prompter, *chat, continue_last=False) and not made.begun
    with pytest.raises(VkinferError, match="can't continue"):
        prompt(prompter, *chat, tools=[FIND], tool_choice="required", continue_last=True)


def test_gemmas_turn_is_open_after_text_and_a_call():
    for later in ([], [Message("assistant", "Wet."), Message("user", "And?"), *a_round("Again.")]):
        text = prompt(published(GEMMA), HI, *a_round("I'll look."), *later, tools=[FIND])
        turns = re.findall(r"<\|turn>\w+|<turn\|>", text)
        assert turns[-1] == "<|turn>model" and set(turns[1::2]) == {"<turn|>"} and "<turn|>" not in turns[::2]
        assert text.index("I'll look.") < text.index("<|tool_call>") < text.index("Rain")


def test_a_template_that_has_results_only_in_the_message_of_their_calls():
    source = (
        "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}<|tool_call>{{ c.function.arguments }}{% endfor %}"
        "{% for r in m.tool_responses %}<|tool_response>{{ r.name }}:{{ r.response }}{% endfor %}{% endfor %}"
    )
    text = prompt(prompter_of(source), HI, *a_round())
    assert text.endswith("<|tool_response>find:Rain") and "<|turn>tool" not in text


@pytest.mark.parametrize("name", [GEMMA, QWEN, GPT_OSS, "Qwen-Qwen3-0.6B"])
def test_reasoning_before_a_call_is_shown_under_either_name(name):
    assert "Musing" in prompt(published(name), HI, *a_round(reasoning="Musing"), tools=[FIND])
    call = {"role": "assistant", "reasoning": "Musing", "tool_calls": [{"function": {"name": "find"}}]}
    assert "Musing" in prompt(published(name), HI, call, {"role": "tool", "content": "Rain"}, tools=[FIND])


def test_a_template_that_is_only_a_name_is_built_in_or_refused():
    text = prompt(prompter_of("mistral-v7-tekken"), Message("system", "Be brief."), HI)
    assert text.endswith("[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]Hi[/INST]")
    with pytest.raises(VkinferError, match="only a name, 'vicuna-orca'"):
        prompt(prompter_of("vicuna-orca"), HI)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("chatml", "Qwen-Qwen2.5-7B-Instruct"),
        ("gemma", "google-gemma-2-2b-it"),
        ("llama3", "meta-llama-Llama-3.1-8B-Instruct"),
        ("phi3", "microsoft-Phi-3.5-mini-instruct"),
    ],
)
def test_a_built_in_template_renders_as_the_model_s_own(name, model):
    chat = [Message("system", "Be brief."), HI, Message("assistant", "Yes?"), Message("user", "Why?")]
    undated = re.sub(r"Cutting Knowledge Date.*\nToday Date.*\n\n", "", prompt(published(model), *chat))
    assert prompt(prompter_of(name), *chat) == undated


def test_the_template_for_tools_is_used_with_tools():
    for_tools = {"tokenizer.chat_template.tool_use": "[TOOL_CALLS]{{ tools[0].function.name if tools }}"}
    prompter = prompter_of("Only {{ messages[0].content }}", **for_tools)
    assert (prompt(prompter, HI), prompt(prompter, HI, tools=[FIND])) == ("Only Hi", "[TOOL_CALLS]find")
    assert prompter.prompt(Request(Chat([HI], [FIND]))).tools.format.openers == ("[TOOL_CALLS]",)


@pytest.mark.parametrize(("effort", "level"), [("minimal", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_an_effort_becomes_the_nearest_level_that_the_template_has(effort, level):
    assert f"Reasoning: {level}\n" in prompt(published(GPT_OSS), HI, effort=effort)
    plain = published("Qwen-Qwen2.5-7B-Instruct")
    assert prompt(plain, HI, effort=effort) == prompt(plain, HI)
    picky = "{{ reasoning_effort if reasoning_effort in ['minimal', 'medium', 'xhigh'] else raise_exception('No') }}"
    assert prompt(prompter_of(picky), HI, effort=effort) == effort
    assert prompt(prompter_of(picky), HI, effort="max") == "xhigh"
    assert prompt(prompter_of(picky), HI, effort="low") == "medium"


def test_any_variable_reaches_the_template():
    variables = {"preserve_thinking": True, "thinking": False, "self": 1, "variables": [END], "shielded": 2}
    source = "{{ preserve_thinking }} {{ thinking }} {{ variables[0] }} {{ shielded }}"
    made = prompter_of(source).prompt(Request(Chat([HI], variables=variables)))
    assert bytes(made.tokens).decode() == f"True False {END} 2"


def test_a_chat_is_as_long_as_what_is_rendered():
    chat = [HI, Message("assistant", "Yes", "Hm. " * 2500)] * 30
    assert len(published(QWEN, 4096).prompt(Request(Chat([*chat, HI]))).tokens) < 4096
    with pytest.raises(PromptTooLong):
        prompt(published(QWEN, 4096), *chat, Message("user", "Hm. " * 9000))
