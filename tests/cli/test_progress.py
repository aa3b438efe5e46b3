import io
import threading

import pytest

from vkinfer.cli import progress


class Screen(io.StringIO):
    def __init__(self, terminal=True):
        super().__init__()
        self.terminal, self.has_a_bar = terminal, threading.Event()

    def isatty(self):
        return self.terminal

    def write(self, text):
        length = super().write(text)
        if "%" in text:
            self.has_a_bar.set()
        return length


@pytest.fixture
def bars(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    return progress.Bars()


def test_a_silent_task_gets_its_bar_with_its_name_as_text(bars, monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen())
    bars("Fetching [red]a\x1b]0;b", 1, 4)
    assert screen.has_a_bar.wait(60)
    bars("Fetching [red]a\x1b]0;b", 4, 4)
    assert "Fetching [red]a]0;b" in screen.getvalue() and "25%" in screen.getvalue()
    assert "\x1b[?25h" in screen.getvalue()  # the cursor is back


@pytest.mark.parametrize(("terminal", "delay", "mid_line"), [(False, 0, False), (True, 600, False), (True, 0, True)])
def test_nothing_is_drawn_on_a_pipe_for_short_work_or_over_a_reply(bars, monkeypatch, terminal, delay, mid_line):
    monkeypatch.setattr("sys.stderr", screen := Screen(terminal))
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    bars.make_way(mid_line)
    for done in range(3):
        bars("Loading", done, 2)
    assert screen.getvalue() == ""
