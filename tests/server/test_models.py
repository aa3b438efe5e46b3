"""Several models in one server, with what it logs and counts."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.rig import best_device
from tests.scripted import CHATML, CONTEXT, END, write_scripted
from tests.server.serving import HI, PATIENCE, serving, wait_until
from vkinfer.engine.page_memory import PageMemory
from vkinfer.engine.request import SamplingOptions
from vkinfer.engine.settings import LoadSettings
from vkinfer.engine.survey import Survey
from vkinfer.files.gguf import read_gguf
from vkinfer.loading import plan_for
from vkinfer.ops.batch import PAGE
from vkinfer.progress import silent
from vkinfer.server.cards import Defaults
from vkinfer.server.needs import Needs

KEY = {"Authorization": "Bearer secret"}
TEMPLATE = (
    "{{ raise_exception('I dislike ' + messages[0].content) if messages[0].content.startswith('!') else '' }}"
    f"{CHATML}{{{{ '' if enable_thinking is false else '^' }}}}"
)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, others = tmp_path_factory.mktemp("models"), [[b"?", b"z", b"z"], [b"^", b"<think>", b"Hm", b"</think>"]]
    return {
        name: write_scripted(folder / f"{name}.gguf", [f"I am {name}".encode(), END], *others, template=TEMPLATE)
        for name in "abc"
    }


@pytest.fixture(scope="module")
def two_fit(paths):
    files = {name: read_gguf(path) for name, path in paths.items()}
    return 2 * Needs(files, LoadSettings(parallel=2, max_memory=1 << 27), best_device().index, silent).of["a"].least


@pytest.fixture(scope="module")
def served(paths, two_fit):
    defaults = Defaults(SamplingOptions(temperature=0.25, top_k=5), think=False)
    with serving(paths, parallel=2, api_keys=("secret",), defaults=defaults, max_memory=two_fit) as served:
        served.http.headers.update(KEY)
        yield served


@pytest.fixture(scope="module")
def client(served):
    with ollama.Client(str(served.http.base_url), headers=KEY, timeout=PATIENCE, trust_env=False) as client:
        yield client


def ask(served, model, messages=HI, **options):
    return served.client.chat.completions.create(model=model, messages=messages, **options).choices[0].message


def loaded(client):
    return "".join(model.model for model in client.ps().models)


def figure(served, name, **labels):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"vkinfer_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_each_request_gets_its_model_and_the_least_recently_used_goes(served, client, two_fit):
    assert [ask(served, name).content for name in ("a", "B:latest", "a", "c")] == [f"I am {name}" for name in "abac"]
    assert loaded(client) == "ac"
    cards = served.client.models.list().data
    assert [(card.id, card.max_model_len) for card in cards] == [(name, CONTEXT) for name in "abc"]

    plans = [model.engine.runner.plan for model in served.server._models.opened.values()]
    page = served.model.engine.runner.kv.pages.pages[0].memory[0].size
    assert sum(plan.weights + plan.working + plan.pools.pages * page for plan in plans) <= two_fit
    assert served.client.completions.create(model="c", prompt="?", max_tokens=999).usage.total_tokens == CONTEXT


def test_a_request_can_name_only_the_models_that_were_given(served, client, paths):
    for name in ("owner/name", str(paths["b"]), "../b"):
        with pytest.raises(openai.NotFoundError, match="'a', 'b', 'c'"):
            ask(served, name)
    with pytest.raises(ollama.ResponseError, match="not found"):
        client.show("default")
    assert served.http.post("/completion", json={"prompt": "a"}).status_code == 400


def test_running_requests_keep_their_models(served, client, monkeypatch):
    ask(served, "a"), ask(served, "c")
    running = threading.Event()
    for model in served.server._models.opened.values():
        monkeypatch.setattr(model.engine, "step", lambda step=model.engine.step: step() if running.wait(0.002) else [])
    with ThreadPoolExecutor(3) as threads:
        try:
            replies = []
            for name in "acb":
                replies.append(threads.submit(ask, served, name))
                wait_until(lambda name=name: figure(served, "requests_waiting", model=name) == 1)
            assert loaded(client) == "ac"
        finally:
            running.set()
    assert [reply.result().content for reply in replies] == ["I am a", "I am c", "I am b"]


def test_an_empty_request_loads_or_unloads(served, client):
    assert client.generate("b").done_reason == "load" and "b" in loaded(client)
    assert client.chat("b", [], keep_alive="0s").done_reason == "unload" and "b" not in loaded(client)
    assert figure(served, "model_loaded", model="b") == 0


def test_a_model_that_fails_to_load_leaves_the_others_working(served, client, paths):
    client.generate("b", keep_alive=0)
    moved = paths["b"].rename(paths["b"].with_suffix(".moved"))
    try:
        with pytest.raises(openai.InternalServerError, match="'b' can't be loaded"):
            ask(served, "b")
    finally:
        moved.rename(paths["b"])
    assert ask(served, "c").content == "I am c"


def test_the_defaults_yield_to_a_request(served):
    body = {"model": "c", "prompt": "a", "top_k": 9}
    settings = served.http.post("/completion", json=body).json()["generation_settings"]
    assert (settings["temperature"], settings["top_k"]) == (0.25, 9)
    assert served.http.get("/props?model=b").json()["default_generation_settings"]["params"]["top_k"] == 5
    assert "reasoning_content" not in ask(served, "c").model_extra
    assert ask(served, "c", reasoning_effort="low").reasoning_content == "Hm"


def test_the_metrics_agree_with_the_replies(served):
    names = (
        "prompt_tokens_total",
        "cached_tokens_total",
        "generated_tokens_total",
        "time_to_first_token_seconds_count",
    )
    served.wait_for_requests(0)  # a request is counted just after its reply has gone out
    before = [figure(served, name, model="c") for name in names]
    usages = [served.client.completions.create(model="c", prompt="count me").usage for _ in range(2)]
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    wait_until(lambda: figure(served, names[-1], model="c") == before[-1] + 2)
    assert [figure(served, name, model="c") - old for name, old in zip(names, before, strict=True)] == [
        16,
        cached,
        4,
        2,
    ]
    assert cached > 0 and figure(served, "requests_total", model="c", route="/completions", status="200") >= 2

    served.http.get("/mine"), served.http.get("/v1/models/mine"), served.http.post("/api/chat", json={"model": "mine"})
    assert "mine" not in served.http.get("/metrics").text
    assert served.http.get("/metrics", headers={"Authorization": ""}).status_code == 401


def test_preemptions_are_counted(served, client, monkeypatch):
    def grow(memory, grow=PageMemory.grow):
        return [] if memory._blocks else grow(memory)[: CONTEXT // PAGE + 1]

    client.generate("c", keep_alive=0)
    monkeypatch.setattr(PageMemory, "grow", grow)
    body = {"model": "c", "prompt": [f"{letter}{'.' * 99}?" for letter in "ab"]}
    before = figure(served, "preemptions_total")
    assert [reply["tokens_predicted"] for reply in served.http.post("/completion", json=body).json()] == [155] * 2
    assert figure(served, "preemptions_total") > before
    assert figure(served, "kv_pages_in_use") == figure(served, "requests_running") == 0
    client.generate("c", keep_alive=0)
    assert figure(served, "preemptions_total") > before  # a counter outlives its model


def test_the_log_has_causes_but_no_secrets(served, caplog):
    def line(path, headers=None, **body):
        served.http.post(path, headers=headers, json={"model": "c"} | body)
        wait_until(lambda: any(path[:6] in text for text in caplog.messages))
        (text,) = [text for text in caplog.messages if path[:6] in text]
        assert "private" not in text and "secret" not in text and text.isprintable()
        caplog.clear()
        return text

    ask(served, "c")
    caplog.set_level(logging.INFO, "vkinfer.server")
    text = line("/api/generate?key=secret", prompt="private", raw=True, **{'odd"\n\x1b': 1})
    assert "POST /api/generate 200" in text and "model=c prompt=7" in text and r'ignored="odd\"\n\x1b"' in text
    assert "API key is missing" in line("/api/chat", {"Authorization": "Bearer private"})
    assert "chat template" in line("/api/chat", messages=[{"role": "user", "content": "!private"}])
    assert "--allow-origin http://page.test" in line("/api/chat", {"Origin": "http://page.test"})
    assert r"/nothing\n 404" in line("/nothing%0A")


@pytest.mark.filterwarnings("ignore:.*GPU's memory")
@pytest.mark.parametrize("mebibytes", [43, 46, 200])
def test_any_share_keeps_the_promise_and_holds_the_whole_pool(tmp_path, mebibytes):
    file = read_gguf(write_scripted(tmp_path / "long.gguf", [b"a", END], ctx=32768))
    settings = LoadSettings(parallel=4, max_memory=mebibytes << 20)
    needs = Needs({"a": file, "b": file}, settings, best_device().index, silent)
    _, _, alone = plan_for(file, settings, best_device().index)
    for share in (*needs.of["a"], sum(needs.of["a"]) // 2):
        with needs.load("a", share, silent) as model:
            plan = model.engine.runner.plan
        assert (plan.ctx, plan.limits.parallel) == (alone.ctx, alone.limits.parallel)
        pool = Survey(file, "f16").bytes(plan.pools)
        assert pool >= plan.context and plan.weights + plan.working + pool <= share <= settings.max_memory
