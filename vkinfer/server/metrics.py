"""The server's figures for Prometheus. They are counted when a request ends, or read when they are asked for."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vkinfer.engine.generation import Generation
from vkinfer.ops.expert_cache import Traffic
from vkinfer.server.models import Models
from vkinfer.server.served_embedder import ServedEmbedder

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    """Every label's value is the server's own, so a client can't make the list grow."""

    def __init__(self, models: Models) -> None:
        self._models, self._names = models, [card.name for card in models.cards()]
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"vkinfer_{name}", meaning, ["model", *labels], registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"vkinfer_{name}_seconds", meaning, ["model"], registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "HTTP requests that have ended.", "route", "status")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, with the cached ones.")
        self._cached = counter("cached_tokens", "Tokens of prompts that came from the prefix cache.")
        self._generated = counter("generated_tokens", "Tokens that were generated.")
        self._first = histogram("time_to_first_token", "From a request's arrival to its reply's first token.")
        self._whole = histogram("request_duration", "From a request's arrival to its reply's last token.")
        for metric in (self._prompt, self._cached, self._generated, self._first, self._whole):
            for name in self._names:
                metric.labels(name)  # a rate needs a zero to start from
        registry.register(self)

    def count(self, model: str, route: str, status: int, began: float, generations: Sequence[Generation]) -> None:
        self._requests.labels(model, route, status).inc()
        for generation in generations:
            self._prompt.labels(model).inc(len(generation.prompt))
            self._cached.labels(model).inc(generation.reused)
            self._generated.labels(model).inc(generation.count)
            self._first.labels(model).observe(generation.first_at - began)
            self._whole.labels(model).observe(generation.last_at - began)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The engines' threads go on meanwhile, so these figures may be a step apart."""
        gauges = [
            GaugeMetricFamily(f"vkinfer_{name}", meaning, labels=["model"])
            for name, meaning in {
                "model_loaded": "Whether the model is in the GPU's memory.",
                "requests_running": "Sequences that take part in steps.",
                "requests_waiting": "Sequences that wait for a place or for pages, and requests for their model.",
                "kv_pages_in_use": "Pages of the KV cache that running sequences use.",
                "kv_pages": "Pages that the KV cache may grow to.",
            }.items()
        ]
        meaning = "Times that a sequence was paused because pages ran out."
        preemptions = CounterMetricFamily("vkinfer_preemptions", meaning, labels=["model"])
        drafted, accepted = (
            CounterMetricFamily(f"vkinfer_{kind}_tokens", f"Draft tokens that were {fate}.", labels=["model"])
            for kind, fate in (("draft", "verified"), ("accepted_draft", "right"))
        )
        experts = [
            CounterMetricFamily(f"vkinfer_expert_cache_{name}", meaning, labels=["model"])
            for name, meaning in {
                "hits": "Experts that a layer needed in a step, and found on the GPU.",
                "misses": "Experts that a layer needed in a step, and took from host memory.",
                "moved_bytes": "The size of the experts that were missed.",
            }.items()
        ]
        for name in self._names:
            values = [0, 0, self._models.waiting[name], 0, 0]
            served = self._models.loaded.get(name)
            if isinstance(served, ServedEmbedder):
                values[0] = 1
            elif served:
                scheduler = served.model.engine.scheduler
                waiting, pages = self._models.waiting[name] + len(scheduler.waiting), scheduler.kv.pages
                values = [1, len(scheduler.running), waiting, pages.in_use, pages.size]
                if speculation := served.model.engine.speculation:
                    drafted.add_metric([name], speculation.drafted)
                    accepted.add_metric([name], speculation.accepted)
                if caches := served.model.engine.runner.expert_caches:
                    for counter, total in zip(experts, Traffic.of(caches), strict=True):
                        counter.add_metric([name], total)
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([name], value)
            preemptions.add_metric([name], self._models.preemptions(name))
        yield from (*gauges, preemptions, drafted, accepted, *experts)
