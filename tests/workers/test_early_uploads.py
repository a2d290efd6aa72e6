"""What a loader's workers have finished is uploaded ahead, and the loader is asked on demand."""

import gc
import itertools
import multiprocessing
import time

import pytest
import torch
from stalling import Flag, Stalls
from support import (
    MIB,
    as_is,
    assert_same,
    by_to,
    eventually,
    library,
    native_thread_names,
    numbered,
    numbers,
    readers,
    run_script,
    worker_loader,
)
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from mtc_loader import Pad, Prefetcher, packed_collate


def patiently(prefetcher, count, ahead=1):
    """Takes each batch but the first only once so many uploads are waiting."""
    batches = iter(prefetcher)
    seen = [next(batches)]
    for left in reversed(range(1, count)):
        eventually(lambda: batches.queue.waiting_uploads >= min(ahead, left))  # noqa: B023
        seen.append(next(batches))
    return seen


def varied(count):
    return [
        {"large": torch.rand(MIB // 8 + k), "small": [torch.rand(k, 2).t(), torch.tensor(k)]}
        for k in range(count)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 5},
        {"background": True},
        {"independent_outputs": False},
        {"pack_cpu_tensors": False},
        {"min_packed_alignment_bytes": 256},
    ],
    ids=str,
)
def test_each_batch_but_the_first_is_uploaded_before_it_is_asked_for(device, options):
    source = varied(11)
    prefetcher = Prefetcher(worker_loader(source, 3, persistent_workers=True), device, **options)
    for _ in range(2):  # The second epoch begins with the first worker again.
        assert_same(patiently(prefetcher, 11, options.get("depth", 2)), by_to(source, device))
    assert (prefetcher.stats().early_batches, readers()) == (20, [])


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"dtype": torch.float64}, {"contiguous": True}],
    ids=str,
)
def test_a_batch_that_is_shaped_on_its_way_equals_one_that_was_not_early(device, options):
    source = [[each, Pad([torch.rand(k + 1), torch.rand(3)])] for k, each in enumerate(varied(6))]
    expected = list(Prefetcher(source, device, **options))
    seen = patiently(Prefetcher(worker_loader(source), device, **options), 6)
    for batches in (seen, expected):
        batches[:] = [[each, padded.values, padded.sizes] for each, padded in batches]
    assert_same(seen, expected)


@pytest.mark.parametrize("options", [{}, {"depth": 3}, {"background": True}], ids=str)
def test_the_loader_is_asked_only_when_the_loop_asks(device, options):
    drawn = []
    sampler = (drawn.append(index) or index for index in range(20))
    batches = iter(
        Prefetcher(DataLoader(range(20), sampler=sampler, num_workers=2), device, **options)
    )
    for taken in range(1, 6):
        next(batches)
        eventually(lambda: batches.queue.waiting_uploads == options.get("depth", 2))
        assert len(drawn) == 4 + taken


def test_no_more_than_depth_are_uploaded_however_many_are_finished(device):
    made = multiprocessing.Value("i", 0)

    def collate(batch):
        with made.get_lock():
            made.value += 1
        return batch

    loader = DataLoader(
        [torch.ones(MIB)] * 40, None, num_workers=2, prefetch_factor=8, collate_fn=collate
    )
    before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    batches = iter(Prefetcher(loader, device, depth=3))
    next(batches)
    eventually(lambda: made.value == 17 and batches.queue.waiting_uploads == 3)
    time.sleep(0.1)
    assert batches.queue.waiting_uploads == 3
    if device.type == "cuda":
        assert torch.cuda.memory_allocated() - before <= (3 + 1) * 4 * MIB


def test_room_is_kept_for_a_batch_that_a_slow_worker_is_still_making(device):
    dataset = Stalls()
    prefetcher = Prefetcher(worker_loader(dataset, 4), device, depth=2)
    batches = iter(prefetcher)
    next(batches)
    eventually(lambda: batches.queue.waiting_uploads == 1)
    dataset.released.set()
    eventually(lambda: batches.queue.waiting_uploads == 2)
    assert numbers(itertools.islice(batches, 2)) == [1, 2]
    assert prefetcher.stats().early_batches == 2


class OneShard(IterableDataset):
    def __iter__(self):
        return iter(numbered(9) if get_worker_info().id == 1 else ())


def test_workers_that_have_run_out_are_passed_over(device):
    prefetcher = Prefetcher(worker_loader(OneShard(), 4), device)
    batches = iter(prefetcher)
    assert numbers(itertools.islice(batches, 2)) == [0, 1]
    eventually(lambda: batches.queue.waiting_uploads > 0)
    assert numbers(batches) == list(range(2, 9))
    assert prefetcher.stats().early_batches > 0


def test_a_loader_that_keeps_no_order_gives_each_batch_once(device):
    prefetcher = Prefetcher(worker_loader(numbered(30), 3, in_order=False), device)
    assert sorted(numbers(patiently(prefetcher, 30))) == list(range(30))
    assert prefetcher.stats().early_batches > 0


class Stamped:
    """Each epoch's batches differ from the last one's, but their workers and counts repeat."""

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.rand(MIB // 8)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_upload_that_a_break_has_left_serves_no_later_batch(device, persistent):
    def epochs(wrap, take):
        torch.manual_seed(0)
        loader = wrap(worker_loader(Stamped(), 2, persistent_workers=persistent))
        return [take(loader, count) for count in (2, 3, 2, 9)]

    expected = epochs(as_is, lambda loader, count: list(itertools.islice(loader, count)))
    assert_same(epochs(lambda x: Prefetcher(x, device), patiently), by_to(expected, device))


def test_two_loops_at_once_each_get_their_own_workers_batches(device):
    def pairs(wrap):
        torch.manual_seed(0)
        loader = wrap(worker_loader(Stamped(), 2))
        return [(time.sleep(0.01), *pair) for pair in zip(loader, loader, strict=True)]

    assert_same(pairs(lambda x: Prefetcher(x, device)), by_to(pairs(as_is), device))


@pytest.mark.parametrize("collate", [as_is, packed_collate(as_is)], ids=["prefetcher", "collate"])
def test_persistent_workers_that_another_has_started_are_uploaded_ahead(device, collate):
    loader = DataLoader(
        numbered(5), None, num_workers=2, persistent_workers=True, collate_fn=collate
    )
    list(Prefetcher(loader, device) if collate is as_is else loader)
    prefetcher = Prefetcher(loader, device)
    assert numbers(patiently(prefetcher, 5, ahead=2)) == list(range(5))
    assert prefetcher.stats().early_batches == 4


@pytest.mark.parametrize("ending", ["end", "break", "close"])
def test_the_thread_and_its_uploads_end_with_the_loop(device, ending):
    gc.collect()
    prefetcher = Prefetcher(worker_loader(numbered(6), persistent_workers=True), device)
    batches = iter(prefetcher)
    next(batches)
    eventually(lambda: batches.queue.waiting_uploads == 2)
    assert "mtc_uploader" in native_thread_names()
    if ending == "break":
        batches = None
    else:
        prefetcher.close() if ending == "close" else list(batches)
    eventually(lambda: "mtc_uploader" not in native_thread_names())


def test_a_loaders_timeout_is_its_own(device):
    dataset = Stalls()
    batches = iter(Prefetcher(DataLoader(dataset, num_workers=1, timeout=2), device, depth=2))
    assert next(batches) == 0
    with pytest.raises(RuntimeError, match="timed out after 2 seconds"):
        next(batches)
    dataset.released.set()
    assert numbers(batches) == [1, 2, 3]


@pytest.mark.parametrize("name", ["__next__", "_next_data", "_process_data", "_get_data"])
def test_a_hook_on_the_loaders_iterator_sees_ordinary_batches(device, monkeypatch, name):
    cls, seen = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, []
    theirs = getattr(cls, name)
    monkeypatch.setattr(cls, name, lambda *args: seen.append(theirs(*args)) or seen[-1])
    assert numbers(Prefetcher(worker_loader(numbered(3)), device)) == [0, 1, 2]
    assert numbers(x[1] if name == "_get_data" else x for x in seen) == [0, 1, 2]


def test_a_sampler_that_reads_another_packing_loader_sees_ordinary_batches(device):
    indices = DataLoader(range(9), num_workers=1, collate_fn=packed_collate())
    loader = DataLoader(range(9), sampler=(int(index) for index in indices), num_workers=1)
    assert numbers(Prefetcher(loader, device)) == list(range(9))


def test_a_node_that_is_read_beside_the_prefetcher_gives_ordinary_batches(device):
    class Overtaken:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 3:  # Its worker has sent the second batch by now.
                time.sleep(0.2)
                overtaken.set()
            elif index == 0:
                overtaken.wait()
            return torch.tensor(index)

    overtaken, nodes = Flag(), library("torchdata.nodes")
    node = nodes.IterableWrapper(worker_loader(Overtaken(), 2))
    batches = iter(Prefetcher(nodes.Loader(node), device))
    assert numbers([next(batches), next(node), *batches]) == [0, 1, 2, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [None, 4])
def test_a_step_that_never_synchronises_holds_depth_plus_three_batches(depth):
    script = f"""
        source = [torch.full((8 * MIB,), float(k)) for k in range(30)]
        prefetcher, sums = Prefetcher(worker_loader(source, 6), device, depth={depth}), []
        for batch in prefetcher:
            stall(milliseconds=40)
            sums.append(batch[:9].sum())
        assert torch.cuda.max_memory_reserved() <= ({depth or 2} + 3.5) * batch.nbytes
        assert torch.stack(sums).tolist() == [9 * k for k in range(30)]
        assert prefetcher.stats().early_batches > 0
    """
    run_script(script, "cuda:0")


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_plain_loop_gets_the_batch_that_a_prefetcher_received_out_of_turn(device, is_stateful):
    class Overtaken:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 0:
                eventually(lambda: made.value)
            elif index == 3:
                made.value = 1
            return torch.tensor(index)

    made = multiprocessing.RawValue("b", 0)
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader if is_stateful else DataLoader
    loader = cls(Overtaken(), num_workers=2, persistent_workers=True)
    pairs = zip(Prefetcher(loader, device), loader, strict=True)
    assert numbers(itertools.chain(*pairs)) == [0, 1, 2, 3]
