import json
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vkinfer.cli.chat import saved
from vkinfer.cli.chat.conversation import Conversation, Question, Turn
from vkinfer.cli.chat.saved import load_chat
from vkinfer.errors import VkinferError

quick = settings(derandomize=True, deadline=None, max_examples=50, database=None)

CHAT = Conversation("Be brief.", [Turn(Question("Ça va?"), "Oui\r\n🦙", "Hm")])
SAVED = {
    "format": "vkinfer-chat",
    "version": 1,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Ça va?"},
        {"role": "assistant", "content": "Oui\r\n🦙", "reasoning_content": "Hm"},
    ],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.json"


def save_chat(conversation, path):
    saved.save_chat(conversation, path, may_replace=lambda stored: True)


def test_version_1(path):
    save_chat(CHAT, path)
    assert json.loads(path.read_bytes()) == SAVED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_that_an_editor_saved_again(path, encoding):
    path.write_text(json.dumps(SAVED, indent="\t", ensure_ascii=False), encoding, newline="\r\n")
    assert load_chat(path) == CHAT


@quick
@given(
    st.builds(
        Conversation,
        st.text(),
        st.lists(st.builds(Turn, st.text().map(Question.parse), st.text(), st.text()), max_size=3),
    )
)
def test_any_chat_comes_back(tmp_path_factory, conversation):
    path = tmp_path_factory.getbasetemp() / "again.json"
    save_chat(conversation, path)
    assert load_chat(path) == conversation


def with_messages(*messages):
    return json.dumps(SAVED | {"messages": messages})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (json.dumps(SAVED)[:-2], "JSON is broken"),
        ("[" * 100_000, "nests too deeply"),
        ("1" * 10_000, "huge number"),
        ("[]", '"format"'),
        (json.dumps(SAVED | {"version": 3}), "version 3.*Upgrade"),
        (json.dumps(SAVED | {"version": "1"}), 'a number as its "version"'),
        (with_messages("Hi"), "message 1 has no text"),
        (with_messages({"role": "user", "content": "\ud800"}), "message 1 has no text"),
        (with_messages(SAVED["messages"][1], SAVED["messages"][0]), 'message 2 should have the role "assistant"'),
        (with_messages(SAVED["messages"][1]), "no reply"),
    ],
    ids=lambda value: value[:20],
)
def test_other_files_are_neither_loaded_nor_replaced(path, content, cause):
    path.write_text(content)
    with pytest.raises(VkinferError, match=cause):
        load_chat(path)
    if content:
        with pytest.raises(VkinferError, match="left alone"):
            save_chat(CHAT, path)
        assert path.read_text() == content


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    save_chat(CHAT, path)
    monkeypatch.setattr(os, "fsync", fail)
    with suppress(KeyboardInterrupt), pytest.raises(VkinferError, match="No space"):
        save_chat(Conversation(), path)
    assert (load_chat(path), list(path.parent.iterdir())) == (CHAT, [path])


def test_places_that_cannot_take_a_chat(tmp_path):
    for place, cause in ((tmp_path, "left alone"), (tmp_path / "absent" / "chat.json", "Cannot save")):
        with pytest.raises(VkinferError, match=cause):
            save_chat(CHAT, place)


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_link_is_kept_and_the_file_is_private(path):
    path.touch(mode=0o644)
    (link := path.with_name("link")).symlink_to(path)
    save_chat(CHAT, link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, load_chat(path)) == (True, 0o600, CHAT)
