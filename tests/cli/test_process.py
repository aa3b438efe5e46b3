"""What only a real process shows: pipes, signals, the locale, a terminal and imports."""

import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.scripted import END

ROOT = Path(__file__).parents[2]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
PATIENCE = 300  # seconds: only a hang takes this long

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


@pytest.fixture
def start(interruptible):
    started = []

    def process(*arguments, streams=PIPES, **variables):
        command = [sys.executable, "-m", "vkinfer", *map(str, arguments)]
        started.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **streams))
        return started[-1]

    yield process
    for child in started:
        with child:
            child.kill()


@pytest.fixture
def torrent(scripted):
    """Its reply is far more than a pipe holds, so it is still being written for as long as nobody reads it."""
    return scripted([b"z" * 4000, b"z" * 4000])


def imported(process):
    _, report = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    return {line.rpartition("|")[2].strip() for line in report.decode().splitlines()}


def test_help_imports_nothing_heavy(start):
    modules = imported(start("--help", PYTHONPROFILEIMPORTTIME="1"))
    assert modules & {"typer", "numpy", "vulkan", "rich", "prompt_toolkit"} == {"typer"}


def test_running_a_file_imports_only_what_it_needs(start, hello):
    modules = imported(start("run", hello, "--raw", "-p", "So?", PYTHONPROFILEIMPORTTIME="1"))
    assert modules & {"vulkan", "huggingface_hub", "tokenizers", "jinja2", "rich", "prompt_toolkit"} == {"vulkan"}


def test_text_is_utf8_whatever_the_locale(start, scripted, tmp_path):
    split = "日".encode()
    model = scripted([b"wrong", END], ["é".encode()[-1:], split[:2], split[2:], END]).rename(tmp_path / "模型.gguf")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert start("run", model, "--raw", "-p", "café", **ascii_only).communicate(timeout=PATIENCE)[0] == split


def test_a_closed_pipe_is_a_quiet_exit(start, torrent):
    process = start("run", torrent, "-p", "Hi", "--device", 0)
    assert process.stdout.read(3) == b"zzz"
    process.stdout.close()
    assert (process.stderr.read(), process.wait(PATIENCE)) == (b"", 0)


@posix
def test_ctrl_c_ends_run_with_130(start, torrent):
    process = start("run", torrent, "-p", "Hi", "--device", 0)
    assert process.stdout.read(3) == b"zzz"
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=PATIENCE)[1].strip(), process.returncode) == (b"", 130)


@posix
def test_chat_on_a_terminal_has_history_and_outlives_ctrl_c(start, torrent):
    ours, theirs = os.openpty()
    process = start("chat", torrent, streams=dict.fromkeys(PIPES, theirs), TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1")
    os.close(theirs)
    screen = b""

    def expect(*texts):
        nonlocal screen
        for text in texts:
            while text not in screen:
                assert select.select([ours], [], [], PATIENCE)[0], screen
                screen += os.read(ours, 4096)
            screen = screen.partition(text)[2]

    expect(b">>>")
    os.write(ours, b"Howdy\r")
    expect(b"zzz")
    process.send_signal(signal.SIGINT)
    expect(b"[interrupted]", b">>>")
    os.write(ours, b"\x1b[A")
    expect(b"Howdy")
    os.write(ours, b"\x03")
    expect(b"To leave", b">>>")
    os.write(ours, b"\x04")
    expect(b"\n")
    assert process.wait(PATIENCE) == 0
    os.close(ours)


@posix
def test_sigterm_lets_the_server_finish_what_it_has_accepted(start, torrent):
    process = start("serve", torrent, "--port", 0, "--device", 0, "--parallel", 3)
    url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline().decode())[0]
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        streams = [client.completions.create(model="any", prompt="Hi", max_tokens=200, stream=True) for _ in range(4)]
        process.terminate()
        assert [sum(len(chunk.choices[0].text) for chunk in stream) for stream in streams] == [200 * 4000] * 4
    assert (process.communicate(timeout=PATIENCE), process.returncode) == ((b"", b""), 0)
