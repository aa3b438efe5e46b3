"""Models whose experts are cached give the very logits that they give when they are held whole."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import synth
from shapes import SHAPES

import vkinfer
from tests.engine.models import TOLERANCE, fixture, load
from tests.rig import best_device, error
from vkinfer import VkinferWarning
from vkinfer.engine import runner
from vkinfer.engine.expert_plan import CachePlan
from vkinfer.engine.steps import prefill_shape
from vkinfer.engine.survey import Survey
from vkinfer.files.gguf import read_gguf
from vkinfer.ops.weights import Use


def force_cache(patch, share):
    """Has models loaded with all their experts on the host, and a cache of this share of their size.

    No `max_memory` gives that, since the least working memory is larger than all of a tiny model's experts.
    """

    def start(self, survey, plan, *rest, original=runner.Runner.__init__, **named):
        size = survey.weights(Use.EXPERTS)
        cache = CachePlan.of(survey, size, int(share * size))
        original(self, survey, replace(plan, hosted=Counter({Use.EXPERTS: size}), expert_cache=cache), *rest, **named)

    patch.setattr(runner.Runner, "__init__", start)


SLOW = ("gpt-oss", "nemotron_h_moe")  # with biases; and with latent experts that have no gate


@pytest.mark.parametrize("name", ["mixtral", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_logits_are_those_of_the_whole_model(name, monkeypatch):
    path, tokens, expected = fixture(name)
    with load(path) as whole:
        logits = {chunk: whole.logits(tokens, chunk) for chunk in (1, None)}
    force_cache(monkeypatch, 0.7)
    with load(path) as model:
        for chunk in (1, None, 1):  # the prompt borrows slots, and needs more experts than there are slots
            np.testing.assert_array_equal(model.logits(tokens, chunk), logits[chunk])
        traffic = model.engine.runner.expert_cache.traffic()
    assert error(logits[1], expected) <= TOLERANCE and traffic.hits > 0 and traffic.misses > 0


@pytest.fixture(scope="module")
def too_large(tmp_path_factory):
    """A model of five layers, and a `max_memory` that leaves its cache room for most of the experts."""
    path = tmp_path_factory.mktemp("cache") / "model.gguf"
    synth.write(path, replace(SHAPES["tiny-moe"], layers=5, width=256, vocab=512, experts=(32, 4, 256)), "q8_0")
    survey = Survey(read_gguf(path), "f16")
    least = (32 << 20) + survey.scratch(512, 16) + survey.bytes(survey.pools(640, 512))
    return path, least + survey.weights() - survey.weights(Use.EXPERTS) * 95 // 100


@pytest.mark.slow
def test_streamed_prompts_and_batches_give_the_whole_models_tokens(too_large, monkeypatch):
    path, memory = too_large
    prompts = np.random.default_rng(0).integers(3, 512, (4, 300)).tolist()

    def run(model):
        streamed = model.generate(prompts[0], max_tokens=8, seed=1, logprobs=2)
        batch = model.generate_many([prompt[:3] for prompt in prompts], max_tokens=6, seed=1)
        return list(streamed), [reply.text for reply in batch]

    with load(path, 640, parallel=4) as whole:
        expected = run(whole)
    with pytest.warns(VkinferWarning, match="caches"), load(path, 640, parallel=4, max_memory=memory) as model:
        assert model.engine.runner.build(prefill_shape(300))[0].streamed
        assert run(model) == expected
    force_cache(monkeypatch, 0.6)
    with vkinfer.load(path, 640, ",".join([str(best_device().index)] * 2), parallel=4) as split:
        assert run(split) == expected
        assert [cache.traffic().misses > 0 for cache in split.engine.runner.expert_caches] == [True, True]


@pytest.mark.slow
def test_a_skewed_router_hits_more_often_than_an_even_one(too_large, tmp_path, monkeypatch):
    path = shutil.copy(too_large[0], tmp_path)
    force_cache(monkeypatch, 0.4)
    rates = []
    for skew in (0, 3):
        synth.set_skew(path, skew)
        with load(path, 640) as model:
            model.logits(range(3, 99), 1)
            rates.append(model.engine.runner.expert_cache.traffic().hit_rate)
    assert 0.3 < rates[0] < 0.45 and rates[1] > 0.7
