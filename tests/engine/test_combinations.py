"""A split, an expert cache, an adapter and drafts, all at once and under random traffic, change no logit."""

import random
from contextlib import ExitStack

import pytest

import vkinfer
from tests.engine.models import DATA, llama_tensors, load
from tests.engine.test_batching import assert_own_logits, endless, prompt, serve
from tests.engine.test_drafts import always_draft
from tests.engine.test_expert_cache import force_cache
from tests.engine.test_lora import factors, matrices, write_gguf
from tests.rig import best_device
from vkinfer.files.gguf import read_gguf

CONTEXT = 200


@pytest.mark.slow
@pytest.mark.parametrize(("name", "drafter"), [("qwen35moe", "model"), ("deepseek2", "context"), ("gpt-oss", None)])
def test_every_request_has_the_logits_that_it_has_alone_on_one_device(name, drafter, tmp_path, monkeypatch):
    monkeypatch.setenv("VKINFER_DISABLE", "int-dot")  # with it decoding rounds to 8 bits, which alone can cost 1%
    path, chance = DATA / f"{name}.gguf", random.Random(name)
    pairs = factors(matrices(llama_tensors(path), r"^blk\.[01]\.(attn_(q|v|qkv|output)|ssm_out)\."), 4)
    architecture = read_gguf(path).metadata.string("general.architecture")
    lora = write_gguf(tmp_path / "adapter.gguf", pairs, architecture=architecture)
    devices = ",".join([str(best_device().index)] * 2)
    drafts = {"model": {"draft": path}, "context": {"speculate": True}, None: {}}[drafter]
    with ExitStack() as models:
        plain = models.enter_context(load(path, CONTEXT, lora=lora))
        force_cache(monkeypatch, 0.7)
        always_draft(monkeypatch, 3)
        model = models.enter_context(vkinfer.load(path, CONTEXT, devices, parallel=3, lora=lora, **drafts))

        shared, arrivals = prompt(10) * 15, {}
        for number in range(6):
            tokens = shared[: chance.choice([3, 40, 140])] + prompt(chance.randint(0, 9), number)
            arrivals[endless(model, tokens, chance.randint(1, 10), temperature=0)] = chance.randrange(20)
        leaving = chance.choice(list(arrivals))
        outcomes = serve(model.engine, arrivals, {leaving: arrivals[leaving] + 2})
        for generation in arrivals:
            if generation is not leaving:
                assert_own_logits(plain, generation, outcomes[generation])
