"""Batches from DataLoader workers equal the plain loader's, and cross as one block."""

import dataclasses
import gc
import itertools
import random
import threading

import numpy as np
import pytest
import torch
from support import (
    MIB,
    as_is,
    assert_same,
    by_to,
    library,
    numbered,
    numbers,
    run_script,
    worker_loader,
)
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from mtc_loader import Prefetcher, packed_collate


class Noisy(Dataset):
    """Its items show the workers' seeds, and its images are stacked straight into the slot."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        noise = (random.random(), np.random.rand(2))
        return {"index": index, "image": torch.rand(3, 128, 128), "noise": noise, "name": "a"}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info().id
        return (torch.rand(3) + worker for _ in range(5 + 4 * worker))


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch | {"index": batch["index"] * 2}


def brighten(samples):
    batch = default_collate(samples)
    batch["image"] += 1
    return batch


def epochs(loader, count=2):
    torch.manual_seed(0)
    return [list(loader) for _ in range(count)]


def assert_equals_plain(make_loader, device, **options):
    torch.manual_seed(0)  # torchdata's sampler draws its seed when the loader is made.
    expected = by_to(epochs(make_loader()), device)
    torch.manual_seed(0)
    prefetcher = Prefetcher(make_loader(), device, **options)
    assert_same(epochs(prefetcher), expected)
    return prefetcher.stats()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": None},
        {"persistent_workers": True},
        {"collate_fn": brighten},
        {"collate_fn": as_is},
        {"multiprocessing_context": "spawn", "persistent_workers": True},
        {"multiprocessing_context": "forkserver", "persistent_workers": True},
        {"pin_memory": torch.cuda.is_available()},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_batches_order_and_seeds_equal_the_plain_loaders(device, options):
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2} | options
    stats = assert_equals_plain(lambda: DataLoader(Noisy(), **options), device)
    assert stats.worker_batches == stats.batches
    assert (stats.pinned_slot_bytes > 0) == (device.type == "cuda")


@pytest.mark.parametrize("batch_size", [None, 2])
def test_an_iterable_dataset_with_uneven_workers(device, batch_size):
    stats = assert_equals_plain(lambda: DataLoader(Stream(), batch_size, num_workers=2), device)
    assert stats.worker_batches == stats.batches


def test_a_subclass_that_reads_its_batches_sees_ordinary_ones(device):
    stats = assert_equals_plain(lambda: Doubling(Noisy(), 4, num_workers=2), device)
    assert stats.slot_bytes > 0


def test_a_stateful_loaders_workers_pack(device):
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    stats = assert_equals_plain(lambda: cls(Noisy(), 4, shuffle=True, num_workers=2), device)
    assert stats.worker_batches == stats.batches


def test_packing_can_be_turned_off(device):
    stats = assert_equals_plain(
        lambda: DataLoader(Noisy(), 4, num_workers=1), device, pack_in_workers=False
    )
    assert (stats.worker_batches, stats.slot_bytes) == (0, 0)


def test_an_excluded_stack_still_gets_its_values(device):
    expected = epochs(DataLoader(Noisy(), 4, num_workers=1), 1)[0]
    loader = DataLoader(Noisy(), 4, num_workers=1)
    results = epochs(Prefetcher(loader, device, exclude=["image"]), 1)[0]
    assert_same([batch["image"] for batch in results], [batch["image"] for batch in expected])


def test_a_collate_error_is_the_plain_loaders():
    loader = DataLoader([torch.ones(MIB), torch.ones(MIB + 1)], 2, num_workers=1)
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(Prefetcher(loader, "cpu"))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_loader_still_works_unwrapped(device, persistent):
    source = [{"x": torch.rand(5), "array": np.arange(3)} for _ in range(6)]
    pins = torch.cuda.is_available()
    loader = worker_loader(source, 2, persistent_workers=persistent, pin_memory=pins)
    for _ in Prefetcher(loader, device):
        break
    assert (loader.collate_fn, loader.pin_memory) == (as_is, pins)
    results = list(loader)
    assert_same(results, source)
    assert results[0]["x"].is_pinned() == pins
    assert_same(list(Prefetcher(loader, device)), by_to(source, device))


def test_kept_batches_are_never_overwritten_as_batches_grow(device):
    source = [[torch.rand(size), torch.rand(7)] for size in range(1, 2 * MIB, 40_000)]
    prefetcher = Prefetcher(worker_loader(source, 2), device)
    assert_same(list(prefetcher), by_to(source, device))
    assert prefetcher.stats().slot_bytes < 12 * 1.25 * 8 * MIB


@pytest.mark.parametrize("persistent", [False, True])
def test_slots_are_reused_across_epochs_and_breaks(device, persistent):
    loader = worker_loader([torch.rand(MIB // 4)] * 20, 2, persistent_workers=persistent)
    prefetcher = Prefetcher(loader, device)
    for epoch in range(20):
        assert len(list(itertools.islice(prefetcher, 1 + epoch))) == 1 + epoch
    assert prefetcher.stats().slot_bytes < 12 * 1.2 * MIB


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_packed_collate_gives_ordinary_cpu_batches(context):
    options = {"num_workers": 1, "multiprocessing_context": context}
    expected = epochs(DataLoader(Noisy(), 4, num_workers=1), 1)
    results = epochs(DataLoader(Noisy(), 4, collate_fn=packed_collate(), **options), 1)
    assert_same(results, expected)
    assert expected[0][0]["index"].is_shared()
    assert not results[0][0]["index"].is_shared()


def test_packed_collate_is_a_plain_function_to_any_other_caller():
    inner = packed_collate()
    loader = DataLoader([1, 2], 2, num_workers=1, collate_fn=lambda samples: inner(samples) + 1)
    assert [batch.tolist() for batch in loader] == [[2, 3]]
    assert inner([1, 2]).tolist() == [1, 2]
    both = DataLoader([1, 2], 2, num_workers=1, collate_fn=inner)
    assert [batch.tolist() for batch in Prefetcher(both, "cpu")] == [[1, 2]]


def test_without_memory_for_slots_batches_are_right_with_one_warning(device):
    script = """
        import resource
        torch.ones(1, device=device)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        source = [[torch.rand(100_000) for _ in range(4)] for _ in range(6)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            assert_same(list(Prefetcher(worker_loader(source), device)), by_to(source, device))
        assert [w.category for w in caught] == [RuntimeWarning]
    """
    run_script(script, device)


@pytest.mark.gpu
def test_slots_that_cannot_be_locked_are_staged_with_one_warning(monkeypatch):
    def refuse(slot, spec):
        raise RuntimeError("CUDA failed to page-lock memory")

    monkeypatch.setattr("mtc_loader._C.Slot.pin", refuse)
    source = [[torch.rand(MIB), torch.rand(3)] for _ in range(6)]
    with pytest.warns(RuntimeWarning, match="one more copy") as caught:
        assert_same(list(Prefetcher(worker_loader(source), "cuda")), by_to(source, "cuda"))
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1


def test_16_workers_with_500_tensors_a_batch_need_few_descriptors(device):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        samples = [[torch.full((2,), float(k))] * 500 for k in range(400)]
        labels, counts = [], []
        for batch in Prefetcher(DataLoader(samples, 2, num_workers=16), device):
            labels.append(batch[0])
            counts.append(len(os.listdir("/proc/self/fd")))
        assert [label[0, 0].item() for label in labels] == list(range(0, 400, 2))
        assert len(set(counts[50:-10])) == 1, counts
    """
    run_script(script, device)


def test_a_write_to_packed_collate_reaches_the_collate_object():
    class Mixup:
        enabled = True

        def __call__(self, samples):
            return torch.tensor(self.enabled)

    loader = DataLoader(range(2), num_workers=1, collate_fn=packed_collate(Mixup()))
    assert all(loader)
    loader.collate_fn.enabled = False
    assert not any(loader)
    assert not any(Prefetcher(loader, "cpu"))
    del loader.collate_fn.enabled
    assert loader.collate_fn.enabled


def test_a_dataset_may_call_its_loaders_own_packed_collate():
    collate = packed_collate()

    class Pairs:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return collate([torch.full((MIB,), index)] * 2).add_(1)

    loader = DataLoader(Pairs(), num_workers=1, collate_fn=collate)
    for batches in (loader, Prefetcher(loader, "cpu")):
        assert [batch.unique().tolist() for batch in batches] == [[1], [2]]


def test_packed_collate_packs_for_a_stateful_loader():
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    (batch,) = cls([1, 2], 2, num_workers=1, collate_fn=packed_collate())
    assert (batch.tolist(), batch.is_shared()) == ([1, 2], False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("threads", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_monais_loader_whose_workers_may_be_threads(device, threads, packed):
    cls = library("monai.data").ThreadDataLoader
    options = {"collate_fn": packed_collate()} if packed else {}
    samples = [{"x": torch.full((2,), index)} for index in range(3)]
    prefetcher = Prefetcher(
        cls(samples, num_workers=1, use_thread_workers=threads, **options), device
    )
    assert_same(list(prefetcher), [{"x": sample["x"][None].to(device)} for sample in samples])
    assert (prefetcher.stats().slot_bytes > 0) != threads
    assert "not uploaded from the workers' memory" in str(prefetcher.stats())


def test_persistent_workers_outlive_the_prefetcher_that_started_them():
    loader = worker_loader(numbered(3), persistent_workers=True)
    assert numbers(Prefetcher(loader, "cpu")) == [0, 1, 2]
    gc.collect()
    assert numbers(loader) == [0, 1, 2]
    assert loader.multiprocessing_context is None


@dataclasses.dataclass
class Revived:
    value: torch.Tensor

    def __setstate__(self, state):
        self.value = state["value"] + 1


def test_a_record_that_changes_as_it_is_unpickled_arrives_changed():
    loader = worker_loader([Revived(torch.zeros(2))] * 3)
    values = [batch.value for batch in Prefetcher(loader, "cpu")]
    assert_same(values, [torch.ones(2)] * 3)


def test_threads_that_ask_for_the_state_leave_the_loader_as_it_was():
    class Meeting(DataLoader):
        def state_dict(self):
            if not first_is_in.is_set():
                first_is_in.set()
                second_is_in.wait()
            else:
                second_is_in.set()
                first.join()

    first_is_in, second_is_in = threading.Event(), threading.Event()
    prefetcher = Prefetcher(loader := Meeting(range(4), num_workers=1), "cpu")
    (first := threading.Thread(target=prefetcher.state_dict)).start()
    first_is_in.wait()
    prefetcher.state_dict()
    assert loader.multiprocessing_context is None
