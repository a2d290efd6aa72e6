"""An error that nobody receives does not keep a loader's workers, and is not changed."""

import gc
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
from support import as_is, eventually
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher

_reached, _feeds = threading.Event(), []


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def fail_during_the_break(error):
    _reached.set()
    eventually(lambda: _feeds and _feeds[0].closed)
    raise error


def break_after_one(batches, is_ready=lambda feed: _reached.is_set()):
    """Takes the iterator out of the list. Returns a weak reference to the loader's own."""
    _reached.clear()
    _feeds[:] = [batches[0].read_ahead.feed]
    iterator = weakref.ref(_feeds[0].iterator)
    next(batches[0])
    eventually(lambda: is_ready(_feeds[0]))
    batches.clear()
    _feeds.clear()
    return iterator


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_sampler_fails_during_a_break(error):
    def indices():
        yield from range(3)
        fail_during_the_break(error)

    loader = DataLoader(range(8), sampler=indices(), num_workers=1)
    iterator = break_after_one([iter(Prefetcher(loader, "cpu"))])
    eventually(lambda: iterator() is None)


class Unmovable:
    def to(self, *_, **__):
        fail_during_the_break(ValueError)


def test_a_copy_fails_during_a_break():
    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": as_is}
    batches = [iter(Prefetcher(DataLoader([0, Unmovable()], None, **options), "cpu"))]
    iterator = break_after_one(batches)
    eventually(lambda: gc.collect() >= 0 and iterator() is None)


class CorruptFile(RuntimeError):
    def __init__(self, code, prefix=""):
        super().__init__(code, prefix)


class BadThird:
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index == 2:
            raise self.error(1)
        return index


def has_read_on(feed):
    return feed.ended or feed.mailbox.size == 2


@pytest.mark.parametrize("error", [ZeroDivisionError, CorruptFile])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_workers_error_was_read_before_a_break(error, hidden):
    loader, iterators = DataLoader(BadThird(error), num_workers=1), weakref.WeakSet()

    def hiding():
        iterators.add(iterator := iter(loader))
        while True:
            yield next(iterator)

    source = type("Hiding", (), {"__iter__": lambda _: hiding()})() if hidden else loader
    batches = [iter(Prefetcher(source, "cpu", depth=2, continues=False))]
    iterator = break_after_one(batches, has_read_on)
    eventually(lambda: iterator() is None and not iterators)


def gives_up(keep):
    yield from range(4)
    try:
        raise KeyError
    except KeyError as error:
        last, _kept = error, keep(error)
    raise RuntimeError from last


def fails_while_handling():
    yield from range(4)
    try:
        raise KeyError
    except KeyError as error:
        last = error
        yield {}[type(last)]


def hides_the_traceback():
    yield from range(4)
    raise RuntimeError from KeyError().with_traceback(None)


@pytest.mark.parametrize(
    "make_sampler", [lambda: gives_up(id), fails_while_handling, hides_the_traceback]
)
def test_a_samplers_chain_of_errors_was_read_before_a_break(make_sampler):
    loader = DataLoader(range(9), sampler=make_sampler(), num_workers=1)
    iterator = break_after_one([iter(Prefetcher(loader, "cpu", depth=2))], has_read_on)
    eventually(lambda: iterator() is None)


@pytest.mark.parametrize("sampler_fails", [True, False])
def test_workers_that_are_left_to_the_collector_are_told_to_end(monkeypatch, sampler_fails):
    if sampler_fails:
        loader = DataLoader(range(9), sampler=gives_up(lambda error: [error]), num_workers=1)
    else:
        loader = DataLoader(BadThird(StopIteration), num_workers=1)
    batches = [iter(Prefetcher(loader, "cpu", depth=2))]
    (worker,) = batches[0].read_ahead.feed.iterator._workers
    # Without the last message, which is None, PyTorch waits five seconds for the worker.
    sent, dumps = [], ForkingPickler.dumps
    monkeypatch.setattr(ForkingPickler, "dumps", lambda x, *a: sent.append(x) or dumps(x, *a))
    iterator = break_after_one(batches, has_read_on)
    eventually(lambda: gc.collect() >= 0 and iterator() is None and not worker.is_alive())
    assert None in sent


def test_an_error_that_the_user_holds_keeps_its_traceback():
    def download():
        raise OSError

    with ThreadPoolExecutor() as pool:
        shard = pool.submit(download)
    source = (shard.result() if index else 0 for index in range(2))
    batches = [iter(Prefetcher(source, "cpu", continues=False))]
    break_after_one(batches, lambda feed: feed.mailbox.size == 1)
    assert traceback.extract_tb(shard.exception().__traceback__)[-1].name == "download"


def test_an_error_that_a_suspended_generator_holds_keeps_its_traceback():
    def attempts():
        try:
            raise OSError
        except OSError as error:
            last = error
        while True:
            yield last

    def source():
        yield 0
        raise RuntimeError from next(failures)

    failures = attempts()
    batches = [iter(Prefetcher(source(), "cpu", continues=False))]
    iterator = break_after_one(batches, lambda feed: feed.mailbox.size == 1)
    eventually(lambda: iterator() is None)
    assert next(failures).__traceback__ is not None
