"""The real SmolVLM, with its tower converted by vkinfer, against transformers' greedy answer."""

import json

import pytest

from tests.engine.models import ids, load
from tests.pictures.models import DATA, asking
from tests.rig import best_device
from vkinfer.files.download import HubUnreachableError
from vkinfer.files.hub import resolve
from vkinfer.gpu.description import Kind

pytestmark = pytest.mark.slow


def test_its_answer_about_a_picture_is_that_of_transformers():
    if best_device().kind == Kind.CPU:
        pytest.skip("its five views take a CPU over ten minutes")
    expected = json.loads((DATA / "smolvlm-greedy.json").read_text("utf-8"))
    try:
        path = resolve("HuggingFaceTB/SmolVLM-256M-Instruct:f16")
    except HubUnreachableError as error:
        pytest.skip(str(error))
    with load(path, 512) as model:
        stream = model.chat([asking(DATA / "banner.png", expected["question"])], 32, temperature=0, logprobs=0)
        pieces = list(stream)
        assert ids(pieces) == expected["tokens"]
        assert [piece.logprobs[0][1] for piece in pieces[:-1]] == pytest.approx(expected["logprobs"][:-1], abs=0.05)
        assert stream.reply().finish.usage.prompt_tokens == expected["prompt_tokens"]
