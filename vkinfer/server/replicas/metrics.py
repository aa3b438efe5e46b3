"""The figures of all replicas on one page for Prometheus."""

import asyncio
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from vkinfer.engine.generation import Generation
from vkinfer.server.replicas.fleet import Fleet

_PATIENCE_SECONDS = 2
_REQUESTS = "vkinfer_requests"


class FleetMetrics:
    """Requests are counted here, since some reach no replica. All else is the replicas' own, labelled by `replica`."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._registry = fleet, CollectorRegistry()
        labels = "model", "route", "status"
        self._requests = Counter(_REQUESTS, "HTTP requests that have ended.", labels, registry=self._registry)
        self._pages: dict[int, str] = {}
        self._asking: asyncio.Task[None] | None = None
        self._registry.register(self)

    def count(self, model: str, route: str, status: int, began: float, generations: Sequence[Generation]) -> None:
        self._requests.labels(model, route, status).inc()

    async def refresh(self) -> None:
        """A full replica answers only when one of its requests ends. Meanwhile the figures stay as they were."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("vkinfer_replicas", "Replicas that take requests.", self._fleet.running)
        families: dict[str, Metric] = {}
        for rank, page in sorted(self._pages.items()):
            for family in text_string_to_metric_families(page):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | {"replica": str(rank)}, sample.value)
        yield from (family for name, family in families.items() if name not in (_REQUESTS, f"{_REQUESTS}_created"))

    async def _ask(self) -> None:
        self._pages = await self._fleet.metrics()
