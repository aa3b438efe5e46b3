"""Ollama's API, through its own SDK."""

import json

import ollama
import pytest

from tests.scripted import CHATML, CONTEXT, END, chatml, write_scripted
from tests.server.serving import HI, PATIENCE, serving
from vkinfer.engine.generation import Generation
from vkinfer.errors import VkinferError

# The prompt's last character chooses the script.
TEMPLATE = (
    "{% for m in messages %}{% for call in m.tool_calls or [] %}"
    "[{{ call.id }} {{ call.function.name }} {{ call.function.arguments.values() | join }}]{% endfor %}"
    "{% if m.role == 'tool' %}[{{ m.tool_call_id }} {{ m.name }} {{ m.content }}]{% endif %}{% endfor %}"
    f"{CHATML}{{# <tool_call> #}}"
    "{{ '' if messages[-1].role == 'tool' else '@' if tools else '^' if enable_thinking else '' }}"
)
SCRIPTS = [
    [b"Hello", b" there", END],
    [b"?", b"z", b"z"],
    [b"<fim_prefix>", b"<fim_suffix>", b"<fim_middle>", b"middle", END],
    [b"^", b"<think>", b"Hm", b"</think>", b"Yes", END],
    [b"@", b"<tool_call>", b'{"name": "weather", "arguments": {"city": "Oslo"}}', b"</tool_call>", END],
]


def weather(city: str) -> str:
    """Forecasts.

    Args:
        city: Where.
    """
    return f"Rain in {city}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = write_scripted(tmp_path_factory.mktemp("model") / "m.gguf", *SCRIPTS, template=TEMPLATE, ctx=2 * CONTEXT)
    with serving(path) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    with ollama.Client(str(served.http.base_url), timeout=PATIENCE, trust_env=False) as client:
        yield client


@pytest.fixture
def tasks(served, monkeypatch):
    """What reaches the engine."""
    tasks, add = [], served.model.engine.add
    monkeypatch.setattr(served.model.engine, "add", lambda new: (tasks.append(new.task), add(new)))
    return tasks


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """Gives the last response, with the messages and log-probabilities of a stream put together in it."""

    def run(messages=HI, **options):
        if request.param == "whole":
            return client.chat("any", messages, **options)
        *others, last = parts = list(client.chat("any", messages, stream=True, **options))
        assert last.done and not any(part.done for part in others)
        last.logprobs = [entry for part in parts for entry in part.logprobs or []] or None
        last.message = ollama.Message(
            role=last.message.role,
            content="".join(part.message.content for part in parts),
            thinking="".join(part.message.thinking or "" for part in parts) or None,
            tool_calls=[call for part in parts for call in part.message.tool_calls or []] or None,
        )
        return last

    return run


def test_a_chat_has_its_answer_and_figures(chat):
    reply = chat(options={"num_ctx": 4096}, keep_alive="30m")
    assert (reply.model, reply.message.role, reply.message.content) == ("any", "assistant", "Hello there")
    assert (reply.done_reason, reply.eval_count) == ("stop", 3)
    assert reply.prompt_eval_count == len(chatml("Hi").replace("<|im_start|>", "<").replace("<|im_end|>", ">"))
    assert reply.total_duration > reply.load_duration + reply.prompt_eval_duration + reply.eval_duration


@pytest.mark.parametrize(("think", "thinking"), [(True, "Hm"), ("high", "Hm"), (False, None)])
def test_thinking_comes_apart_from_the_answer(chat, think, thinking):
    message = chat(think=think).message
    assert (message.thinking, message.content) == (thinking, "Yes" if think else "Hello there")


def test_a_round_of_tool_use(chat, served, tasks):
    reply = chat(tools=[weather])
    (call,) = reply.message.tool_calls
    assert (call.function.name, call.function.arguments, reply.done_reason) == ("weather", {"city": "Oslo"}, "stop")
    result = {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}
    assert chat([*HI, reply.message, result], tools=[weather]).message.content == "Hello there"
    assert "weather Oslo]" in (prompt := served.model.tokenizer.decode(tasks[-1].prompt))
    assert "weather Rain in Oslo]" in prompt


def test_results_find_their_calls_without_ids(client, served, tasks):
    calls = [{"function": {"name": name, "arguments": {"city": city}}} for name, city in ("fa", "gb", "fc")]
    results = [{"tool_name": "g", "content": "b"}, {"content": "a"}, {"tool_name": "f", "content": "c"}]
    client.chat("any", [*HI, {"role": "assistant", "tool_calls": calls}, *({"role": "tool"} | r for r in results)])
    *notes, _ = served.model.tokenizer.decode(tasks[0].prompt).split("]")
    assert sorted(notes[:3]) == sorted(notes[3:]) and len({note.split()[0] for note in notes}) == 3


def test_options_reach_the_sampler_and_end_the_reply(chat, tasks):
    settings = {"temperature": 0.5, "top_k": 7.0, "top_p": 0.9, "min_p": 0.1, "repeat_penalty": 1.25, "seed": 3}
    reply = chat(options=settings | {"num_predict": 1})
    assert (reply.message.content, reply.done_reason) == ("Hello", "length")
    assert {name: getattr(tasks[0].sampling, name) for name in settings} == settings
    assert chat(options={"stop": ["ere"], "num_predict": -2}).message.content == "Hello th"


def test_a_format_binds_the_answer(chat):
    assert json.loads(chat(format={"const": [1, "a"]}).message.content) == [1, "a"]
    assert chat(format="json", options={"num_predict": 8, "seed": 1}).message.content.lstrip().startswith("{")


def test_log_probabilities(chat):
    scored = chat(logprobs=True, top_logprobs=2).logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in scored] == [("Hello", 2), (" there", 2)]
    assert (scored[0].logprob, scored[0].top_logprobs[1].logprob) == pytest.approx((0, -40), abs=0.5)


def test_generate_goes_on_from_its_context(client, served, tasks):
    first = client.generate("any", "Hi é", system="Be brief")
    *parts, second = client.generate("any", "More", context=first.context, stream=True)
    client.generate("any", "Again", context=second.context)
    assert first.response == "".join(part.response for part in parts) == "Hello there"
    expected = chatml("Hi é", "Hello there", "More", "Hello there", "Again", system="Be brief")
    assert served.model.tokenizer.decode(tasks[-1].prompt) == expected
    assert client.generate("any", "Hi", think=True).thinking == "Hm"


def test_a_raw_prompt_skips_the_template(client):
    reply = client.generate("any", "a?", raw=True, options={"num_predict": 3})
    assert (reply.response, reply.prompt_eval_count, reply.context) == ("zzz", 2, None)


def test_a_suffix_asks_for_the_middle(client, served, tasks):
    assert client.generate("any", "a", suffix="b").response == "middle"
    assert served.model.tokenizer.decode(tasks[0].prompt) == "<fim_prefix>a<fim_suffix>b<fim_middle>"


def test_it_streams_lines_by_default_and_names_what_it_ignores(served):
    options = {"num_ctx": 8192, "mirostat": 0, "num_gpu": 1, "tfs_z": 1, "top_k": None, "flavour": 1}
    body = {"model": "any", "messages": HI, "options": options, "keep_alive": 1800, "format": "", "chat_id": "a"}
    response = served.http.post("/api/chat", content=json.dumps(body))
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["message"]["content"] for line in response.text.splitlines()] == ["Hello", " there", ""]
    assert response.headers["x-ignored-parameters"] == "flavour, chat_id"


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, "reads only text"),
        ("chat", {"messages": HI, "options": {"mirostat": 2}}, "'mirostat'"),
        ("chat", {"messages": HI, "options": {"typical_p": 0.5}}, "'typical_p'"),
        ("chat", {"messages": HI, "format": "yaml"}, "'format'"),
        ("generate", {"prompt": "a", "images": ["AAAA"]}, "reads only text"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}!"}, "'template'"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, "'system'"),
        ("generate", {"prompt": "a", "context": [1, 2, 3]}, "'context'"),
        ("generate", {"prompt": "a", "suffix": "b", "think": True}, "'think'"),
        ("generate", {"prompt": "a" * 999}, "context size"),
    ],
)
def test_what_cannot_be_honoured_is_refused(served, route, body, cause):
    response = served.http.post(f"/api/{route}", json=body)
    assert response.status_code == 400 and cause in response.json()["error"]


def test_a_failure_ends_the_reply_with_its_cause(chat, monkeypatch):
    def fail(*_):
        raise VkinferError("It went wrong.")

    monkeypatch.setattr(Generation, "push", fail)
    with pytest.raises(ollama.ResponseError, match="It went wrong"):
        chat()


def test_models_cannot_be_changed(client):
    for change in (client.pull, client.push, client.create, client.delete, lambda name: client.copy(name, "b")):
        with pytest.raises(ollama.ResponseError, match="vkinfer serve MODEL"):
            change("owner/name")
    with pytest.raises(ollama.ResponseError, match="an embedding model"):
        client.embed("any", "Hi")


def test_the_model_is_listed_and_shown(client, served):
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert (listed.model, listed.details.family, listed.details.quantization_level) == ("tiny", "llama", "F32")
    assert (running.digest, running.context_length) == (listed.digest, 2 * CONTEXT)
    assert (shown.template, shown.capabilities) == (TEMPLATE, ["completion", "tools", "thinking", "insert"])
    assert shown.modelinfo["general.parameter_count"] == 2 * 288 * 32 + 7 * 32 * 32 + 3 * 32
    assert f"num_ctx {2 * CONTEXT}" in served.http.post("/api/show", json={"name": "any"}).json()["parameters"]
    assert tuple(map(int, served.http.get("/api/version").json()["version"].split("."))) > (0, 6, 4)


def test_the_root_says_what_is_here(served):
    text = served.http.get("/").text
    assert "tiny" in text and "POST /api/chat" in text and "/api/pull" not in text
    assert (served.http.head("/").status_code, served.http.head("/api/tags").content) == (200, b"")


def test_a_history_as_open_webui_writes_it(served, tasks):
    call = {"index": 0, "id": "mine", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    history = [*HI, {"role": "assistant", "content": "", "tool_calls": [call, call | {"id": None}]}]
    history.append({"role": "tool", "content": "Rain", "tool_call_id": "mine"})
    body = {"model": "tiny:latest", "messages": history, "stream": False, "keep_alive": -1, "format": None}
    reply = served.http.post("/api/chat", json=body | {"options": {"repeat_last_n": 64, "use_mlock": True}}).json()
    assert (reply["model"], reply["message"]["content"]) == ("tiny:latest", "Hello there")
    assert "[mine weather Rain]" in served.model.tokenizer.decode(tasks[0].prompt)
