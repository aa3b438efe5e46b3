"""Ctrl-C at the moments when it could leave the driver with work that nobody knows of."""

import threading
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest

from vkinfer.gpu.api import lib
from vkinfer.gpu.program import Program
from vkinfer.gpu.workers import Workers


def test_closing_waits_for_a_job_whose_thread_was_interrupted_as_it_started(monkeypatch):
    workers, start = Workers(), threading.Thread.start
    begun, closed, outlived = threading.Event(), threading.Event(), Future()

    def job(_):
        begun.set()
        outlived.set_result(closed.wait(0.2))

    def interrupted(thread):
        start(thread)
        begun.wait()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        workers.each(job, [None])
    workers.close()
    closed.set()
    assert outlived.result() is False


def test_an_interrupted_submission_does_not_lend_its_number_to_the_next(device, monkeypatch):
    def interrupted(*arguments):
        lib.vkQueueSubmit(*arguments)
        raise KeyboardInterrupt

    with closing(Program(device, [])) as program:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("vkinfer.gpu.device.lib", SimpleNamespace(vkQueueSubmit=interrupted))
            program.submit()
        number = program.submit()
        device.finish()
    assert number == 2
