"""Ctrl-C at the moments when it could leave the driver with work that nobody knows of."""

import sys
import threading
from concurrent.futures import Future
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest

from vkinfer.gpu.api import lib
from vkinfer.gpu.program import Program
from vkinfer.gpu.workers import Workers


def interrupted_at(point, work):
    """Whether `work` got as far as that one of the calls and returns at which Python looks for signals."""
    points = count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_workers_close_and_leave_no_job_running_wherever_they_are_interrupted():
    outlived, points = [], Future()

    def attempt(point):
        workers, closed = Workers(), threading.Event()

        def work():
            for _ in workers.each(lambda _: outlived.append(closed.wait(0.002)), range(3)):
                pass
            workers.close()

        interrupted = interrupted_at(point, work)
        workers.close()
        closed.set()
        return interrupted

    def sweep():
        points.set_result(next(point for point in count() if not attempt(point)))

    threading.Thread(target=sweep, daemon=True).start()  # so that a deadlock fails this test alone
    assert points.result(60) > 10
    assert outlived and not any(outlived)


def test_workers_run_every_job_and_pass_on_a_failure():
    done = []
    with closing(Workers()) as workers:
        for items in (range(1), range(1, 50)):
            assert len(list(workers.each(done.append, items))) == len(items)
        assert sorted(done) == list(range(50))
        with pytest.raises(ZeroDivisionError):
            list(workers.each(lambda item: 1 / item, [1, 0, 2]))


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
