"""An error that nobody receives does not keep a loader's workers."""

import gc
import threading
import weakref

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


class BadThird:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return 1 // (index - 2)


def test_a_workers_error_was_read_before_a_break():
    batches = [iter(Prefetcher(DataLoader(BadThird(), num_workers=1), "cpu", depth=2))]
    iterator = break_after_one(batches, lambda feed: feed.mailbox.size == 2)
    eventually(lambda: iterator() is None)
