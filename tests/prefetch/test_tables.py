"""A TensorDataset's rows are gathered by the engine, and equal what the loader would collate."""

import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, assert_same, by_to, library
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from mtc_loader import Prefetcher


@pytest.fixture
def fetches(monkeypatch):
    """Counts the batches that were collated row by row."""
    calls, stack = [], torch.stack
    monkeypatch.setattr(torch, "stack", lambda *a, **k: calls.append(1) or stack(*a, **k))
    return calls


def compare(device, dataset, fetches, cls=DataLoader, **options):
    """Returns whether the engine gathered every batch."""
    torch.manual_seed(0)
    plain = cls(dataset, **options)
    expected = [by_to(list(plain), device) for _ in range(2)], torch.rand(1)
    fetches.clear()
    torch.manual_seed(0)
    ours = Prefetcher(cls(dataset, **options), device)
    assert_same(([list(ours) for _ in range(2)], torch.rand(1)), expected)
    return not fetches


@st.composite
def tables(draw):
    shape = [13, *draw(st.lists(st.integers(0, 4), max_size=2))]
    dtype = draw(st.sampled_from([torch.bool, torch.int16, torch.float32, torch.complex128]))
    order = draw(st.permutations(range(len(shape))))
    step = draw(st.integers(1, 2))
    table = torch.randint(100, [step * shape[dim] for dim in order]).to(dtype)
    return table[(slice(None, None, step),) * len(shape)].permute(*np.argsort(order))


@settings(max_examples=40)
@given(columns=st.lists(tables(), min_size=1, max_size=3), size=st.integers(1, 14))
def test_tables_of_any_strides_are_gathered(device, fetches, columns, size):
    assert compare(device, TensorDataset(*columns), fetches, batch_size=size, shuffle=True)


def test_rows_that_span_parts_and_slices_are_gathered(device, fetches):
    wide = torch.rand(9, 3, 5, MIB // 30 + 1)
    dataset = TensorDataset(wide, wide[:, :, 0, ::2], torch.arange(9))
    pins = torch.cuda.is_available() and device.type == "cuda"
    assert compare(device, dataset, fetches, batch_size=5, shuffle=True, pin_memory=pins)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_many_rows_that_threads_share_are_those_of_their_pull(device, dtype):
    columns = [torch.rand(3000, 8), torch.rand(3000, 5)[:, ::2], torch.rand(3000).double()]
    draws, expected = [torch.randint(3000, (2500 + k,)) for k in range(9)], []

    def indices():
        for rows in draws:
            expected.append([column.add_(1)[rows].to(device, dtype) for column in columns])
            yield rows.tolist()

    loader = DataLoader(TensorDataset(*columns), batch_sampler=indices())
    assert_same(list(Prefetcher(loader, device, dtype=dtype)), expected)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_subsets_are_gathered(device, fetches, kind):
    dataset = Subset(Subset(TensorDataset(torch.rand(20, 3)), range(2, 20)), kind([5, 0, 9, 9, 2]))
    assert compare(device, dataset, fetches, batch_size=2, shuffle=True, drop_last=True)


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_subsets_list_is_gathered_for_a_sampler_over_an_array(device, fetches, arange):
    dataset = Subset(TensorDataset(torch.rand(8, 3)), [7, 5, 3, 1])
    assert compare(device, dataset, fetches, batch_size=2, sampler=SubsetRandomSampler(arange(4)))


class Doubling(TensorDataset):
    def __getitem__(self, index):
        return (2 * self.tensors[0][index],)


ROWS = torch.rand(6, 3)
IMAGES = torch.rand(6, 4, 4, 2).permute(0, 3, 1, 2)
WHOLE = Subset(TensorDataset(ROWS), range(6))
UNUSUAL = {
    "subclass": (Doubling(ROWS), {"batch_size": 2}),
    "collate": (
        TensorDataset(ROWS),
        {"batch_size": 2, "collate_fn": lambda s: default_collate(s[::-1])},
    ),
    "channels last": (TensorDataset(IMAGES), {"batch_size": 2}),
    "one channel": (TensorDataset(torch.rand(6, 4, 4, 1).permute(0, 3, 1, 2)), {"batch_size": 2}),
    "conjugate": (TensorDataset(ROWS.cfloat().conj()), {"batch_size": 2}),
    "gradient": (TensorDataset(ROWS.clone().requires_grad_()), {"batch_size": 2}),
    "negative": (TensorDataset(ROWS), {"batch_sampler": [[-1, 0]]}),
    "tuples": (TensorDataset(ROWS), {"batch_sampler": [(1, 0)]}),
    "bools": (TensorDataset(ROWS), {"batch_sampler": [[True, True]]}),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_anything_unusual_is_collated_as_ever(device, fetches, case):
    dataset, options = UNUSUAL[case]
    assert not compare(device, dataset, fetches, **options)


def test_a_row_that_does_not_exist_raises_the_plain_error_in_its_place(device):
    batches = iter(
        Prefetcher(DataLoader(TensorDataset(ROWS), batch_sampler=[[0], [6], [1]]), device)
    )
    next(batches)
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        next(batches)
    assert_same(next(batches), [ROWS[1:2].to(device)])


@pytest.mark.parametrize(
    ("chosen", "rows"), [([4, -2, 1], [0, 1]), ([4, np.int64(2)], [0, 1]), ([4, 2, 1], [0, -2])]
)
def test_unusual_numbers_in_or_for_a_subsets_list_find_their_rows(device, fetches, chosen, rows):
    assert compare(device, Subset(WHOLE, chosen), fetches, batch_sampler=[rows])


def test_a_row_past_the_end_of_a_subsets_list_raises_the_plain_error(device):
    with pytest.raises(IndexError, match="list index out of range"):
        list(Prefetcher(DataLoader(Subset(WHOLE, [0, 1]), batch_sampler=[[0, 2]]), device))


def test_a_number_too_large_for_a_subsets_array_raises_the_plain_error(device):
    loader = DataLoader(Subset(TensorDataset(ROWS), np.arange(6)), sampler=[2**64 - 1])
    with pytest.raises((OverflowError, IndexError)) as plain:
        list(loader)
    with pytest.raises(plain.type):
        list(Prefetcher(loader, device))


@pytest.mark.parametrize("depth", [None, 2])
def test_a_batch_has_the_rows_of_the_moment_of_its_pull(device, depth):
    table = torch.zeros(8, MIB)
    batches = iter(Prefetcher(DataLoader(TensorDataset(table), 4), device, depth=depth))
    next(batches)
    table.fill_(1)
    assert next(batches)[0].unique().tolist() == [1 if depth is None else 0]


def test_a_stateful_loader_is_gathered_and_resumes(device, fetches):
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader
    dataset = TensorDataset(torch.arange(12))
    assert compare(device, dataset, fetches, cls, batch_size=2, shuffle=True)
    first, plain = Prefetcher(cls(dataset, 2, shuffle=True), device), cls(dataset, 2, shuffle=True)
    batches = iter(first)
    list(itertools.islice(batches, 2))
    plain.load_state_dict(first.state_dict())
    assert_same(by_to(list(plain), device), list(batches))


@pytest.mark.parametrize("stop", range(1, 6))
def test_a_loop_that_continues_loses_no_rows_wherever_it_broke(device, stop):
    loader = DataLoader(TensorDataset(torch.arange(20)), 2)
    with Prefetcher(loader, device, continues=True) as ours:
        seen = [*itertools.islice(ours, stop), *ours]
    assert_same(seen, by_to(list(loader), device))


@pytest.mark.parametrize("options", [{}, {"replacement": True}, {"num_samples": 17}])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_random_sampler_draws_the_same_rows(device, fetches, options, drop_last):
    dataset = TensorDataset(torch.arange(7))
    sampler = RandomSampler(dataset, **options)
    assert compare(device, dataset, fetches, batch_size=3, sampler=sampler, drop_last=drop_last)


def test_a_table_that_grows_during_an_epoch_gets_the_plain_loaders_rows():
    def epoch(wrap):
        torch.manual_seed(0)
        dataset = TensorDataset(torch.arange(20))
        batches = iter(wrap(DataLoader(dataset, 2, shuffle=True)))
        first = next(batches)
        dataset.tensors = (torch.arange(23),)
        return [first, *batches]

    assert_same(epoch(lambda loader: Prefetcher(loader, "cpu")), epoch(lambda loader: loader))


@pytest.mark.parametrize(
    "other",
    [
        lambda dataset: DataLoader(Subset(dataset, [5, 4, 3]), 2),
        lambda dataset: DataLoader(dataset, 2, collate_fn=lambda rows: default_collate(rows[::-1])),
        lambda dataset: DataLoader(dataset, None, sampler=[[1, 0]], collate_fn=default_collate),
    ],
)
def test_a_subclass_may_hand_out_another_loaders_iterator(device, fetches, other):
    class Delegating(DataLoader):
        def __iter__(self):
            return iter(other(self.dataset))

    compare(device, TensorDataset(ROWS), fetches, Delegating, batch_size=2)


def test_a_new_batch_size_applies_to_the_rows_that_were_not_read_yet():
    loader = DataLoader(TensorDataset(torch.arange(400)), 2, shuffle=True)
    batches = iter(Prefetcher(loader, "cpu"))
    rows = next(batches)
    loader.batch_sampler.batch_size = 16
    rows += [batch[0] for batch in batches]
    assert max(map(len, rows)) == 16
    assert sorted(torch.cat(rows).tolist()) == list(range(400))


def test_a_patched_dataset_class_is_collated_as_ever(device, fetches, monkeypatch):
    disguised = functools.wraps(TensorDataset.__getitem__)(lambda self, index: (-ROWS[index],))
    monkeypatch.setattr(TensorDataset, "__getitem__", disguised)
    assert not compare(device, TensorDataset(ROWS), fetches, batch_size=2)


def test_a_patched_fetcher_class_is_not_passed_by(device, fetches, monkeypatch):
    cls = type(iter(DataLoader(ROWS))._dataset_fetcher)
    theirs = cls.fetch
    monkeypatch.setattr(cls, "fetch", lambda self, indices: [-theirs(self, indices)[0]])
    assert not compare(device, TensorDataset(ROWS), fetches, batch_size=2)


@pytest.mark.parametrize("name", ["__next__", "_next_data", "instance"])
def test_a_hook_on_the_iterator_sees_every_batch_as_tensors(device, monkeypatch, name):
    loader, seen = DataLoader(TensorDataset(ROWS), 2), []
    iterator = iter(loader)
    loader._get_iterator = lambda: iterator
    owner, name = (iterator, "_next_data") if name == "instance" else (type(iterator), name)
    theirs = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *self: seen.append(theirs(*self)) or seen[-1])
    assert len(list(Prefetcher(loader, device))) == 3
    assert_same(seen, [[rows] for rows in ROWS.split(2)])


def test_a_table_that_was_given_a_state_has_it_kept_for_each_batch(device):
    drawn = []
    sampler = (drawn.append(row) or row for row in range(40))
    loader = DataLoader(TensorDataset(torch.arange(40)), sampler=sampler)
    loader.state_dict = lambda: {"rows": len(drawn)}
    prefetcher = Prefetcher(loader, device, depth=2)
    assert [prefetcher.state_dict()["rows"] for _ in prefetcher] == list(range(1, 41))


class Proxy:
    """Like wrapt's wrappers, it has every attribute of the method that it stands for."""

    def __init__(self, method):
        self.method = method

    def __getattr__(self, name):
        return getattr(self.method, name)

    def __get__(self, instance, cls):
        return self if instance is None else lambda index: (-self.method(instance, index)[0],)


def test_a_method_behind_a_proxy_is_not_passed_by(device, fetches, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", Proxy(TensorDataset.__getitem__))
    assert not compare(device, TensorDataset(ROWS), fetches, batch_size=2)


def test_whoever_else_reads_the_loaders_iterator_gets_tensors(device):
    loader = DataLoader(TensorDataset(ROWS), 2)
    iterator = iter(loader)
    loader._get_iterator = lambda: iterator
    with Prefetcher(loader, device) as prefetcher:
        _held = iter(prefetcher)
        assert_same(next(iterator), [ROWS[:2]])


def test_a_subclass_of_the_random_sampler_is_read_as_any_sampler(device, fetches):
    class Sorted(RandomSampler):
        def __iter__(self):
            return iter(sorted(super().__iter__()))

    assert compare(device, TensorDataset(ROWS), fetches, batch_size=2, sampler=Sorted(ROWS))
