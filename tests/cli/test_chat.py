import pytest

from tests.scripted import END, chatml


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
        (["/etc/x?", " /bye"], chatml("/etc/x?", "OK", " /bye", system="S")),
    ],
)
def test_commands_shape_the_last_prompt(vkinfer, ok, prompts, typed, prompt):
    assert vkinfer("chat", ok, "--system", "S", stdin=lines(*typed)).code == 0
    assert prompts[-1].text == prompt


def test_help_lists_the_commands(vkinfer, ok):
    outcome = vkinfer("chat", ok, stdin=lines("/help"))
    assert all(f"/{name}" in outcome.err for name in ("system", "clear", "retry", "undo", "bye"))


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


def test_a_model_without_a_template_is_refused(vkinfer, scripted):
    vkinfer("chat", scripted([b"O", END], template=None), stdin=lines("a")).assert_refused("--chat-template")
