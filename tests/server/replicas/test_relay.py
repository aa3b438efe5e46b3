"""The server before its replicas, which here are in its own process, with only pickles between them."""

import asyncio
import json
import pickle
from contextlib import aclosing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.replicas.streams import ENDLESS, ERRORS, KEY, STREAMS, begun, openai_client, said, write_model
from tests.server.serving import serving, wait_until
from vkinfer.server.replicas.fleet import Fleet, ReplicaLost
from vkinfer.server.replicas.job import Answerer
from vkinfer.server.replicas.metrics import FleetMetrics
from vkinfer.server.replicas.relay import Relay


class Alternating(Fleet):
    """No two jobs in a row go to one replica. `deaths` says for each coming job after how many texts it is lost."""

    running = 2

    def __init__(self, models):
        self.models, self.jobs, self.deaths, self.is_held = models, [], [], False
        self._answerers = [Answerer(models, rank, 2) for rank in range(2)]
        self.cards, self.start, self.stop = models.cards, models.start, models.stop

    cards = start = stop = None

    async def answer(self, job, conversation):
        self.jobs.append((job, conversation))
        left = self.deaths.pop(0) if self.deaths else None
        async with aclosing(self._answerers[len(self.jobs) % 2].answer(pickle.loads(pickle.dumps(job)))) as parts:
            async for part in parts:
                if left is not None and left <= 0:
                    raise ReplicaLost
                yield pickle.loads(pickle.dumps(part))
                if left is not None:
                    left -= sum(b'"la"' in message.get("body", b"") for message in part.messages)
                if self.is_held:
                    await asyncio.Future()

    async def metrics(self):
        return dict(answerer.metrics() for answerer in self._answerers)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    def backend(models):
        metrics = FleetMetrics(fleet := Alternating(models))
        return fleet, Relay(fleet, metrics), metrics

    with serving(write_model(tmp_path_factory.mktemp("relay") / "m.gguf"), api_keys=(KEY, "b"), backend=backend) as it:
        it.http.headers["Authorization"] = f"Bearer {KEY}"
        it.fleet, it.url = it.server._models, str(it.http.base_url).rstrip("/")
        yield it


def figure(served, name, **labels):
    samples = (
        each for family in text_string_to_metric_families(served.http.get("/metrics").text) for each in family.samples
    )
    return sum(
        each.value for each in samples if each.name == f"vkinfer_{name}" and labels.items() <= each.labels.items()
    )


@pytest.mark.parametrize("dialect", STREAMS)
def test_a_stream_is_whole_or_ends_in_its_dialects_error(served, dialect):
    assert "".join(dialect(served.url, 20)) == "lali" * 10
    served.fleet.deaths = [1]
    with begun(dialect, served.url, 2000) as (first, stream), pytest.raises(ERRORS, match="replica that had"):
        assert first == "la"
        list(stream)


def test_a_lost_response_says_that_it_has_failed(served):
    served.fleet.deaths = [1]
    text = served.http.post("/v1/responses", json={"input": ENDLESS, "stream": True}).text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[-2:]] == ["response.failed", "error"]
    assert (events[-2]["response"]["id"], events[-2]["response"]["status"]) == (events[0]["response"]["id"], "failed")


def test_a_request_that_has_had_no_answer_is_tried_once_more(served):
    served.fleet.deaths = [0]
    assert served.chat().choices[0].message.content == "Hello"
    served.fleet.deaths = [0, 0]
    reply = served.http.post("/api/chat", json={"messages": said("Hi")})
    assert (reply.status_code, reply.json()) == (503, {"error": str(ReplicaLost())})


def test_stored_responses_hold_across_replicas_and_for_one_key(served):
    responses = served.client.responses
    first = responses.create(model="", input="One")
    second = responses.create(model="", input="Two", previous_response_id=first.id)
    third = responses.create(model="", input="Six", previous_response_id=second.id)
    assert third.usage.input_tokens == len("OneHelloTwoHelloSix")
    assert len({conversation for _, conversation in served.fleet.jobs[-3:]} - {""}) == 1
    assert responses.create(model="", input=[{"id": first.output[0].id}, *said("Ten")]).usage.input_tokens == 8
    assert responses.retrieve(second.id) == second
    with openai_client(served.url, "b") as other, pytest.raises(ERRORS, match="not found"):
        other.responses.create(model="", input="Two", previous_response_id=first.id)
    responses.delete(first.id)
    with pytest.raises(ERRORS, match="not found"):
        responses.create(model="", input="Two", previous_response_id=first.id)


def test_a_client_that_leaves_ends_its_generation(served):
    before, served.fleet.is_held = figure(served, "requests_total", status="499"), True
    with served.http.stream("POST", "/v1/completions", json={"prompt": ENDLESS, "max_tokens": -1, "stream": True}):
        served.fleet.is_held = False
    wait_until(lambda: figure(served, "requests_total", status="499") == before + 1)
    wait_until(lambda: served.fleet.models.loaded["tiny"].worker.load == 0)


def test_only_what_needs_a_model_goes_to_a_replica_and_never_with_a_key(served):
    served.fleet.jobs.clear()
    for path in "/", "/v1/models", "/api/tags", "/api/version", "/health":
        assert served.http.get(path).status_code == 200
    assert served.http.post("/absent").status_code == 404
    for header, status in {"Authorization": 401, "Host": 403, "Origin": 403}.items():
        assert served.http.post("/tokenize", json={}, headers={header: "example.org"}).status_code == status
    assert served.fleet.jobs == []
    assert served.http.get("/api/ps").json()["models"][0]["name"] == "tiny"
    assert served.http.get("/props", params={"model": "tiny"}).json()["total_slots"] == 3
    reply = served.http.post("/tokenize", json={"content": "a", "odd": 1}, headers={"X-Api-Key": KEY})
    assert (reply.json(), reply.headers["X-Ignored-Parameters"]) == ({"tokens": [97]}, "odd")
    assert served.http.post("/tokenize", content="[").status_code == 400
    assert len(served.fleet.jobs) == 4 and KEY.encode() not in pickle.dumps(served.fleet.jobs)


def test_the_metrics_count_a_request_once_and_tokens_by_replica(served):
    def figures():
        tokens = [figure(served, "generated_tokens_total", replica=rank) for rank in "01"]
        return [figure(served, "requests_total", model="tiny", route="/completions", status="200"), *tokens]

    before = figures()
    for _ in range(2):
        served.complete(ENDLESS, max_tokens=5)
    assert [now - then for now, then in zip(figures(), before, strict=True)] == [2, 5, 5]


def test_health_fails_while_no_replica_runs(served, monkeypatch):
    monkeypatch.setattr(served.fleet, "running", 0)
    reply = served.http.get("/health")
    assert (reply.status_code, reply.json()["status"]) == (503, "no replica")
