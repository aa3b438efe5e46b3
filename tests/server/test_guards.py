"""Who is let in, and what happens when clients are many, large or gone."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.scripted import END, write_scripted
from tests.server.serving import PATIENCE, serving, wait_until
from vkinfer.errors import VkinferError
from vkinfer.server.gate import MOST_BODY_BYTES
from vkinfer.server.listen import bind

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = write_scripted(tmp_path_factory.mktemp("model") / "model.gguf", [b"Hello", END], [b"?", b"z", b"z"])
    with serving(path, most_requests=4, api_key="secret", origins=("http://app.test",)) as served:
        yield served


@pytest.fixture
def running(served, monkeypatch):
    """The engine takes steps only while this is set."""
    event, tick = threading.Event(), served.model.scheduler.tick
    monkeypatch.setattr(served.model.scheduler, "tick", lambda: tick() if event.wait(0.002) else [])
    yield event
    event.set()


def connect(served, body, length=None):
    connection = socket.create_connection(("127.0.0.1", served.http.base_url.port), PATIENCE)
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def test_the_key_guards_all_but_health(served):
    assert served.http.get("/health").status_code == served.http.get("/v1/models", headers=KEY).status_code == 200
    for headers in ({}, {"Authorization": "secret"}, {"Authorization": b"Bearer s\xe9cret"}):
        assert served.http.get("/v1/models", headers=headers).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").completions.create(model="any", prompt="a")


@pytest.mark.parametrize(("origin", "status"), [("http://app.test", 200), ("http://other.test", 403)])
def test_only_listed_web_pages_get_in(served, origin, status):
    asked = served.http.options("/v1/completions", headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
    response = served.http.post("/v1/completions", headers=KEY | {"Origin": origin}, json={"prompt": "a"})
    assert (response.status_code, asked.is_success) == (status, status == 200)
    assert response.headers.get("access-control-allow-origin") == (origin if status == 200 else None)


def test_a_large_body_is_refused_before_it_has_arrived(served):
    with connect(served, "{", MOST_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    undeclared = (b" " * (1 << 20) for _ in range(9))
    assert served.http.post("/v1/completions", headers=KEY, content=undeclared).status_code == 413


def test_a_body_that_never_comes_loses_its_place(served, monkeypatch):
    monkeypatch.setattr("vkinfer.server.gate.BODY_SECONDS", 0)
    with connect(served, "{", 2) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_full_queue_refuses_and_those_in_it_are_answered(served, running):
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(served.complete, "?", max_tokens=count) for count in (5, 6, 7, 8)]
        served.wait_for_requests(4)
        with pytest.raises(openai.RateLimitError):
            served.complete("?")
        running.set()
    assert [reply.result().choices[0].text for reply in replies] == ["z" * count for count in (5, 6, 7, 8)]


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_slots(served, running, stream):
    connections = [connect(served, json.dumps({"prompt": "?", "stream": stream})) for _ in range(4)]
    served.wait_for_requests(4)
    for connection in connections:
        connection.close()
    served.wait_for_requests(0)
    wait_until(lambda: not served.model.scheduler.busy)
    running.set()
    assert served.chat().choices[0].message.content == "Hello"


def test_a_port_in_use_is_named(served):
    with pytest.raises(VkinferError, match=f"port {served.http.base_url.port}: .* Choose another"):
        bind("127.0.0.1", served.http.base_url.port)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_lost_device_is_reported_to_those_who_wait(tmp_path, monkeypatch):
    def lose():
        raise VkinferError("The device was lost.")

    with serving(write_scripted(tmp_path / "model.gguf", [b"Hello", END])) as served:
        monkeypatch.setattr(served.model.scheduler, "tick", lose)
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(served.chat(stream=True))
