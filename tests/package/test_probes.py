"""A private name that is there, but is not what we know, takes the plain route."""

import itertools
import threading

import pytest
import torch
from support import assert_same, library
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, dataloader

from mtc_loader import Prefetcher, _compat

TABLE = TensorDataset(torch.arange(8))


def test_a_registry_of_containers_that_lacks_a_part_is_not_used(take_away):
    take_away("SUPPORTED_NODES")
    assert _compat.tensors.pytree() is None


def test_tensors_are_written_one_by_one_without_the_function_for_many(take_away):
    take_away("_foreach_copy_")
    assert_same(_compat.tensors.copy_each([torch.zeros(2)], [torch.ones(2)]), [torch.ones(2)])


def test_the_benchmarks_buffer_is_shared():
    assert _compat.tensors.shared_bytes(5).is_shared()


@pytest.mark.parametrize(
    ("loop", "count", "is_known"),
    [
        (lambda data_queue, collate_fn: None, 2, True),
        (lambda data_queue, collate_fn: None, 3, False),
        (lambda data_queue, collator: None, 2, False),
    ],
)
def test_a_worker_loop_with_other_arguments_is_unknown(monkeypatch, loop, count, is_known):
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_loop", loop)
    assert (_compat.dataloader.worker_arguments(loop, (0,) * count) is not None) == is_known


@pytest.mark.parametrize(
    ("loop", "count", "is_known"),
    [(lambda udf: None, 1, True), (lambda udf: None, 2, False), (lambda fn: None, 1, False)],
)
def test_a_mappers_loop_with_other_arguments_is_unknown(monkeypatch, loop, count, is_known):
    monkeypatch.setattr(library("torchdata.nodes._apply_udf"), "_apply_udf", loop)
    assert (_compat.nodes.mapper_arguments(loop, (0,) * count) is not None) == is_known
    assert _compat.nodes.mapper_arguments(print, (0,) * count) is None


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_of_the_loaders_iterator_sees_ordinary_batches(workers):
    bases = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter

    class Negating(bases[workers]):
        def __next__(self):
            return -super().__next__()[0]

    loader = DataLoader(TABLE, 2, num_workers=workers)
    loader._get_iterator = lambda: Negating(loader)
    assert_same(list(Prefetcher(loader, "cpu")), list(loader))


def test_workers_that_are_threads_do_not_count_as_processes(monkeypatch):
    iterator = iter(DataLoader(TABLE, num_workers=1))
    assert _compat.dataloader.workers_are_processes(iterator)
    monkeypatch.setattr(iterator, "_workers", [threading.Thread()])
    assert not _compat.dataloader.workers_are_processes(iterator)


def test_a_subclass_of_the_fetcher_is_not_passed_by():
    iterator = iter(DataLoader(TABLE, 2))

    class Fetcher(type(iterator._dataset_fetcher)):
        def fetch(self, indices):
            return indices

    iterator._dataset_fetcher.__class__ = Fetcher
    assert _compat.dataloader.fetching_of(iterator) is None


def test_a_stateful_loaders_iterator_is_not_passed_by():
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader
    assert _compat.dataloader.index_reader(iter(cls(TABLE, 2))) is None


def test_a_subclass_of_the_batch_sampler_makes_its_own_batches():
    class Reversing(BatchSampler):
        def __iter__(self):
            for batch in super().__iter__():
                yield batch[::-1]

    def epoch(wrap):
        torch.manual_seed(0)
        sampler = Reversing(RandomSampler(TABLE), 4, False)
        return list(wrap(DataLoader(TABLE, batch_sampler=sampler)))

    assert_same(epoch(lambda loader: Prefetcher(loader, "cpu")), epoch(lambda loader: loader))


@pytest.mark.parametrize("change", ["begun", "replaced"])
def test_indices_that_are_not_the_fresh_ones_of_the_sampler_are_kept(change):
    loader = DataLoader(TABLE, 2)
    iterator = iter(loader)
    if change == "begun":
        next(iterator)
    else:
        iterator._sampler_iter = (
            batch for batch in itertools.islice(loader.batch_sampler, 1, None)
        )
    loader._get_iterator = lambda: iterator
    assert [batch.tolist() for (batch,) in Prefetcher(loader, "cpu")] == [[2, 3], [4, 5], [6, 7]]


def test_a_shuffled_table_is_shuffled_once_an_epoch(monkeypatch):
    list(Prefetcher(DataLoader(TABLE, 2, shuffle=True), "cpu"))  # The first also runs the trials.
    shuffles, randperm = [], torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda *a, **k: shuffles.append(1) or randperm(*a, **k))
    list(Prefetcher(DataLoader(TABLE, 2, shuffle=True), "cpu"))
    assert len(shuffles) == 1


@pytest.mark.parametrize("obstacle", [None, "no function", "workers", "it does not pin"])
def test_pinning_is_taken_over_only_where_we_can_pin_in_its_place(take_away, obstacle):
    iterator = iter(DataLoader(TABLE, num_workers=int(obstacle == "workers")))
    pinned = iterator._pin_memory = obstacle != "it does not pin"
    if obstacle == "no function":
        take_away("pin_memory")
    taken = _compat.dataloader.take_over_pinning(iterator) is not None
    assert (taken, iterator._pin_memory) == (obstacle is None, pinned and not taken)


def test_a_sparse_tensor_without_its_private_methods_has_no_parts(take_away):
    take_away("_values")
    assert _compat.tensors.coo_parts(torch.eye(2).to_sparse()) is None
