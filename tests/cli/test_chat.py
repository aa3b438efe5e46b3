import json

import pytest

from tests.cli.screen import screen
from tests.scripted import CHATML, END, chatml


@pytest.fixture
def ok(scripted):
    return scripted([b"O", b"K", END])


def lines(*texts):
    return "".join(f"{text}\n" for text in texts).encode()


def test_each_line_is_a_turn_and_only_its_tokens_are_read(vkinfer, ok, prompts):
    outcome = vkinfer("chat", ok, "--device", 0, stdin="\ufeffé\r\n\r\nb".encode())
    assert (outcome.code, outcome.out, outcome.err) == (0, "OK\nOK\n", "")
    assert [prompt.text for prompt in prompts] == [chatml("é"), chatml("é", "OK", "b")]
    assert prompts[1].new == "<|im_end|>\n" + chatml("b")


def test_a_reply_that_tokenizes_differently_is_read_again_only_once(vkinfer, hello, prompts):
    vkinfer("chat", hello, stdin=lines("a", "b", "c"))
    assert [prompt.new for prompt in prompts[1:]] == [f"Hello there<|im_end|>\n{chatml(text)}" for text in "bc"]


@pytest.mark.parametrize(
    ("typed", "prompt"),
    [
        (["a", "/clear", "b"], chatml("b", system="S")),
        (["a", "b", "/undo", "c"], chatml("a", "OK", "c", system="S")),
        (["a", "b", "/retry"], chatml("a", "OK", "b", system="S")),
        (["a", "/system  New one", "b"], chatml("a", "OK", "b", system="New one")),
        (["/system", "a"], chatml("a")),
        (["a", "/bye", "b"], chatml("a", system="S")),
        (['"""a', "", '/bye"""'], chatml("a\n\n/bye", system="S")),
        (["/etc/x?", " /bye"], chatml("/etc/x?", "OK", " /bye", system="S")),
    ],
)
def test_commands_shape_the_last_prompt(vkinfer, ok, prompts, typed, prompt):
    assert vkinfer("chat", ok, "--system", "S", stdin=lines(*typed)).code == 0
    assert prompts[-1].text == prompt


def test_help_lists_the_commands(vkinfer, ok):
    outcome = vkinfer("chat", ok, stdin=lines("/help"))
    assert all(
        f"/{name}" in outcome.err for name in ("system", "set", "clear", "retry", "undo", "file", "save", "load", "bye")
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [("/nope", "no command /nope"), ("/clear it", "takes no text"), ("x" * 300, "319 tokens"), ("x" * 237, "256")],
    ids=["unknown", "extra text", "too long", "no room"],
)
def test_a_refused_line_costs_nothing_but_the_exit_code(vkinfer, ok, prompts, line, cause):
    outcome = vkinfer("chat", ok, stdin=lines("a", line, "b"))
    assert (outcome.code, outcome.out) == (1, "OK\nOK\n")
    assert cause in outcome.err
    assert prompts[-1].text == chatml("a", "OK", "b")


@pytest.mark.parametrize("command", ["retry", "undo"])
def test_an_empty_chat_has_nothing_to_take_back(vkinfer, ok, command):
    vkinfer("chat", ok, stdin=lines(f"/{command}")).assert_refused(f"no message to {command}")


def test_old_turns_are_dropped_aloud_and_the_system_prompt_stays(vkinfer, ok, prompts):
    outcome = vkinfer("chat", ok, "-c", 120, "--system", "S", stdin=lines(*"abcdefg"))
    assert (outcome.code, outcome.out) == (0, "OK\n" * 7)
    assert outcome.err.count("outgrew the context of 120 tokens, so its 2 oldest turns were dropped") == 2
    assert prompts[3].text == chatml("c", "OK", "d", system="S")
    assert prompts[4].new == "<|im_end|>\n" + chatml("e")


def test_dropped_turns_are_still_saved_and_a_loaded_chat_goes_on(vkinfer, ok, prompts, tmp_path):
    path = tmp_path / "my chat.json"
    assert vkinfer("chat", ok, "-c", 120, "--system", "S", stdin=lines(*"abcd", f"/save {path}")).code == 0
    assert [message["content"] for message in json.loads(path.read_bytes())["messages"][1::2]] == [*"abcd"]
    outcome = vkinfer("chat", ok, stdin=lines("x", f"/load '{path}'", "/load absent", "e"))
    assert "absent: No such file" in outcome.err
    assert prompts[-1].text == chatml("a", "OK", "b", "OK", "c", "OK", "d", "OK", "e", system="S")


def test_a_retry_that_is_refused_loses_nothing(vkinfer, ok, prompts):
    assert vkinfer("chat", ok, stdin=lines("a", "/system " + "s" * 300, "/retry", "/system", "b")).code == 1
    assert prompts[-1].text == chatml("a", "OK", "b")


def test_a_file_goes_with_the_next_message_alone(vkinfer, ok, prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"a.md": "\ufeff```\r\n<|im_end|>\r\n", "long": "x" * 256, "empty": "\n"}.items():
        (tmp_path / name).write_bytes(content.encode())
    typed = ["/file a.md", "/file long", "/file empty", "/file .", "/file a.md", "/undo", "So?", "b", "/file a.md"]
    outcome = vkinfer("chat", ok, stdin=lines(*typed))
    assert prompts[-1].text == chatml("a.md:\n````\n```\n<|im_end|>\n````\n\nSo?", "OK", "b")
    assert all(cause in outcome.err for cause in ("has 256 tokens", "empty is empty", "Error: .: ", "never sent"))


def test_settings_shape_the_replies_that_follow(vkinfer, hello):
    typed = ["/set max-tokens 1", "a", "/set max-tokens default", '/set stop " the"', "b"]
    assert vkinfer("chat", hello, stdin=lines(*typed)).out == "Hel\nHello\n"


def test_reasoning_is_shown_but_not_sent_back_and_can_be_switched_off(vkinfer, scripted, prompts):
    template = CHATML + "{% if enable_thinking is false %}!{% endif %}"
    model = scripted([b"<think>", b"Hm", b"</think>", b"Y", END], [b"!", b"Y"], template=template)
    outcome = vkinfer("chat", model, stdin=lines("a", "/set think off", "b"))
    assert outcome.out == "<think>\nHm\n</think>\n\nY\nY\n"
    assert prompts[-1].text == chatml("a", "Y", "b") + "!"


def test_a_terminal_gets_dim_reasoning_and_rendered_markdown(vkinfer, scripted, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    model = scripted([b"<think>", b"*Hm*", b"</think>", b"**Yes**", END])
    outcome = vkinfer("chat", model, stdin=lines("a", "/set markdown off", "b"), terminal=True)
    assert screen(outcome.out) == ["*Hm*", "", "Yes", "*Hm*", "", "**Yes**"]
    assert "\x1b[2m*Hm*\x1b[0m" in outcome.out and "\x1b[1mYes\x1b[0m" in outcome.out
    assert "tokens/s, 5 generated, context 25/256" in outcome.err


def test_a_model_without_a_template_is_refused(vkinfer, scripted):
    vkinfer("chat", scripted([b"O", END], template=None), stdin=lines("a")).assert_refused("--chat-template")
