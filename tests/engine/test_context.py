import pytest

from tests.engine.models import LLAMA
from vkinfer import VkinferError, VkinferWarning
from vkinfer.engine.context import LARGEST_CONTEXT, USUAL_CONTEXT, choose_context
from vkinfer.engine.machine import kv_bytes_per_token
from vkinfer.files.gguf import read_gguf

pytestmark = pytest.mark.filterwarnings("error")

GIB = 1 << 30
PER_POSITION = 128 << 10  # Llama 3 8B in f16: 8,192 positions take 1 GiB


@pytest.mark.parametrize(("trained", "expected"), [(100, 100), (8192, 8192), (131072, USUAL_CONTEXT)])
def test_the_default_is_the_trained_context_within_reason(trained, expected):
    assert choose_context(None, trained, PER_POSITION, 80 * GIB) == expected


def test_the_default_shrinks_to_fit_and_leaves_room_to_work():
    with pytest.warns(VkinferWarning, match="fit in the GPU's memory"):
        chosen = choose_context(None, 131072, PER_POSITION, 2 * GIB)
    assert 1.5 * GIB <= chosen * PER_POSITION <= 1.75 * GIB
    assert choose_context(chosen, 131072, PER_POSITION, 2 * GIB) == chosen


@pytest.mark.parametrize("free", [0, -GIB])
def test_a_full_device_is_still_tried_with_a_small_context(free):
    with pytest.warns(VkinferWarning):
        assert choose_context(None, 8192, PER_POSITION, free) == 256


@pytest.mark.parametrize("wanted", [1, 1000, 65536])
def test_a_wanted_context_is_kept_exactly(wanted):
    assert choose_context(wanted, 131072, PER_POSITION, 80 * GIB) == wanted


def test_more_than_the_trained_context_draws_a_warning():
    with pytest.warns(VkinferWarning, match="trained on 2048"):
        assert choose_context(2049, 2048, PER_POSITION, 80 * GIB) == 2049


def test_a_wanted_context_that_does_not_fit_is_refused():
    with pytest.raises(VkinferError, match=r"needs 4096 MiB.*--ctx"):
        choose_context(32768, 131072, PER_POSITION, 2 * GIB)


@pytest.mark.parametrize("wanted", [0, -1, LARGEST_CONTEXT + 1])
def test_an_absurd_context_is_refused(wanted):
    with pytest.raises(VkinferError, match="must be from 1"):
        choose_context(wanted, 8192, 1, 80 * GIB)


def test_the_size_of_the_cache_follows_from_the_file():
    sizes = kv_bytes_per_token(read_gguf(LLAMA))
    layers, keys_and_values, heads, head_size = 2, 2, 2, 32
    assert sizes["f16"] == sizes["bf16"] == layers * keys_and_values * heads * head_size * 2
    assert sizes["q4_0"] < sizes["q8_0"] < sizes["f16"]
