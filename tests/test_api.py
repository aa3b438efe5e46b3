"""The Python API, by its public names, and the programs in examples/."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import vkinfer
from tests.scripted import CHATML, END, VOCABULARY, chatml, write_scripted
from vkinfer.engine.options import _RULES, ChatOptions, GenerateOptions

pytestmark = pytest.mark.filterwarnings("ignore:No GPU was found")

EXAMPLES = Path(__file__).parents[1] / "examples"
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ("city",)}
CITY |= {"additionalProperties": False}
WEATHER = {"name": "weather", "parameters": CITY}
SCRIPTS = (
    [b"Hel", b"lo", b" there", END],
    [b"~", b"<think>", b"Hm", b"</think>", b"Yes", END],
    [b"^", b"<tool_call>", b'{"name": "weather", "arguments": {"city": "Oslo"}}', b"</tool_call>", END],
    [b"+", b"-", b"+"],
)
# The prompt's last character chooses the script.
TEMPLATE = CHATML + "{{ '~' if enable_thinking else cue }}"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("api") / "model.gguf", *SCRIPTS, template=TEMPLATE, ctx=1024)


@pytest.fixture(scope="module")
def model(path):
    with vkinfer.load(path, max_memory="1G") as loaded:
        yield loaded


@pytest.fixture
def prompts(model, monkeypatch):
    """The texts of the prompts that reach the engine."""
    seen, add = [], model.engine.add
    monkeypatch.setattr(model.engine, "add", lambda new: (seen.append(model.tokenizer.decode(new.prompt)), add(new)))
    return seen


def test_a_reply_has_its_finish_reason_and_token_counts(model):
    stream = model.chat(HI, think=True)
    assert isinstance(stream, vkinfer.Stream) and isinstance(next(stream), vkinfer.Piece)
    reply = stream.reply()
    assert isinstance(reply, vkinfer.Reply) and reply == stream.reply()
    assert reply.message == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    assert (reply.finish.reason, reply.finish.usage.completion_tokens) == ("stop", 5)
    assert reply.finish.usage.prompt_tokens == len(model.tokenizer.encode_prompt(chatml("Hi") + "~"))
    assert model.generate("+", 3).reply().finish.reason == "length"
    assert model.generate("Hi", stop="o th").reply().finish.stop == "o th"


def test_a_reply_that_the_context_cut_off_is_there_after_its_error(path):
    with vkinfer.load(path, 32) as model:
        stream = model.chat(HI, chat_template_kwargs={"cue": "+"})
        with pytest.raises(vkinfer.IncompleteReply):
            stream.reply()
    assert stream.reply().finish.context_full and stream.reply().text.startswith("-+-")


def test_a_closed_stream_has_no_reply(model):
    stream = model.generate("+")
    next(stream)
    stream.close()
    with pytest.raises(vkinfer.VkinferError, match="closed"):
        stream.reply()


def test_a_round_of_tool_use(model, prompts):
    tools = [{"type": "function", "function": WEATHER}]
    reply = model.chat(HI, tools=tools, chat_template_kwargs={"cue": "^"}).reply()
    (call,) = reply.calls
    assert (reply.finish.reason, call.name, json.loads(call.arguments)) == ("tool_calls", "weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}
    assert model.chat([*HI, reply.message, result], tools=tools).reply().text == "Hello there"
    assert prompts[1].count("Oslo") == prompts[0].count("Oslo") + 1 and "Sleet" in prompts[1]
    forced = model.chat(HI, tools=[{"name": "other"}, WEATHER], tool_choice="required", allowed_tools=["weather"])
    assert [call.name for call in forced.reply().calls] == ["weather"]


def test_schemas_and_grammars_bind_the_answer(model):
    assert json.loads(model.chat(HI, schema=CITY).reply().text) == {"city": "Oslo"}
    assert model.generate("Hi", grammar='root ::= "yes" | "no"').reply().text in ("yes", "no")


def test_log_probabilities_are_those_of_the_logits(model):
    reply = model.generate("ab", 1, logprobs=2, echo=True).reply()
    tokens = [each.chosen.token for each in reply.logprobs]
    logits = model.logits(tokens[:-1]).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[[0, 1], tokens[1:]]
    assert reply.text == "abHel" and [len(each.likeliest) for each in reply.logprobs] == [0, 2, 2]
    assert [each.chosen.logprob for each in reply.logprobs[1:]] == pytest.approx(expected, abs=0.05)


def test_biases_penalties_and_ignoring_the_end(model):
    assert model.generate("+", 2, logit_bias={"z": 100}).reply().text == "zz"
    assert model.generate("+", 1, logit_bias={ord("-"): -math.inf, ord("q"): 30}).reply().text == "q"
    assert model.generate("Hi", 6, ignore_eos=True).reply().finish.reason == "length"
    close = {"temperature": 0, "logit_bias": {"z": 39}}  # one less than the script's own token
    assert model.generate("+", 3, **close).reply().text == "-+-"
    assert model.generate("+", 3, presence_penalty=2, **close).reply().text == "-+z"
    assert model.generate("+", 3, frequency_penalty=2, **close).reply().text == "-+z"
    assert model.generate("-+", 1, repeat_penalty=2, repeat_last_n=1, **close).reply().text == "-"
    assert model.generate("-+", 1, repeat_penalty=2, repeat_last_n=2, **close).reply().text == "z"


def test_many_prompts_run_at_once_and_a_bad_one_keeps_its_place(model):
    assert model.parallel > 1
    first, wrong, long, ids = model.generate_many(iter(["Hi", b"Hi", "x" * 1025, [ord("+")]]), 4)
    assert (first.text, ids.text) == ("Hello there", "-+-+")
    assert "bytes" in str(wrong) and isinstance(long, vkinfer.PromptTooLong)
    wrong, right = model.chat_many(["Hi", HI], think=True)
    assert isinstance(wrong, vkinfer.VkinferError) and (right.reasoning, right.text) == ("Hm", "Yes")


def test_loading_with_a_template_and_a_draft_model(path):
    with vkinfer.load(
        path, np.int64(96), parallel=np.int64(2), draft=path, chat_template="{{ messages[0].content }}+"
    ) as model:
        assert model.parallel == 2 and model.engine.speculation
        assert model.chat(HI, 4).reply().text == "-+-+"


@pytest.mark.parametrize("kind", [GenerateOptions, ChatOptions])
def test_every_option_takes_none_and_refuses_other_types_at_the_call(model, kind):
    one, many, prompt = (
        (model.chat, model.chat_many, HI) if kind is ChatOptions else (model.generate, model.generate_many, "Hi")
    )
    assert one(prompt, **dict.fromkeys(kind.__annotations__)).reply().text == "Hello there"
    for name in (*kind.__annotations__, "max_tokens"):
        for value in (object(), [object()], {(): object()}, b"1", *([] if _RULES[name].holds("1") else ["1"])):
            for call, given in ((one, prompt), (many, [prompt])):
                with pytest.raises(vkinfer.VkinferError, match=name):
                    call(given, **{name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("Hi", temp=0), "no option 'temp'"),
        (lambda model: model.chat(HI, temprature=0), "Did you mean `temperature`"),
        (lambda model: model.generate("Hi", tools=[WEATHER]), "no option 'tools'"),
        (lambda model: model.generate(None), "Token ids"),
        (lambda model: model.generate(HI, echo=True), "Token ids"),
        (lambda model: model.generate([1], suffix="x"), "suffix"),
        (lambda model: model.generate("Hi", suffix="x"), "middle"),
        (lambda model: model.generate("Hi", logprobs=21), "0 to 20"),
        (lambda model: model.generate("Hi", logit_bias={1: math.nan}), "logit_bias"),
        (lambda model: model.generate("Hi", logit_bias={VOCABULARY: 1}), "outside"),
        (lambda model: model.generate_many("Hi"), "list of prompts"),
        (lambda model: model.generate_many(["Hi"], top_p=2), "top-p"),
        (lambda model: model.chat_many([HI], schema={"type": "wrong"}), "schema"),
        (lambda model: model.chat("Hi"), "list of one or more messages"),
        (lambda model: model.chat(7), "list of one or more messages"),
        (lambda model: model.chat(HI, think="no"), "think"),
        (lambda model: model.chat(HI, chat_template_kwargs={"tools": [5]}), "variable 'tools'"),
        (lambda model: model.chat([{"role": "assistant", "tool_calls": np.ones(2)}]), "tool_calls"),
        (lambda model: model.chat([{"role": "assistant", "reasoning": np.ones(2)}]), "reasoning"),
        (lambda model: model.chat([{"role": "assistant", "tool_calls": [{}]}]), "tool_calls"),
        (lambda model: model.chat([{"role": "user", "content": [{"type": "input_audio"}]}]), "only text"),
        (lambda model: model.chat(HI, tools=[{"parameters": CITY}]), "A tool must"),
        (lambda model: model.chat(HI, tools=[{"name": "f", "input_schema": CITY}]), "input_schema"),
        (lambda model: model.chat_many([HI], tool_choice="required"), "no `tools`"),
        (lambda model: model.chat(HI, tools=[WEATHER], allowed_tools=["other"]), "allowed_tools"),
        (lambda model: model.tokenizer.encode(b"Hi"), "string"),
        (lambda model: model.tokenizer.decode("Hi"), "Token id"),
        (lambda model: model.tokenizer.decode(7), "Token ids"),
    ],
)
def test_a_wrong_argument_is_named(model, call, message):
    with pytest.raises(vkinfer.VkinferError, match=message):
        call(model)


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": 7},
        {"model": Path("a\0b")},
        {"draft": True},
        {"n_ctx": 64},
        {"kv_type": []},
        {"max_memory": "6X"},
        {"max_memory": "1K"},
        {"parallel": "2"},
        {"parallel": 0},
        {"speculate": "no"},
        {"chat_template": Path("a.jinja")},
        {"chat_template": "templates/a.jinja"},
        {"chat_template": ""},
    ],
)
def test_a_wrong_argument_of_load_is_an_error(path, wrong):
    with pytest.raises(vkinfer.VkinferError):
        vkinfer.load(**{"model": path} | wrong)


OUTPUTS = {
    "stream.py": r"Hello there\n4 tokens, ended by stop\n",
    "classify.py": r"((cat|dog|horse): .*\n){3}",
    "tools.py": r"weather\((Oslo\) = sleet|Rome\) = sun)\nHello there\n",
    "next_token.py": r"100.0% 'Hel'\n(  0.0% .*\n){4}",
}


@pytest.mark.parametrize("name", sorted(example.name for example in EXAMPLES.glob("*.py")))
def test_an_example_runs(name, path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(path)])
    runpy.run_path(EXAMPLES / name)
    assert re.fullmatch(OUTPUTS[name], capsys.readouterr().out)
