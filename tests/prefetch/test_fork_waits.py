"""A fork waits only where that protects a lock, and its child leaves the parent's loops alone."""

import multiprocessing
import threading

import numpy as np
import pytest
from stalling import Blocks
from support import eventually, readers, reading_ahead

from mtc_loader._prefetch.ahead import forks

pytestmark = pytest.mark.timeout(30)


@pytest.fixture(autouse=True)
def _a_needless_wait_outlasts_the_test(monkeypatch):
    monkeypatch.setattr(forks, "MAX_WAIT_SECONDS", 45)


def in_child(function=int):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(10)
    child.kill()
    return child.exitcode


def forks_at_once():
    """On a thread, since Python would drop the error of a time-out inside a fork's hook."""
    thread = threading.Thread(target=in_child, daemon=True)
    thread.start()
    thread.join(10)
    return not thread.is_alive()


def forking(forked):
    yield 1
    in_child()
    forked.set()
    yield 2


def test_a_source_forks_at_once_while_the_consumer_waits():
    assert list(reading_ahead(forking(threading.Event()), "cpu")) == [1, 2]


def test_a_source_forks_in_the_end_during_a_long_step(monkeypatch):
    monkeypatch.setattr(forks, "MAX_WAIT_SECONDS", 0.01)
    forked = threading.Event()
    for _ in reading_ahead(forking(forked), "cpu"):
        assert forked.wait(10)


def test_a_source_forks_at_once_after_a_break():
    forked = threading.Event()
    with reading_ahead(forking(forked), "cpu") as prefetcher:
        batches = iter(prefetcher)
        next(batches)
        eventually(lambda: batches.queue.is_in_source or forked.is_set())
    assert forked.wait(10)
    eventually(lambda: not readers())


@pytest.fixture
def long_blocked():
    source = Blocks()
    with reading_ahead(source, "cpu") as prefetcher:
        batches = iter(prefetcher)
        next(batches)
        source.entered.wait()
        (pulls,) = forks._RUNNING
        pulls.began -= forks.MAX_WAIT_SECONDS
        yield
        source.released.set()


@pytest.mark.usefixtures("long_blocked")
def test_a_fork_does_not_wait_for_a_pull_that_has_long_been_blocked():
    assert forks_at_once()


@pytest.mark.usefixtures("long_blocked")
def test_a_child_has_no_readers_and_any_thread_of_it_can_draw():
    def draw_on_a_thread():
        assert not forks._RUNNING
        thread = threading.Thread(target=np.random.rand, daemon=True)
        thread.start()
        thread.join()

    assert in_child(draw_on_a_thread) == 0


def test_a_child_begins_its_own_loop_and_does_not_end_the_parents():
    class Source:
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                ended.append(True)

    def loop():
        prefetcher.close()
        assert not ended
        assert list(prefetcher) == list(range(9))

    ended = []
    prefetcher = reading_ahead(Source(), "cpu", background=False, continues=True)
    batches = iter(prefetcher)
    next(batches)
    assert in_child(loop) == 0
    assert list(batches) == list(range(1, 9))
