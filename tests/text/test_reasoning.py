import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shared import shared_file
from tests.text import replies
from tests.text.vocabularies import byte_level, tokenizer_of
from vkinfer.errors import VkinferError
from vkinfer.text.reasoning import ReasoningSplitter
from vkinfer.text.stream import TextStream
from vkinfer.text.template import ChatTemplate

TAGS = ["[THINK]", "[/THINK]"]
TAGS += ["<think>", "</think>", "<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
PLAIN = tokenizer_of(byte_level(bos_token_id=0, eos_token_id=1))

# Exporters disagree about what kind of token a tag is, and some vocabularies spell them in pieces.
any_vocabulary = pytest.mark.parametrize(
    "tokenizer",
    [PLAIN, tokenizer_of(byte_level(controls=TAGS)), tokenizer_of(byte_level(user_defined=TAGS))],
    ids=["pieces", "control", "user-defined"],
)
HI = [{"role": "user", "content": "Hi"}]


def pushes(tokenizer, reply, prompt="Hi"):
    text, splitter = TextStream(tokenizer), ReasoningSplitter(tokenizer, tokenizer.encode_prompt(prompt))
    parts = [splitter.push(token, text.push(token)) for token in tokenizer.encode(reply, special=True)]
    return [*parts, splitter.push(0, "", last=True)]


def split(*arguments, **options):
    return tuple(map("".join, zip(*pushes(*arguments, **options), strict=True)))


def message(channel, text):
    return f"<|channel|>{channel}<|message|>{text}<|end|><|start|>assistant"


@any_vocabulary
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("\n<think>\nOne.\n\nTwo <3\n</think>\n\nYes. \n", ("One.\n\nTwo <3", "Yes. \n")),
        ("<think>\n\n</think>\n\nYes", ("", "Yes")),
        ("<think>Cut short </thi", ("Cut short </thi", "")),
        ("<thin", ("", "<thin")),
        (" <b>Bold</b>", ("", " <b>Bold</b>")),
        ("<|channel>thought\nHm.\n<channel|>Yes", ("Hm.", "Yes")),
        ("<|channel>thought<channel|>Yes", ("", "Yes")),
        (message("analysis", "Hm, final.") + "<|channel|>final<|message|>My analysis", ("Hm, final.", "My analysis")),
        (
            message("analysis", "A") + message("commentary", "B") + message("analysis", "C") + message("final", "D"),
            ("A\n\nC", "B\n\nD"),
        ),
        ("<|channel|>analy", ("", "")),
        ("[THINK]Hm[/THINK]Yes", ("Hm", "Yes")),
        ("<|channel>thought\nA<channel|>B<|channel>thought\nC<channel|>D", ("A\n\nC", "B\n\nD")),
        ("<|channel>thought\nA<channel|><channel|>B<channel|>", ("A", "B")),
    ],
)
def test_each_way_of_marking_reasoning(tokenizer, reply, expected):
    assert split(tokenizer, reply) == expected


@any_vocabulary
@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("Hi<think>\n", "Hm</think>Yes", ("Hm", "Yes")),
        ("Hi<|channel>thought\n", "Hm<channel|>Yes", ("Hm", "Yes")),
        ("Hi<think>\n\n</think>\n\n", "Yes", ("", "Yes")),
        ("<think> means?\nAnswer:", "Yes", ("", "Yes")),
    ],
)
def test_a_template_may_open_the_reasoning(tokenizer, prompt, reply, expected):
    assert split(tokenizer, reply, prompt) == expected


@any_vocabulary
@pytest.mark.parametrize(("reply", "expected"), [("<channel|>Yes", "Yes"), ("Yes<channel|>, sure", "Yes, sure")])
def test_gemma_may_close_a_thought_that_it_never_opened(tokenizer, reply, expected):
    assert split(tokenizer, reply, "<|turn>model\n") == ("", expected)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "think>", " ", "\n", "é"])).map("".join))
def test_streaming_gives_what_a_pattern_finds_in_the_whole_reply(reply):
    match = re.fullmatch(r"\s*<think>(.*?)(?:</think>(.*))?", reply, re.DOTALL)
    expected = (match[1].strip(), (match[2] or "").lstrip()) if match else ("", reply)
    assert split(PLAIN, reply) == expected


def test_text_is_released_as_soon_as_it_cannot_be_a_tag():
    assert [parts.answer for parts in pushes(PLAIN, "<a <")] == ["", "<a", " ", "<", ""]


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("Qwen-Qwen3-0.6B", "assistant\n$", "</think>\n\n$"),
        ("Qwen3.5-4B", "<think>\n$", "</think>\n\n$"),
        ("HuggingFaceTB-SmolLM3-3B", "Mode: /think", "</think>\n$"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", r"<think>\s*$", r"</think>\s*$"),
        ("google-gemma-4-31B-it", r"<\|think\|>", r"<channel\|>$"),
        ("openai-gpt-oss-120b", "Reasoning: medium", "Reasoning: low"),
    ],
)
def test_the_switch_reaches_published_templates(name, on, off):
    template = ChatTemplate(shared_file(f"templates/{name}.jinja").read_text("utf-8"), PLAIN)
    assert re.search(on, PLAIN.decode(template.encode(HI, think=True)))
    assert re.search(off, PLAIN.decode(template.encode(HI, think=False)))


def test_switching_off_closes_what_a_template_always_opens():
    template = ChatTemplate("{{ messages[0].content }}{{ '<think>\\n' }}", PLAIN)
    assert PLAIN.decode(template.encode(HI)) == "Hi<think>\n"
    assert PLAIN.decode(template.encode(HI, think=False)) == "Hi<think>\n\n</think>\n\n"
    with pytest.raises(VkinferError, match="True, False or None"):
        template.encode(HI, think="no")


@pytest.mark.parametrize("asked", [True, False])
def test_granite_s_response_tags_go_only_if_its_template_asked_for_them(asked):
    prompt = "write your response between <response></response> for each user query." if asked else "Hi"
    reply = replies.dictated(replies.PLAIN, f"<think>Hm</think><response>Yes.</response>{replies.END}", prompt=prompt)
    assert reply.parts == ("Hm", "Yes." if asked else "<response>Yes.</response>", [])
