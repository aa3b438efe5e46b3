"""Which requests count as one conversation, and which device a replica takes."""

import json
import os
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vkinfer.errors import VkinferError
from vkinfer.gpu.description import Description, Driver, Kind, Vendor
from vkinfer.server.dialects.ollama import _as_context, _Message
from vkinfer.server.replicas.affinity import Clues
from vkinfer.server.replicas.placement import place

seeded = settings(max_examples=40, derandomize=True, database=None, deadline=None)
texts = st.text(min_size=1)


def conversation(salt="", is_chat=False, **body):
    return Clues.of(json.dumps(body).encode()).conversation(salt, is_chat)


@seeded
@given(texts, texts, st.lists(texts, max_size=4))
def test_every_turn_of_a_conversation_has_its_first_turns_key(first, system, later):
    opening = {"role": "user", "content": first}
    marked = {"role": "user", "content": [{"type": "text", "text": first, "cache_control": {"type": "ephemeral"}}]}
    turns = [{"role": ["assistant", "user"][index % 2], "content": text} for index, text in enumerate(later)]
    key = conversation(messages=[opening])
    assert key == conversation(messages=[{"role": "system", "content": system}, marked, *turns])
    assert key == conversation(input=first) == conversation(input=[opening, *turns])
    context = _as_context([_Message(**message) for message in [opening, *turns]])
    assert key == conversation(is_chat=True, prompt=first) == conversation(is_chat=True, prompt=system, context=context)
    others = conversation(input=first + "!"), conversation("key 1", input=first)
    assert key not in ("", *others, conversation(input=first, prompt_cache_key="a"))


@pytest.mark.parametrize("prompt", ["a" * 1024, [7] * 256])
def test_a_raw_prompt_counts_by_its_opening(prompt):
    assert conversation(prompt=prompt) == conversation(prompt=prompt * 2) != conversation(prompt=prompt[1:])


def test_a_request_with_no_prompt_may_go_anywhere():
    assert conversation(content="a") == conversation(input=["a", "b"]) == Clues.of(b"[").conversation("", False) == ""


names = st.sampled_from([*Clues.model_fields, "role", "content", "text", "id", "type"])
leaves = st.none() | st.integers() | st.floats() | st.sampled_from(["user", "", "a"])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3))


@seeded
@given(st.dictionaries(names, values, max_size=4))
def test_any_body_can_be_routed(body):
    clues = Clues.of(json.dumps(body).encode())
    assert len(clues.conversation("", True)) in (0, 64)
    assert all(isinstance(id, str) for id in [clues.previous, *clues.references()])


def machine(*cards):
    usual = {"api_version": (1, 3), "device_addresses": True}
    return [
        Description("GPU", vendor, driver, kind, index, uuid=bytes([card]) * 16, **usual)
        for index, (vendor, driver, kind, card) in enumerate(cards)
    ]


CPU, BUILT_IN = (0, 13, Kind.CPU, 0), (Vendor.AMD, Driver.RADV, Kind.INTEGRATED, 9)
RADEONS = [(Vendor.AMD, each, Kind.DISCRETE, card) for each in (Driver.AMD_OPEN_SOURCE, Driver.RADV) for card in (1, 2)]


def test_replicas_take_the_discrete_gpus_once_each():
    devices = machine(BUILT_IN, *RADEONS, CPU)
    assert [place(devices, assigned, 0).index for assigned in "01"] == [3, 4]
    assert [place(devices, None, neighbours).index for neighbours in (0, 1)] == [3, 4]
    with pytest.raises(VkinferError, match="more replicas than GPUs"):
        place(devices, None, 2)
    with pytest.raises(VkinferError, match="Vulkan doesn't list"):
        place(devices, "2", 0)
    assert place(machine(CPU), None, 5).kind == Kind.CPU


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_nvidias_gpus_are_found_by_uuid_whatever_their_order(tmp_path, monkeypatch):
    devices = machine(*((Vendor.NVIDIA, Driver.NVIDIA, Kind.DISCRETE, card) for card in (1, 2)))
    first, second = (f"GPU-{uuid.UUID(bytes=device.uuid)}" for device in devices)
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = --id=0 ] && echo {second} || echo {first}\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [place(devices, assigned, 0).index for assigned in ("0", "1", first, second)] == [1, 0, 0, 1]
