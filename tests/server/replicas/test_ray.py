"""`vkinfer serve --replicas` on a real Ray. The slow tests need the extra `ray`."""

import ipaddress
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx2
import pytest

from tests.server.replicas.streams import ENDLESS, ERRORS, KEY, STREAMS, begun, openai_client, said, write_model
from tests.server.serving import PATIENCE
from vkinfer.cli import main
from vkinfer.server.replicas import cluster

ROOT = Path(__file__).parents[3]
TOKENS = 200
# While a file exists, the replicas take a second for each step, so that a reply can be caught in its middle.
BRAKE = """
import os, sys, time
if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from vkinfer.engine.engine import Engine
    Engine.step = lambda self, step=Engine.step: time.sleep(os.path.exists({!r})) or step(self)
"""
needs_ray = pytest.mark.skipif(not find_spec("ray") or sys.platform != "linux", reason="needs the extra ray, and Linux")


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf")


@pytest.fixture
def environment():
    """HTTP for any other machine, such as a usage report or a probe for a cloud, would end at a trap on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1"}
        yield (
            os.environ | proxies | {name.upper(): value for name, value in proxies.items()} | {"PYTHONPATH": str(ROOT)}
        )
        assert select.select([trap], [], [], 0)[0] == []


@contextmanager
def command(environment, model, *flags):
    """Gives the process, and a client with the key. It must end in good order on SIGTERM."""
    arguments = [sys.executable, "-m", "vkinfer", "serve", model.name, "--port", "0", "--api-key", KEY, *flags]
    log = model.with_name("log")
    with log.open("w") as file, subprocess.Popen(arguments, env=environment, cwd=model.parent, stderr=file) as process:
        try:
            patiently(lambda: "Serving" in log.read_text() or process.poll() is not None)
            found = re.search(r"at (http\S+)/v1", log.read_text())
            assert found, log.read_text()
            headers = {"Authorization": f"Bearer {KEY}"}
            with httpx2.Client(base_url=found[1], headers=headers, timeout=PATIENCE, trust_env=False) as http:
                yield process, http, found[1]
            process.terminate()
            assert process.wait(PATIENCE) == 0
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()


def patiently(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def descendants(process):
    """Their titles, by their ids."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            title = stat.with_name("cmdline").read_text()
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1]), title
    found = {process.pid: ""}
    while more := {id: title for id, (parent, title) in parents.items() if parent in found and id not in found}:
        found |= more
    return found


def replicas_of(process):
    return {id for id, title in descendants(process).items() if title.startswith("ray::ServeReplica")}


def listening(ids):
    """The addresses on which those processes take connections."""
    sockets = set()
    for descriptor in (each for id in ids for each in Path(f"/proc/{id}/fd").glob("*")):
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                words = re.findall(".{8}", row[1].partition(":")[0])
                address = ipaddress.ip_address(b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words))
                yield getattr(address, "ipv4_mapped", None) or address


def figures(http, name):
    """One for each replica, in the order of their ranks."""
    return [float(value) for value in re.findall(rf"^vkinfer_{name}\b\S* (\S+)", http.get("/metrics").text, re.M)]


@pytest.mark.parametrize(
    ("flags", "installed", "cause"),
    [
        (["--replicas", "2"], None, "pip install 'vkinfer[ray]'"),
        (["--ray-address", "auto"], True, "Add --replicas"),
        (["--replicas", "2", "--ray-address", "ray://127.0.0.1:1"], True, "must be the HOST:PORT"),
        (["--replicas", "2", "--ray-address", "127.0.0.1:{port}"], True, "No Ray answers at 127.0.0.1"),
    ],
)
def test_what_cannot_work_is_refused(model, monkeypatch, capsys, flags, installed, cause):
    monkeypatch.setattr(cluster, "find_spec", lambda _: installed)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.socket() as deaf, pytest.raises(SystemExit, match="1"):
        deaf.bind(("127.0.0.1", 0))
        main(["serve", str(model), "--port", "0", *(flag.format(port=deaf.getsockname()[1]) for flag in flags)])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@needs_ray
def test_a_local_ray_keeps_to_this_machine_and_ends_with_the_server(environment, model):
    with command(environment, model, "--replicas", "1") as (process, http, _):
        assert http.post("/completion", json={"prompt": "Hi"}).json()["content"] == "Hello"
        processes = descendants(process)
        addresses = list(listening(processes))
        assert len(addresses) > 5 and all(address.is_loopback for address in addresses)
        (replica,) = replicas_of(process)
        (gcs,) = (id for id, title in processes.items() if "/gcs_server\0" in title)
        assert b"RAY_AUTH_MODE=token" in Path(f"/proc/{gcs}/environ").read_bytes().split(b"\0")
    patiently(lambda: not any(Path(f"/proc/{id}/cwd").exists() for id in (replica, gcs)))


@pytest.fixture
def two_nodes(environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BRAKE.format(str(tmp_path / "brake")))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for sockets
        environment |= cluster.private_environment() | {"RAY_TMPDIR": folder, "PYTHONPATH": f"{ROOT}:{tmp_path}"}
        arguments = [sys.executable, Path(__file__).with_name("two_nodes.py")]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen(arguments, env=environment, text=True, **pipes) as process:
            yield process, process.stdout.readline().strip()


@pytest.mark.slow
@needs_ray
def test_conversations_keep_their_replicas_and_one_that_is_killed_comes_back(environment, two_nodes, model):
    nodes, address = two_nodes
    flags = "--replicas", "2", "--ray-address", address, "--parallel", "4", "--queue", "2"
    with command(environment, model, *flags) as (_, http, url), openai_client(url) as client, ExitStack() as stack:
        assert all(address.is_loopback for address in listening(descendants(nodes)))

        for number in range(20):
            messages, known = said(f"{number} " * 20), 0
            for _ in range(2):
                usage = client.chat.completions.create(model="", messages=messages, max_tokens=1).usage
                assert usage.prompt_tokens_details.cached_tokens >= known
                messages, known = [*messages, *said("more " * 8)], usage.prompt_tokens // 2
        assert all(figures(http, "generated_tokens_total"))

        (brake := model.with_name("brake")).touch()
        with begun(STREAMS[0], url, 2000):
            assert sum(figures(http, "requests_running")) == 1
        patiently(lambda: figures(http, "requests_running") == [0, 0])  # its client has left

        # All of one conversation, which fills one replica and then the other, each with two streams and two others.
        def ask():
            return client.chat.completions.create(model="", messages=said(ENDLESS), max_tokens=TOKENS)

        pool = stack.enter_context(ThreadPoolExecutor(6))
        whole = [pool.submit(ask) for _ in range(2)]
        patiently(lambda: sorted(figures(http, "requests_running")) == [0, 2])
        streams = [stack.enter_context(begun(dialect, url, TOKENS)) for dialect in STREAMS]
        whole += [pool.submit(ask) for _ in range(4)]
        patiently(lambda: http.get("/health").json()["requests"] == 10)
        assert http.post("/tokenize", json={}).status_code == 429

        victim, survivor = replicas_of(nodes)
        os.kill(victim, signal.SIGKILL)
        brake.unlink()
        broken = 0
        for first, stream in streams:
            try:
                assert first + "".join(stream) == "lali" * (TOKENS // 2)
            except ERRORS as error:
                assert "replica that had this request has failed" in str(error)
                broken += 1
        assert broken == 2
        assert [each.result().choices[0].message.content for each in whole] == ["lali" * (TOKENS // 2)] * 6

        patiently(lambda: figures(http, "replicas") == [2] and len(figures(http, "model_loaded")) == 2)
        assert len(replicas_of(nodes) - {victim, survivor}) == 1
        before = figures(http, "generated_tokens_total")
        for number in range(20):
            assert client.completions.create(model="", prompt=f"{number}").choices[0].text == "Hello"
        assert all(now > then for now, then in zip(figures(http, "generated_tokens_total"), before, strict=True))
    patiently(lambda: not replicas_of(nodes))
