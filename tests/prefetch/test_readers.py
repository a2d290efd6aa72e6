"""When the reader's thread is waited for, what it may still do afterwards, and what it holds."""

import dataclasses
import gc
import itertools
import queue
import sys
import threading
import warnings
import weakref

import pytest
import torch
from stalling import Blocks
from support import eventually, readers, reading_ahead
from torch.utils.data import DataLoader, TensorDataset

from mtc_loader import register_container
from mtc_loader._prefetch.ahead.disposal import dispose


@pytest.fixture
def patience(monkeypatch):
    """Sets how long a `break` waits for a reader that is in the source."""
    yield lambda seconds: monkeypatch.setattr(
        "mtc_loader._prefetch.ahead.reader.MAX_WAIT_SECONDS", seconds
    )
    eventually(lambda: not readers())


def blocked_loop(prefetcher, source):
    batches = iter(prefetcher)
    next(batches)
    source.entered.wait()
    return batches


class Exclusive(Blocks):
    """It notes whether it was used during a pull."""

    overlapped = False

    def __iter__(self):
        self.overlapped |= self.is_inside
        return super().__iter__()

    def state_dict(self):
        return self.position

    def load_state_dict(self, _):
        self.overlapped |= self.is_inside


USES = {
    "iter": lambda prefetcher, _: iter(prefetcher),
    "load": lambda prefetcher, _: prefetcher.load_state_dict(0),
    "another's load": lambda _, source: reading_ahead(source, "cpu").load_state_dict(0),
}


@pytest.mark.parametrize("seconds", [0, 60])
@pytest.mark.parametrize("use", USES)
def test_a_source_with_a_state_is_not_used_during_a_pull(patience, use, seconds):
    patience(seconds)
    source = Exclusive()
    with reading_ahead(source, "cpu", continues=False) as prefetcher:
        _held = blocked_loop(prefetcher, source)
        source.release_soon()
        USES[use](prefetcher, source)
    assert not source.overlapped


def test_a_reader_that_was_left_behind_holds_up_no_loop_over_another_source(patience):
    patience(0)
    source = Blocks()
    blocked_loop(reading_ahead(source, "cpu", continues=False), source)
    iter(reading_ahead(Blocks(), "cpu", continues=False))
    assert source.is_inside
    source.released.set()


def test_a_reader_that_was_left_behind_takes_nothing_from_the_next_loop(patience):
    patience(0)
    source = Blocks()
    blocked_loop(reading_ahead(source, "cpu", continues=False), source)
    source.release_soon()
    batches = iter(reading_ahead(source, "cpu", continues=False))
    assert not source.is_inside
    assert list(itertools.islice(batches, 3)) == [2, 3, 4]


def test_a_new_source_at_the_address_of_a_blocked_one_does_not_wait_for_its_reader(patience):
    class Episode:
        def __iter__(self):
            return iter(inbox.get, None)

    patience(0)
    inboxes = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(8):
            inboxes.append(inbox := queue.Queue())
            inbox.put(1)
            batches = iter(reading_ahead(Episode(), "cpu", continues=False))
            assert next(batches) == 1
            eventually(lambda held=batches.queue: held.is_in_source)
            del batches
            gc.collect()
    for inbox in inboxes:
        inbox.put(None)


def test_a_loop_begins_with_a_warning_beside_a_reader_that_stays_blocked(patience, monkeypatch):
    monkeypatch.setattr("mtc_loader._prefetch.pipeline._JOIN_SECONDS", 0)
    patience(0)
    source = Blocks()
    blocked_loop(reading_ahead(source, "cpu", continues=False), source)
    with pytest.warns(UserWarning, match="still blocked"):
        iter(reading_ahead(source, "cpu", continues=False))
    source.released.set()


def test_a_break_waits_for_a_pull_that_ends_soon(patience):
    patience(60)
    source = Blocks()
    batches = blocked_loop(reading_ahead(source, "cpu"), source)
    source.release_soon()
    del batches
    assert readers() == []


def test_a_break_waits_for_a_copy_however_long_it_takes(patience):
    class Leaf:
        def to(self, *_, **__):
            return moving.pull()

    patience(0)
    moving = Blocks()
    batches = blocked_loop(reading_ahead(itertools.repeat(Leaf()), "cpu"), moving)
    moving.release_soon()
    del batches
    assert readers() == []


def test_a_reader_that_was_left_behind_starts_no_copy(patience):
    class Leaf:
        def to(self, *_, **__):
            moves.append(1)

    patience(0)
    source, moves = Blocks(), []
    with reading_ahead((Leaf() for _ in source), "cpu") as prefetcher:
        blocked_loop(prefetcher, source)
    source.released.set()
    eventually(lambda: not readers())
    assert moves == [1]


def test_a_source_may_close_its_prefetcher_on_the_readers_thread():
    def source():
        prefetcher.close()
        closed.set()
        yield 1

    closed = threading.Event()
    prefetcher = reading_ahead(source(), "cpu")
    assert list(prefetcher) == []
    eventually(lambda: not readers())
    assert closed.is_set()


def test_a_source_may_move_itself_through_its_prefetcher_on_the_readers_thread():
    class Source:
        def __iter__(self):
            prefetcher.seek()
            moved.set()
            yield 1

        def seek(self):
            pass

    moved = threading.Event()
    with reading_ahead(Source(), "cpu") as prefetcher:
        list(prefetcher)
    assert moved.is_set()


@pytest.mark.parametrize("taken", [0, 10])
def test_close_ends_a_loop_that_has_no_thread(taken):
    with reading_ahead(DataLoader(TensorDataset(torch.arange(40))), "cpu") as prefetcher:
        batches = iter(prefetcher)
        list(itertools.islice(batches, taken))
    assert list(batches) == []


def test_the_time_between_loops_is_no_step():
    prefetcher = reading_ahead(itertools.count(), "cpu")
    for _ in range(2):
        next(iter(prefetcher))
    assert prefetcher.stats().consumer_seconds == 0


def test_the_end_of_a_loop_frees_the_sources_iterator():
    class Noting(DataLoader):
        def __iter__(self):
            made.add(iterator := super().__iter__())
            return iterator

    made = weakref.WeakSet()
    batches = iter(reading_ahead(Noting(range(2)), "cpu"))
    assert len(made) == 1
    list(batches)
    assert not made


@pytest.mark.parametrize("loop", [list, lambda batches: next(iter(batches))], ids=["end", "break"])
@pytest.mark.parametrize("continues", [False, True])
def test_loops_and_threads_that_have_ended_do_not_pile_up(loop, continues):
    def objects_after(loops):
        for _ in range(loops):
            loop(prefetcher)
        gc.collect()
        return len(gc.get_objects())

    prefetcher = reading_ahead(range(3 if loop is list else 900), "cpu", continues=continues)
    before = objects_after(5)
    assert objects_after(100) < before + 100


def test_the_reader_rebuilds_the_batch():
    class Box:
        pass

    register_container(Box, lambda _: ([torch.ones(1)], None), lambda *_: threading.get_ident())
    assert list(reading_ahead(iter([Box()]), "cpu")) != [threading.get_ident()]


@pytest.mark.parametrize("background", [True, False])
def test_a_copy_that_cannot_start_is_an_error_in_its_place_that_blames_no_thread(background):
    cycle = []
    cycle.append(cycle)
    batches = iter(reading_ahead(iter([1, cycle, 2]), "cpu", background=background))
    assert next(batches) == 1
    with pytest.raises((RecursionError, ValueError)) as caught:
        next(batches)
    assert (list(batches), hasattr(caught.value, "__notes__")) == ([2], False)


def raised_through_a_reader(error):
    def source():
        raise error
        yield

    try:
        list(reading_ahead(source(), "cpu"))
    except Exception as caught:
        return caught


def test_an_error_keeps_its_notes_and_gets_ours_once():
    error = KeyError()
    error.__notes__ = ["theirs"]
    theirs, ours = raised_through_a_reader(raised_through_a_reader(error)).__notes__
    assert (theirs, "background=False" in ours) == ("theirs", True)


def test_an_error_that_takes_no_note_arrives_as_it_is():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        pass

    error = FrozenError()
    assert raised_through_a_reader(error) is error


def test_a_generator_that_the_caller_read_ends_on_the_callers_thread():
    class Source:
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                threads.append(threading.current_thread())

    threads = []
    next(iter(reading_ahead(Source(), "cpu", background=False)))
    assert threads == [threading.current_thread()]


def test_a_generator_that_is_slow_to_end_is_not_waited_for(monkeypatch):
    class Source:
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                released.wait(5)
                ended.set()

    monkeypatch.setattr("mtc_loader._prefetch.ahead.disposal.MAX_WAIT_SECONDS", 0)
    released, ended = threading.Event(), threading.Event()
    next(iter(reading_ahead(Source(), "cpu")))
    assert not ended.is_set()
    released.set()
    ended.wait()


class Workers:
    """Notes the thread that ends them."""

    def __init__(self, threads):
        self.threads = threads

    def __del__(self):
        self.threads.append(threading.current_thread())


def test_workers_that_end_soon_are_waited_for_and_none_can_hold_up_the_exit(monkeypatch):
    monkeypatch.setattr("mtc_loader._prefetch.ahead.disposal.MAX_WAIT_SECONDS", 60)
    threads = []
    dispose([Workers(threads)])
    assert [thread.daemon for thread in threads] == [True]


def test_workers_are_ended_by_the_caller_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    threads = []
    dispose([Workers(threads)])
    assert threads == [threading.current_thread()]


def test_no_thread_is_started_while_the_interpreter_ends(monkeypatch):
    held = [object()]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "is_finalizing", lambda: True)
        dispose(held)  # Before Python 3.12, starting one would never return.
    assert held
