"""One server with a chat model, an embedder and a reranker, through the clients' own libraries."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

from tests.embedders import Tiny, distance, unit
from tests.scripted import END, write_scripted
from tests.server.serving import HI, PATIENCE, serving
from vkinfer.errors import DeviceLost
from vkinfer.server.errors import ApiError
from vkinfer.server.served_embedder import ServedEmbedder

NEAR = 5e-3


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny("bert", tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    return Tiny("bert-reranker", tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def served(tiny, ranker, tmp_path_factory):
    chat = write_scripted(tmp_path_factory.mktemp("chat") / "chat.gguf", [b"Hello", END])
    with serving({"vectors": tiny.gguf(), "chat": chat, "ranks": ranker.gguf()}, most_requests=32) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    with ollama.Client(str(served.http.base_url), timeout=PATIENCE, trust_env=False) as client:
        yield client


def embed(served, input, **options):
    reply = served.client.embeddings.create(model="vectors", input=input, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data], reply.usage.prompt_tokens


def test_openai_s_client_gets_base64_floats_and_fewer_dimensions(served, tiny):
    rows, tokens = embed(served, tiny.texts)  # it asks for base64 by itself
    assert distance(rows, tiny.unit_rows) < NEAR and tokens == tiny.expected["lengths"].sum()
    assert (np.float32(embed(served, tiny.texts, encoding_format="float")[0]) == np.float32(rows)).all()
    assert distance(embed(served, tiny.texts[0], dimensions=8)[0], unit(tiny.unit_rows[:1, :8])) < NEAR


def test_token_ids_are_taken_as_they_are(served, tiny):
    tokens = served.http.post("/tokenize", json={"model": "vectors", "content": tiny.texts[3]}).json()["tokens"]
    for given in ([2, *tokens, 3], [[2, *tokens, 3]]):
        assert distance(embed(served, given)[0], tiny.unit_rows[3:4]) < NEAR


def test_ollama_s_client_embeds(client, tiny):
    reply = client.embed("vectors:latest", tiny.texts, keep_alive="5m")
    assert distance(reply.embeddings, tiny.unit_rows) < NEAR
    assert reply.prompt_eval_count == tiny.expected["lengths"].sum()
    assert distance(client.embeddings("vectors", tiny.texts[0]).embedding, tiny.unit_rows[0]) < NEAR
    assert client.embed("vectors").embeddings == [] and client.show("vectors").capabilities == ["embedding"]
    assert len(client.embed("vectors", "a " * 300, truncate=True, dimensions=5).embeddings[0]) == 5
    with pytest.raises(ollama.ResponseError, match="302 tokens, but the model takes 256"):
        client.embed("vectors", "a " * 300)


def test_documents_come_back_with_the_best_first(served, ranker):
    body = {"query": ranker.query, "documents": [{"text": ranker.texts[0]}, *ranker.texts[1:]]}
    results = served.http.post("/v1/rerank", json=body | {"top_n": 5, "return_documents": True}).json()["results"]
    expected, scores = ranker.expected["scores"], [result["relevance_score"] for result in results]
    assert scores == pytest.approx(sorted(expected, reverse=True)[:5], abs=NEAR)
    assert scores == pytest.approx([expected[result["index"]] for result in results], abs=NEAR)
    assert all(result["document"]["text"] == ranker.texts[result["index"]] for result in results)
    assert served.http.post("/rerank", json=body | {"documents": []}).json()["results"] == []


def test_requests_of_all_kinds_run_side_by_side(served, client, tiny):
    def ask(index):
        if index % 4 == 3:
            return served.client.chat.completions.create(model="chat", messages=HI).choices[0].message.content
        order = np.random.default_rng(index).integers(1, 5, 600 if index == 0 else 3)
        return distance(embed(served, [tiny.texts[each] for each in order])[0], tiny.unit_rows[order]) < NEAR

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == [True, True, True, "Hello"] * 3
    assert {"vectors", "chat"} <= {model.model for model in client.ps().models}
    assert 'vkinfer_model_loaded{model="vectors"} 1.0' in served.http.get("/metrics").text
    assert served.http.post("/v1/chat/completions", json={"messages": HI}).json()["model"] == "chat"


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("embeddings", {"model": "chat", "input": "a"}, "Set 'model' to 'vectors'"),
        ("embeddings", {"model": "ranks", "input": "a"}, "'ranks' is a reranker"),
        ("rerank", {"model": "vectors", "query": "a", "documents": ["b"]}, "'vectors' is an embedding model"),
        ("chat/completions", {"model": "vectors", "messages": HI}, "an embedding model"),
        ("completions", {"model": "ranks", "prompt": "a"}, "a reranker"),
        ("embeddings", {"input": []}, "empty list"),
        ("embeddings", {"input": [[]]}, "empty"),
        ("embeddings", {"input": ["a", 1]}, "'input"),
        ("embeddings", {"input": [1, 10**6]}, "outside the model's vocabulary"),
        ("embeddings", {"input": [1] * 257}, "257 tokens"),
        ("embeddings", {"input": [""] * 600 + ["a " * 300]}, "Text 601 has 302 tokens, but the model takes 256"),
        ("embeddings", {"input": [""] * 20000}, "20,000 texts"),
        ("embeddings", {"input": "a", "dimensions": 41}, "the model's 40"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_requests_are_refused(served, route, body, words):
    reply = served.http.post(f"/v1/{route}", json=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_an_unknown_model_is_not_found(served):
    with pytest.raises(openai.NotFoundError):
        served.client.embeddings.create(model="other", input="a")


def test_waiting_requests_share_a_step_and_a_lost_gpu_stops_the_server(served, tmp_path, monkeypatch):
    async def scenario(model):
        failures, steps = [], []
        embedder = ServedEmbedder(served.server._models.card("vectors"), model, failures.append)
        texts, queue = [model.checked_ids([2, 3], False)], model.runner.queue
        monkeypatch.setattr(model.runner, "queue", lambda batch: steps.append(len(batch)) or queue(batch))
        left, *staying = (embedder._submit(texts) for _ in range(6))
        left.cancel()
        await asyncio.gather(*staying)
        assert steps == [5]

        def lose(batch):
            raise DeviceLost("It was lost.")

        monkeypatch.setattr(model.runner, "queue", lose)
        with pytest.raises(ApiError, match="stopping"):
            await embedder.token_lists([[2, 3]], False)
        assert [type(failure) for failure in failures] == [DeviceLost]

    with Tiny("bert", tmp_path).load() as model:
        asyncio.run(scenario(model))
