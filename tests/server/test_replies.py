"""What the official client gets."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest

from tests.engine.models import LLAMA, LOGITS, TOKENS
from tests.scripted import END, chatml, write_scripted
from tests.server.serving import HI, Served, serving

either_way = pytest.mark.parametrize("chat", [Served.chat, Served.streamed_chat])
SUN = "日".encode()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    reply = [b"<think>", b"Hm", b"</think>", b"Hel", b"lo ", SUN[:2], SUN[2:], b" there", END]
    path = write_scripted(tmp_path_factory.mktemp("model") / "model.gguf", reply, [b"?", b"z", b"z"], margin=20)
    with serving(path) as served:
        yield served


def test_models_and_health(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == 256
    with pytest.raises(openai.NotFoundError):
        served.client.models.retrieve("other")
    assert served.http.get("/health").json() == {"status": "ok", "requests": 0}


@either_way
@pytest.mark.parametrize(
    ("options", "content", "finish"),
    [
        ({}, "Hello 日 there", "stop"),
        ({"max_tokens": 4}, "Hel", "length"),
        ({"max_completion_tokens": 5}, "Hello ", "length"),
        ({"stop": ["o 日", "never"]}, "Hell", "stop"),
        ({"stop": None, "n": 1, "logit_bias": {}, "user": "me", "tools": []}, "Hello 日 there", "stop"),
    ],
)
def test_a_chat(served, chat, options, content, finish):
    (choice,) = chat(served, **options).choices
    assert (choice.message.role, choice.message.reasoning_content) == ("assistant", "Hm")
    assert (choice.message.content, choice.finish_reason) == (content, finish)


def test_usage_shows_that_a_conversation_reuses_its_prefix(served):
    first = served.chat([{"role": "user", "content": "Let us begin"}])
    length = len(served.model.tokenizer.encode(chatml("Let us begin"), special=True))
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (
        length,
        9,
        length + 9,
    )
    served.chat([{"role": "system", "content": "Another one"}, *HI])
    messages = [{"role": "user", "content": [{"type": "text", "text": "Let us begin"}]}, first.choices[0].message, *HI]
    *chunks, last = served.chat(messages, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.prompt_tokens_details.cached_tokens) == ([], length)
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]


def test_a_message_cannot_forge_a_control_token(served):
    plain, forged = (served.chat([{"role": "user", "content": text}]) for text in ("0123456789", END.decode()))
    assert plain.usage.prompt_tokens == forged.usage.prompt_tokens


@pytest.mark.parametrize("prompt", ["So?", ["So?"], [63], [[63]]])
def test_a_completion(served, prompt):
    (choice,) = served.complete(prompt).choices
    assert (choice.text, choice.finish_reason) == ("z" * 16, "length")
    assert [chunk.choices[0].text for chunk in served.complete(prompt, max_tokens=2, stream=True)] == ["z", "z", ""]
    assert served.complete(prompt, max_tokens=0).choices[0].text == ""


def test_the_frequency_penalty_breaks_a_loop(served):
    text = served.complete("?", temperature=0, frequency_penalty=1.5, presence_penalty=2, max_tokens=30).choices[0].text
    assert len(text) - len(text.lstrip("z")) in (12, 13)  # 2 + 12 * 1.5 ties with the margin


@either_way
def test_log_probabilities_of_a_chat_spell_the_answer(served, chat):
    entries = chat(served, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Hello 日 there"
    for entry in entries:
        assert [entry.logprob, *(top.logprob for top in entry.top_logprobs)] == pytest.approx([0, 0, -20], abs=0.2)


class Answer(pydantic.BaseModel):
    sure: bool
    score: int = pydantic.Field(ge=1, le=9)


def test_structured_output_overrides_the_model_beside_a_free_request(served):
    def parse(seed):
        return served.client.chat.completions.parse(model="any", messages=HI, response_format=Answer, seed=seed)

    with ThreadPoolExecutor() as pool:
        free = pool.submit(served.complete, "?", max_tokens=100)
        replies = list(pool.map(parse, range(4)))
    assert free.result().choices[0].text == "z" * 100
    assert all(isinstance(reply.choices[0].message.parsed, Answer) for reply in replies)
    assert len({reply.choices[0].message.content for reply in replies}) > 1
    start = served.chat(response_format={"type": "json_object"}, max_tokens=5).choices[0].message.content
    assert start.lstrip().startswith("{")


def test_log_probabilities_are_those_of_transformers_and_seeds_repeat():
    with serving(LLAMA) as served:
        logprobs = served.complete(TOKENS[:30], max_tokens=1, temperature=0, logprobs=1).choices[0].logprobs
        expected = LOGITS[29].max() - np.log(np.exp(LOGITS[29]).sum())
        assert logprobs.token_logprobs == pytest.approx([expected], abs=1e-2 * LOGITS.std())
        assert logprobs.top_logprobs == [{logprobs.tokens[0]: logprobs.token_logprobs[0]}]
        hot = {"temperature": 2, "top_p": 1, "extra_body": {"min_p": 0}}
        first, again, other = (served.complete(TOKENS[:1], seed=seed, **hot) for seed in (1, 1, 2))
        assert first.choices[0].text == again.choices[0].text != other.choices[0].text


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"n": 1000}, None, "128 replies"),
        ({"mirostat": 2}, "mirostat", "doesn't support"),
        ({"audio": {}}, "audio", "doesn't support"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"max_tokens": -2}, "max_tokens", "-1"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages.0.role", "'user'"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages", "reads only text"),
        ({"messages": [{"role": "user", "content": "z" * 300}]}, None, "context holds 256"),
        ({"messages": [{"role": "user", "content": "z " * 2_000_000}]}, None, "context holds 256"),
        ({"top_logprobs": 2}, "top_logprobs", "'logprobs'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, None, "enforced"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused(served, change, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        served.chat(extra_body=change, stream=True)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", param)


def test_a_schema_that_fails_once_the_reply_has_begun_is_the_request_s_fault(served):
    endless = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}
    with pytest.raises(openai.BadRequestError, match="no value fits"):
        served.chat(response_format=endless)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": ""}', 400),
        ("/v1/completions", b'{"prompt": [288]}', 400),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/embeddings", b"{}", 400),
        ("/v1/models", b"{}", 405),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_error_has_the_same_shape(served, path, body, status):
    response = served.http.post(path, content=body)
    assert (response.status_code, set(json.loads(response.text)["error"])) == (
        status,
        {"message", "type", "param", "code"},
    )
