"""The wait for a loader's workers, which a `break` can end and the next loop can take up."""

import itertools
import queue
import threading
from types import SimpleNamespace

import pytest
from stalling import Generating, Stalls
from support import eventually, library, numbers, readers
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher
from mtc_loader._prefetch.feed import Feed
from mtc_loader._workers import Gate, current, gate_of


def break_during_the_wait(prefetcher):
    batches = iter(prefetcher)
    assert next(batches) == 0
    eventually(lambda: batches.read_ahead.feed.in_source)


@pytest.mark.parametrize("stateful", [False, True])
def test_a_loop_that_continues_takes_up_the_wait_that_a_break_ended(stateful):
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader if stateful else DataLoader
    dataset = Stalls()
    with Prefetcher(cls(dataset, num_workers=1), "cpu", continues=True) as prefetcher:
        break_during_the_wait(prefetcher)
        assert readers() == []
        dataset.released.set()
        batches = iter(prefetcher)
        assert next(batches) == 1
        assert not stateful or prefetcher.state_dict()["_snapshot"]["_snapshot_step"] == 2
        assert numbers(batches) == [2, 3]


def test_a_wait_inside_a_generator_is_not_ended_for_a_loop_that_continues():
    dataset = Stalls()
    loader = Generating(dataset, num_workers=1, persistent_workers=True)
    with Prefetcher(loader, "cpu", continues=True) as prefetcher:
        break_during_the_wait(prefetcher)
        dataset.released.set()
        assert numbers(prefetcher) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_break_ends_the_wait_for_the_workers_that_timms_loader_keeps():
    dataset = Stalls()
    loader = library("timm.data.loader").MultiEpochsDataLoader(dataset, num_workers=1)
    break_during_the_wait(Prefetcher(loader, "cpu"))
    assert readers() == []
    dataset.released.set()
    assert type(getattr(loader.iterator, "iterator", None)) is not type(loader.iterator)


@pytest.mark.parametrize("background", [True, False])
def test_a_slow_batch_is_waited_for_in_one_pull(monkeypatch, background):
    pulls, pull = [], Feed.pull
    monkeypatch.setattr(Feed, "pull", lambda feed: pulls.append(1) or pull(feed))
    dataset = Stalls()
    batches = iter(Prefetcher(DataLoader(dataset, num_workers=1), "cpu", background=background))
    next(batches)
    threading.Timer(0.2, dataset.released.set).start()
    if background:
        dataset.released.wait()
    assert numbers(batches) == [1, 2, 3]
    assert len(pulls) < 12


def test_a_loader_that_is_read_on_demand_still_is_in_a_loop_that_continues():
    loader = Generating(range(9), num_workers=1, timeout=60)
    with Prefetcher(loader, "cpu", background=False, continues=True) as prefetcher:
        assert numbers(itertools.islice(prefetcher, 1)) == [0]
        batches = iter(prefetcher)
        assert (next(batches), batches.read_ahead.feed.mailbox.size) == (1, 0)


def test_an_iterator_gets_one_gate():
    iterator = iter(DataLoader(range(1), num_workers=1))
    assert gate_of(iterator) is gate_of(iterator)


@pytest.mark.parametrize(
    ("is_its_own", "gives_up", "timeout"),
    [(False, True, 60), (True, True, None), (True, False, 60)],
    ids=["another loader's", "without a time-out", "after earlier waits"],
)
def test_a_wait_that_is_not_the_waiters_to_end_gets_its_result(
    monkeypatch, is_its_own, gives_up, timeout
):
    results = queue.Queue()
    gate = Gate(results)
    waiter = SimpleNamespace(
        gate=gate if is_its_own else None,
        gives_up=lambda: gives_up,
        starved_seconds=lambda: 3600,
        has_waited=lambda: None,
    )
    monkeypatch.setattr(current, "waiter", waiter)
    threading.Timer(0.05, results.put, ["batch"]).start()
    assert gate.get(timeout=timeout) == "batch"
