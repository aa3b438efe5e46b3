"""Mamba-2 and short convolutions under everything that the engine does with a recurrent state."""

import pytest

from tests.engine import test_batching, test_drafts, test_prefix_reuse

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", ["lfm2moe", "granitehybrid", "nemotron_h_moe"])]


def test_in_a_batch(name):
    test_batching.test_requests_join_and_leave_in_any_kind_of_layer(name)


def test_with_the_prefix_cache(name):
    test_prefix_reuse.test_a_branch_is_reused_to_the_token(name)


def test_under_speculation(name, monkeypatch):
    test_drafts.test_wrong_drafts_of_several_requests_leave_no_trace_in_any_page_or_state(name, monkeypatch)
