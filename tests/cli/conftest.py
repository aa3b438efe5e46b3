import io
import signal
import sys
from dataclasses import dataclass
from itertools import count

import pytest

from tests.scripted import END, write_scripted
from vkinfer.cli import main


class Stream(io.TextIOWrapper):
    """A standard stream as the C locale makes it, which may claim to be a terminal."""

    def __init__(self, content=b"", terminal=False):
        self.content = io.BytesIO(content)
        super().__init__(io.BufferedRandom(self.content), encoding="ascii", newline="\n", write_through=True)
        self.terminal = terminal

    def isatty(self):
        return self.terminal

    def written(self):
        self.flush()
        return self.content.getvalue().decode()


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def assert_refused(self, *words):
        assert self.code != 0 and self.out == ""
        assert all(word in self.err.splitlines()[-1] for word in words), self.err


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("VKINFER_HISTORY", str(path := tmp_path / "state" / "history"))
    return path


@pytest.fixture
def interruptible():
    """A background job ignores Ctrl-C, and so would its children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def vkinfer():
    """Runs a command in this process."""

    def command(*arguments, stdin=b"", terminal=False):
        streams = {"stdin": Stream(stdin), "stdout": Stream(terminal=terminal), "stderr": Stream(terminal=terminal)}
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
            for name, stream in streams.items():
                patch.setattr(sys, name, stream)
            main(list(map(str, arguments)))
        return Outcome(exit.value.code, streams["stdout"].written(), streams["stderr"].written())

    return command


@pytest.fixture
def scripted(tmp_path):
    numbers = count()
    return lambda *scripts, **options: write_scripted(tmp_path / f"model{next(numbers)}.gguf", *scripts, **options)


@pytest.fixture
def hello(scripted):
    """Answers a chat with "Hello there", and continues a "?" with " raw"."""
    return scripted([b"Hel", b"lo", b" there", END], [b"?", b" raw", END])


@pytest.fixture
def prompts(monkeypatch):
    """What reaches the device: the text of each prompt, and the end of it that was not in the cache."""
    from vkinfer.engine.model import Model

    seen = []

    def pieces(model, generation, original=Model.pieces):
        for index, piece in enumerate(original(model, generation)):
            if index == 0:
                seen.append(Prompt(*(model.tokenizer.decode(generation.prompt[at:]) for at in (0, generation.reused))))
            yield piece

    monkeypatch.setattr(Model, "pieces", pieces)
    return seen


@dataclass
class Prompt:
    text: str
    new: str
