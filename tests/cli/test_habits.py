"""The flags that people bring from llama.cpp and Ollama."""

import re
from dataclasses import fields

import pytest

from tests.scripted import END
from vkinfer.cli.reply_flags import SamplingFlags
from vkinfer.engine.request import SamplingOptions


def test_a_line_from_llama_cli_runs(vkinfer, hello):
    outcome = vkinfer("run", "-p", "Hi", "-n", -1, "-m", hello, "-c", 0, "--seed", -1, "--top-k", -1, terminal=True)
    assert (outcome.code, outcome.out) == (0, "Hello there\n") and "context 25/256" in outcome.err


def test_the_model_s_flag_goes_anywhere_but_a_value_is_never_a_flag(vkinfer, hello, prompts):
    vkinfer("run", "Hi", f"--model={hello}", "--system", "-ngl")
    vkinfer("run", "-m", hello, "--", "-m")
    assert [re.findall(r"\n(.+)<\|im_end", prompt.text) for prompt in prompts] == [["-ngl", "Hi"], ["-m"]]


@pytest.mark.parametrize(("given", "tokens"), [("0", 40000), ("8k", 8192), ("1K", 1024), (None, 32768)])
def test_a_context_in_thousands_or_in_full(vkinfer, scripted, given, tokens):
    outcome = vkinfer("info", "-m", scripted([b"a", END], ctx=40000), *(["-c", given] if given else []))
    assert re.search(rf"^context +{tokens} tokens$", outcome.out, re.MULTILINE), outcome


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "-ngl", 99], "every layer on the GPU"),
        (["bench", "--n-gpu-layers=99"], "--max-memory"),
        (["chat", "-ctk", "q8_0"], "--kv-type"),
        (["run", "-fa"], "flash attention"),
        (["serve", "-np", 4], "called --parallel"),
        (["run", "-ts", "3,1"], "called --tensor-split"),
        (["run", "--moe-cache-mib", 4000], "caches experts"),
        (["run", "-m", "b.gguf", "-m", "c.gguf"], "one model"),
        (["run", "-m"], "name of a model"),
    ],
)
def test_a_flag_that_vkinfer_lacks_gets_a_sentence(vkinfer, arguments, advice):
    outcome = vkinfer(arguments[0], "absent.gguf", *arguments[1:])
    outcome.assert_refused(advice)
    assert outcome.code == 2


def test_a_schema_and_a_template_need_no_file(vkinfer, hello, prompts):
    outcome = vkinfer("run", hello, "Hi", "--json-schema", ' {"const": [1]}', "--chat-template", "phi3")
    assert (outcome.out.replace(" ", ""), prompts[0].text) == ("[1]\n", "<|user|>\nHi<|end|>\n<|assistant|>\n")


def test_every_sampler_of_a_request_has_a_flag():
    assert {each.name for each in fields(SamplingOptions)} < {each.name for each in fields(SamplingFlags)}


def test_the_penalties_and_biases_have_their_effects(vkinfer, scripted):
    unsure = scripted([b"z", b"z"], margin=1.0)

    def reply(*flags):
        return vkinfer("run", unsure, "--raw", "-p", "zz", "-n", 4, "--temp", 0, "--logit-bias", "y=0.5", *flags).out

    assert reply("--presence-penalty", 0.3) == "zzzz"
    assert reply("--frequency-penalty", 0.3) == "zzyz"
    assert reply("--repeat-penalty", 4, "--repeat-last-n", 1) == "yzyz"
    assert reply("--logit-bias", f"{ord('z')}-inf") == "yyyy"


def test_a_reply_can_go_past_its_end_token(vkinfer, scripted):
    flags = ["-n", 4, "--temp", 0, "--logit-bias", "!=1", "--ignore-eos"]
    assert vkinfer("chat", scripted([b"a", END]), *flags, stdin=b"Hi").out == "a!a!\n"


def test_a_bias_in_each_spelling():
    given = ["1+2", "2-.5", "3=4", "4=-inf", "a=b=-1", "5+5=+1"]
    assert SamplingFlags(logit_bias=given).biases() == {1: 2, 2: -0.5, 3: 4, 4: -float("inf"), "a=b": -1, "5+5": 1}
