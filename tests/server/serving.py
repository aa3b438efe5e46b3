"""A real server on loopback, in a thread of the test's process."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import openai

from tests.rig import best_device
from vkinfer.engine.model import Model
from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import read_gguf
from vkinfer.server.gate import Policy
from vkinfer.server.listen import Server, bind
from vkinfer.server.metrics import Metrics
from vkinfer.server.models import Models
from vkinfer.server.routes import Router

PATIENCE = 300  # seconds: only a hang takes this long
HI = [{"role": "user", "content": "Hi"}]


@dataclass
class Served:
    model: Model
    server: Server
    client: openai.OpenAI
    http: httpx2.Client

    def chat(self, messages=HI, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def streamed_chat(self, messages=HI, **options):
        """As the client's own helper puts the chunks together."""
        with self.client.chat.completions.stream(model="any", messages=messages, **options) as stream:
            return stream.until_done().current_completion_snapshot

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def wait_for_requests(self, count):
        wait_until(lambda: self.http.get("/health").json()["requests"] == count)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(path, parallel=3, most_requests=8, api_keys=(), origins=(), defaults=None, backend=None, **settings):
    """`path` may also be several, by their names. `backend` gives a catalog, routes and metrics for the models."""
    files = {name: read_gguf(each) for name, each in (path if isinstance(path, dict) else {"tiny": path}).items()}
    with (
        Models(files, LoadSettings(parallel=parallel, **settings), best_device().index, defaults) as models,
        bind("127.0.0.1", 0) as listener,
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (model,) = models.opened.values()
        catalog, routes, metrics = backend(models) if backend else (models, Router(models), Metrics(models))
        server = Server(catalog, Policy(most_requests, api_keys, origins), routes, metrics)
        thread = threading.Thread(target=server.run, args=[listener])
        thread.start()
        try:
            with (
                httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key=[*api_keys, "none"][0], max_retries=0) as client,
            ):
                yield Served(model, server, client, http)
        finally:
            server.stop()
            thread.join()
