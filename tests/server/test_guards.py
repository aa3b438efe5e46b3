"""Who is let in, and what happens when clients are many, large or gone."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.scripted import END, write_scripted
from tests.server.serving import PATIENCE, serving, wait_until
from vkinfer.engine.generation import Generation
from vkinfer.errors import DeviceLost, VkinferError
from vkinfer.server.gate import MOST_BODY_BYTES
from vkinfer.server.listen import bind

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = write_scripted(tmp_path_factory.mktemp("model") / "model.gguf", [b"Hello", END], [b"?", b"z", b"z"])
    with serving(path, most_requests=4, api_keys=("secret", "other"), origins=("http://app.test",)) as served:
        yield served


@pytest.fixture
def running(served, monkeypatch):
    """The engine takes steps only while this is set."""
    event, step = threading.Event(), served.model.engine.step
    monkeypatch.setattr(served.model.engine, "step", lambda: step() if event.wait(0.002) else [])
    yield event
    event.set()


def connect(served, body, length=None):
    connection = socket.create_connection(("127.0.0.1", served.http.base_url.port), PATIENCE)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def test_the_key_guards_all_but_health(served):
    assert served.http.get("/health").status_code == served.http.get("/v1/models", headers=KEY).status_code == 200
    assert served.http.get("/v1/models", headers=KEY | {"x-api-key": "another service's"}).status_code == 200
    for headers in ({}, {"x-api-key": "wrong"}, {"Authorization": "secret"}, {"Authorization": b"Bearer s\xe9cret"}):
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


def test_headers_that_never_end_are_refused(served):
    with socket.create_connection((served.http.base_url.host, served.http.base_url.port), PATIENCE) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nFiller: " + b"a" * (1 << 16))
        assert connection.recv(12) == b"HTTP/1.1 400"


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
    wait_until(lambda: served.model.engine.busy)
    for connection in connections:
        connection.close()
    served.wait_for_requests(0)
    wait_until(lambda: not served.model.engine.busy)
    running.set()
    assert served.chat().choices[0].message.content == "Hello"


def test_a_port_in_use_is_named(served):
    with pytest.raises(VkinferError, match=f"port {served.http.base_url.port}: .* Choose another"):
        bind("127.0.0.1", served.http.base_url.port)


@pytest.mark.parametrize(
    ("status", "hosts"),
    [
        (200, ["localhost", "LOCALHOST.:80", "127.0.0.1:1", "127.8.8.8", "[::1]", "[::1]:80", "app.localhost:3"]),
        (403, ["evil.test", "evil.test:8080", "localhost.evil.test", "127.0.0.1.evil.test", "notlocalhost", ""]),
        (403, ["localhost:80@evil.test", "evil.test:localhost", "192.0.2.1", "[2001:db8::1]:80", "[", "app.test"]),
    ],
)
def test_a_loopback_server_answers_only_to_local_names(served, status, hosts):
    preflight = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
    for headers in (KEY | {"Host": host} for host in hosts):
        responses = [
            served.http.get("/health", headers=headers),
            served.http.post("/v1/completions", headers=headers, json={"prompt": "a"}),
            served.http.options("/v1/completions", headers=headers | preflight),
        ]
        assert [response.status_code for response in responses] == [status] * 3, headers


def test_each_key_gives_its_requests_a_salt_of_their_own(served, monkeypatch):
    salts, add = [], served.model.engine.add
    monkeypatch.setattr(served.model.engine, "add", lambda new: (salts.append(new.cache_salt), add(new)))
    served.chat()
    served.client.with_options(api_key="other").completions.create(model="any", prompt="a")
    served.complete("a")
    assert salts[0] == salts[2] != salts[1]
    assert all(salt and "secret" not in salt and "other" not in salt for salt in salts)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("in_one_request", [False, True])
def test_a_lost_device_gives_503_everywhere(tmp_path, monkeypatch, in_one_request):
    def lose(*_):
        raise DeviceLost("The device was lost.")

    stops = []
    with serving(write_scripted(tmp_path / "model.gguf", [b"Hello", END])) as served:
        monkeypatch.setattr(*((Generation, "push") if in_one_request else (served.model.engine, "step")), lose)
        served.wait_for_requests(0)
        monkeypatch.setattr(
            served.server._models, "_on_failure", lambda: stops.append(True)
        )  # it stays up, to be asked
        responses = [served.http.post("/v1/completions", json={"prompt": "a", "stream": s}) for s in (False, True)]
        responses += [served.http.get(path) for path in ("/v1/models", "/v1/models/tiny", "/health")]
    assert [response.status_code for response in responses] == [503] * 5
    assert (responses[-1].json()["status"], stops) == ("failed", [True])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_lost_device_ends_a_stream_that_has_begun(tmp_path, monkeypatch):
    def lose():
        raise DeviceLost("The device was lost.")

    with serving(write_scripted(tmp_path / "model.gguf", [b"Hello", END])) as served:
        monkeypatch.setattr(served.model.engine, "step", lose)
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(served.chat(stream=True))
