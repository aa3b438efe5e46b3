"""Pictures in the engine: the prefix cache, batches, drafts and memory."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.engine import models
from tests.engine.models import forget
from tests.pictures.models import DATA, asking, chat, load, prompt_of, recorded
from vkinfer.engine import picture_rows
from vkinfer.engine.projector import Projector
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import PromptTooLong, VkinferError
from vkinfer.files.gguf import read_gguf
from vkinfer.loading import plan_for

FIRST, SECOND, *_ = recorded("qwen3vl")
GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def loaded():
    with load("qwen3vl") as model:
        yield model


@pytest.fixture
def model(loaded):
    forget(loaded)
    return loaded


def ask(model, messages, length=1):
    """The log-probabilities of the reply's tokens, how much of the prompt was cached, and how many views were new."""
    pictures = model.engine.runner.pictures
    before, stream = pictures.encoded, model.chat(messages, length, **GREEDY)
    logprobs = [piece.logprobs[0][1] for piece in stream]
    return np.array(logprobs), stream.reply().finish.usage.cached_tokens, pictures.encoded - before


def noise(seed, shape=(64, 64, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def test_a_second_question_finds_the_picture_in_the_cache(model):
    assert ask(model, [asking(noise(0), "What?")])[1:] == (0, 1)
    cached, reused, encoded = ask(model, [asking(noise(0), "Why?")])
    assert reused > 64 and encoded == 0
    forget(model)
    assert ask(model, [asking(noise(0), "Why?")])[0] == cached
    assert ask(model, [asking("After other words", noise(0))])[2] == 0


def test_two_pictures_are_never_confused(model):
    one, other = noise(1), noise(1)
    other[40, 40, 1] ^= 128
    first = ask(model, [asking(one, "What?")])
    second = ask(model, [asking(other, "What?")])
    assert second[0] != first[0] and second[1] < 10 and second[2] == 1
    assert ask(model, [asking(one.reshape(32, 128, 3), "What?")])[2] == 1
    assert ask(model, [asking(one, "What?")])[0] == first[0]


def test_the_text_that_marks_a_picture_is_only_text(model):
    text = "<|vision_start|><|image_pad|><|vision_end|>"
    prompt = prompt_of(model, [asking(text, noise(2))])
    assert len(prompt.pictures) == 1
    assert prompt.tokens.count(model.prompter.cutter.stand_in) == 64


def test_evicted_embeddings_make_room_for_others(model, monkeypatch):
    monkeypatch.setattr(picture_rows, "_KEPT_BYTES", 0)
    pictures = model.engine.runner.pictures
    first = ask(model, [asking(noise(10))], 6)[0]
    for seed in range(11, 14 + len(pictures._kept)):
        ask(model, [asking(noise(seed))], 6)
    forget(model)
    again, _, encoded = ask(model, [asking(noise(10))], 6)
    assert encoded == 1 and np.array_equal(again, first)


def test_pictures_that_overflow_the_context_are_refused(model):
    with pytest.raises(PromptTooLong, match="first 16 pictures take 1024 tokens"):
        model.chat([asking(*[noise(0)] * 16, b"never decoded")])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3vl", "qwen4exp", "gemma3", "gemma4-large"])
def test_a_batch_with_drafts_gives_what_each_gives_alone(name):
    chats = [chat(FIRST, SECOND), [asking("Only text")], chat(SECOND, FIRST), chat(FIRST, FIRST), [asking(SECOND)]]
    with load(name, parallel=3, speculate=True) as model:
        alone = []
        for messages in chats:
            forget(model)
            alone.append(model.chat(messages, 5, **GREEDY).reply().logprobs)
        forget(model)
        for reply, expected in zip(model.chat_many(chats, 5, **GREEDY), alone, strict=True):
            assert [each.chosen.token for each in reply.logprobs] == [each.chosen.token for each in expected]
            scores = [[each.chosen.logprob for each in both] for both in (reply.logprobs, expected)]
            assert len(expected) == 5 and scores[0] == pytest.approx(scores[1], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ p.text }}"
        "{{ '<image>' if p.type == 'image' }}{% endfor %}{% endfor %}",
    ],
)
def test_templates_that_take_only_strings_or_only_parts(template):
    with load("smolvlm", chat_template=template) as model:
        prompt = prompt_of(model, [{"role": "system", "content": "S"}, asking("A", FIRST, "B")]).tokens
        text = model.tokenizer.decode(prompt)
    assert text.startswith("system: Suser: A<fake_token_around_image><row_1_col_1><image>")
    assert text.endswith("<image><fake_token_around_image>B")


def test_the_tower_stays_within_its_plan(model):
    encoder = model.engine.runner.pictures.encoder
    projector = Projector.of(*(read_gguf(DATA / f"{each}qwen3vl.gguf") for each in ("mmproj-", "")), 1 << 40)
    encoder.build(encoder.tower.most_tokens)
    assert encoder.workspace.scratch.size <= projector.scratch
    assert model.engine.runner.plan.projector > projector.weights


def test_a_projector_that_nobody_asked_for_gives_way_to_the_model():
    file, settings = read_gguf(DATA / "qwen3vl.gguf"), LoadSettings(256, mmproj=None)
    roomy = plan_for(file, settings, None)[2]
    tight = replace(settings, max_memory=roomy.weights + roomy.context + roomy.working + (12 << 20))
    plan = plan_for(file, tight, None)[2]
    assert roomy.projector and not plan.projector and "reads no pictures" in plan.notes[-1]
    with pytest.raises(VkinferError, match="needs"):
        plan_for(file, replace(tight, mmproj=True), None)


@pytest.mark.parametrize(
    ("projector", "metadata", "tensors", "message"),
    [
        ("mmproj-qwen3vl", {"clip.projector_type": "pixtral"}, {}, "'pixtral', which is not supported"),
        ("mmproj-qwen3vl", {}, {"v.blk.0.ls1.weight": np.ones(48, np.float32)}, "v.blk.0.ls1.weight"),
        ("mmproj-qwen3vl", {}, {"v.post_ln.weight": np.ones(47, np.float32)}, "has the shape"),
        ("mmproj-qwen3vl", {"clip.vision.patch_size": 0}, {}, "patch_size is 0"),
        ("mmproj-qwen35", {}, {}, "DeepStack"),
        ("mmproj-gemma3", {}, {}, "it is for gemma3"),
        ("qwen35", {}, {}, "not a projector"),
    ],
)
def test_a_projector_that_cannot_serve_is_refused_by_name(projector, metadata, tensors, message, tmp_path):
    path = shutil.copy(DATA / "qwen3vl.gguf", tmp_path)
    other = models.write_variation(tmp_path / "mmproj-F16.gguf", tensors, metadata, DATA / f"{projector}.gguf")
    with pytest.raises(VkinferError, match=message):
        models.load(path, mmproj=other)
    if metadata.get("clip.projector_type"):  # found beside the model, it leaves that good for text
        with models.load(path) as model, pytest.raises(VkinferError, match=message):
            model.chat([asking(FIRST)])
