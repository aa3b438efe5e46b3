"""The expert cache's figures at /metrics."""

import pytest

from tests.engine.models import CONTEXT, DATA
from tests.engine.test_expert_cache import force_cache
from tests.server.serving import serving
from tests.server.test_models import figure


@pytest.mark.slow
def test_hits_and_misses_add_up_to_what_the_tokens_used(monkeypatch):
    force_cache(monkeypatch, 0.7)
    with serving(DATA / "mixtral.gguf", parallel=1, ctx=CONTEXT) as served:
        names = ("hits", "misses", "moved_bytes")
        before = [figure(served, f"expert_cache_{name}_total") for name in names]
        usage = served.complete([5], max_tokens=6, temperature=0).usage
        hits, misses, moved = (
            figure(served, f"expert_cache_{n}_total") - old for n, old in zip(names, before, strict=True)
        )
        layers = served.model.plan.expert_cache.layers
    assert hits + misses == 2 * layers * usage.completion_tokens and moved > misses > 0
