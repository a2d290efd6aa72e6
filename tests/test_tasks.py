"""How a loader's indices reach its workers, and its batches our thread."""

import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.queues import Queue
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import assert_same, library, numbers
from torch.utils.data import DataLoader, IterableDataset, dataloader

from mtc_loader import Prefetcher
from mtc_loader._workers.tasks import _Tasks


@pytest.fixture
def by_thread(monkeypatch):
    """The tasks that were left to a queue's own thread."""
    tasks, dumps = [], ForkingPickler.dumps

    def noting(task, *args):
        if threading.current_thread().name == "QueueFeederThread":
            tasks.append(task)
        return dumps(task, *args)

    monkeypatch.setattr(ForkingPickler, "dumps", noting)
    return tasks


def on_a_thread(put, task):
    with ThreadPoolExecutor() as pool:
        pool.submit(put, task).result()


@pytest.mark.parametrize("kind", ["plain", "stateful", "timm"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_worker_that_keeps_up_gets_its_indices_from_the_reader(by_thread, kind):
    cls = {
        "plain": lambda: DataLoader,
        "stateful": lambda: library("torchdata.stateful_dataloader").StatefulDataLoader,
        "timm": lambda: library("timm.data.loader").MultiEpochsDataLoader,
    }[kind]()
    seen = []
    for batch in Prefetcher(cls(range(60), batch_size=2, num_workers=2), "cpu"):
        seen += batch.tolist()
        time.sleep(0.02)
    assert seen == list(range(60))
    assert len(by_thread) < 25


def test_the_consumers_thread_leaves_the_indices_to_the_queue(by_thread):
    loader = DataLoader(range(9), num_workers=1, prefetch_factor=1)
    assert numbers(Prefetcher(loader, "cpu", background=False)) == list(range(9))
    assert [task[1] for task in by_thread if task] == [[number] for number in range(9)]


def test_a_plain_loop_after_ours_leaves_the_indices_to_the_queue(by_thread):
    loader = DataLoader(range(9), num_workers=1, prefetch_factor=1, persistent_workers=True)
    assert numbers(Prefetcher(loader, "cpu")) == list(range(9))
    by_thread.clear()
    assert numbers(loader) == list(range(9))
    assert [task[1] for task in by_thread if type(task) is tuple] == [[row] for row in range(9)]


@pytest.mark.parametrize(
    ("task", "is_direct"),
    [
        ((0, [1, 2]), True),
        ((0, 7), True),
        ((0, ([None], False)), True),
        ((0, [np.int64(1)]), False),
        ((0, [[1]]), False),
        ((0, [2**40] * 999), False),
        (None, False),
    ],
)
def test_only_small_and_plain_tasks_are_sent_directly(by_thread, task, is_direct):
    queue = multiprocessing.Queue()
    on_a_thread(_Tasks(queue).put, task)
    assert (queue.qsize(), queue.get(timeout=60), queue.qsize()) == (1, task, 0)
    assert len(by_thread) == (not is_direct)


def test_only_the_first_long_task_is_pickled_in_vain(monkeypatch):
    tried, dumps = [], pickle.dumps
    monkeypatch.setattr(pickle, "dumps", lambda task: tried.append(task[0]) or dumps(task))
    tasks = _Tasks(multiprocessing.Queue())
    for task in enumerate([[1], [2**40] * 999, [2**41] * 999]):
        on_a_thread(tasks.put, task)
        assert tasks.get(timeout=60) == task
    assert tried == [0, 1]


def test_a_task_does_not_overtake_one_that_the_queues_thread_still_holds():
    released = threading.Event()

    class Slow:
        def __reduce__(self):
            released.wait()
            return pickle.loads, (pickle.dumps("first"),)

    tasks = _Tasks(multiprocessing.Queue())
    tasks.put((0, Slow()))
    on_a_thread(tasks.put, (1, [5]))
    released.set()
    assert [tasks.get(timeout=60) for _ in range(2)] == [(0, "first"), (1, [5])]


def test_a_patched_put_is_not_passed_by(monkeypatch):
    put, get = Queue.put, Queue.get
    monkeypatch.setattr(Queue, "put", lambda self, x, *a, **k: put(self, {"item": x}, *a, **k))
    monkeypatch.setattr(Queue, "get", lambda self, *a, **k: get(self, *a, **k)["item"])
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": "fork"}
    assert numbers(Prefetcher(DataLoader(range(8), timeout=20, **options), "cpu")) == list(range(8))


def test_a_closed_queue_refuses_a_task():
    tasks = _Tasks(multiprocessing.Queue())
    tasks.close()
    with pytest.raises(ValueError, match="closed"):
        on_a_thread(tasks.put, (0, [1]))


def test_persistent_workers_serve_the_plain_loader_and_later_prefetchers_alike():
    loader = DataLoader(range(40), 3, True, num_workers=2, persistent_workers=True)
    twin = DataLoader(range(40), 3, True, num_workers=2, persistent_workers=True)
    for epoch, source in enumerate([Prefetcher(loader, "cpu"), loader, Prefetcher(loader, "cpu")]):
        torch.manual_seed(epoch)
        expected = list(twin)
        torch.manual_seed(epoch)
        assert_same(list(source), expected)
    assert not any(isinstance(tasks._tasks, _Tasks) for tasks in loader._iterator._index_queues)


@pytest.mark.parametrize("background", [True, False])
def test_the_loaders_range_for_the_profiler_is_skipped_on_our_thread_alone(monkeypatch, background):
    names, theirs = [], torch.autograd.profiler.record_function
    monkeypatch.setattr(
        torch.autograd.profiler, "record_function", lambda name: names.append(name) or theirs(name)
    )
    loader = type("Subclass", (DataLoader,), {})(range(3), num_workers=1, persistent_workers=True)
    assert numbers(Prefetcher(loader, "cpu", background=background)) == [0, 1, 2]
    assert bool(names) != background
    assert loader._iterator._num_yielded == 3


def test_a_patched_next_is_not_passed_by(monkeypatch):
    cls = dataloader._MultiProcessingDataLoaderIter
    theirs = cls.__next__
    monkeypatch.setattr(cls, "__next__", lambda self: theirs(self) and "patched")
    assert list(Prefetcher(DataLoader(range(3), num_workers=1), "cpu")) == ["patched"] * 3


def test_an_iterable_dataset_that_outruns_its_length_still_draws_the_loaders_warning():
    class Longer(IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(range(3))

    loader = DataLoader(Longer(), num_workers=1)
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        assert numbers(Prefetcher(loader, "cpu")) == [0, 1, 2]
