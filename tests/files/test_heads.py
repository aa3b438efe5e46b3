"""Finding the prediction head that came with a model."""

import pytest

from tests.files.mock_hub import mock_hub
from vkinfer.errors import VkinferWarning
from vkinfer.files.heads import find_head
from vkinfer.files.hub import resolve
from vkinfer.files.removal import plan_removal
from vkinfer.progress import silent

FILES = {
    "Q4_K_M/m-Q4_K_M.gguf": b"model",
    "MTP/mtp-m-BF16.gguf": b"large",
    "MTP/mtp-m-Q8_0.gguf": b"small",
    "mtp-m-Q4_K_M.txt": b"notes",
    "mtp-other-Q4_K_M.gguf": b"another model's",
}


def test_it_comes_from_the_model_s_repository_once_and_goes_with_the_model(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories["o/n"] = dict(FILES)
        head = find_head(resolve("o/n"), silent)
        assert head.read_bytes() == b"small"
        del hub.repositories["o/n"]
        assert find_head(resolve("o/n"), silent) == head
        plan_removal("o/n").execute()
        assert not head.exists()


def test_a_head_that_cannot_be_downloaded_gives_a_warning(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories["o/n"] = dict(FILES)
        model = resolve("o/n")
        del hub.repositories["o/n"]
        with pytest.warns(VkinferWarning, match="from the context, since MTP/mtp-m-Q8_0.gguf is missing"):
            assert find_head(model, silent) is None


def test_a_repository_without_one(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories["o/n"] = {"m-Q4_K_M.gguf": b"model"}
        assert find_head(resolve("o/n"), silent) is None
