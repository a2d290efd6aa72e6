"""A shuffled table's rows come from the sampler's tensor, in the order of the plain loader."""

import itertools
import sys
import types

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import assert_same, by_to
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Subset, TensorDataset

from mtc_loader import Prefetcher
from mtc_loader._prefetch import shuffles
from mtc_loader._prefetch.shuffles import Shuffle

MOVES = st.lists(st.sampled_from(["take", "take", "take", "next", "drop_last", 2, 3]), max_size=30)


@given(
    rows=st.integers(1, 30),
    samples=st.none() | st.integers(1, 70),
    drop_last=st.booleans(),
    is_private=st.booleans(),
    moves=MOVES,
)
@example(rows=30, samples=None, drop_last=False, is_private=True, moves=["next", 2, "take"])
@example(rows=7, samples=21, drop_last=False, is_private=True, moves=["take"] * 6)
def test_any_mix_of_takes_and_new_settings_gives_the_plain_batches(
    rows, samples, drop_last, is_private, moves
):
    def epoch(begin):
        torch.manual_seed(0)
        generator = None if is_private else torch.Generator().manual_seed(1)
        sampler = RandomSampler(range(rows), num_samples=samples, generator=generator)
        batcher = BatchSampler(sampler, 3, drop_last)
        (batches, take), seen = begin(batcher), []
        for move in moves:
            if move == "drop_last":
                batcher.drop_last = not batcher.drop_last
            elif move in (2, 3):
                batcher.batch_size = move
            else:
                run = take() if move == "take" else None
                seen.append(next(batches, None) if run is None else run.tolist())
        return [*seen, *batches], torch.rand(1).item(), torch.rand(1, generator=generator).item()

    def ours(batcher):
        shuffle = Shuffle(batcher)
        return shuffle.batches(), shuffle.take

    assert epoch(ours) == epoch(lambda batcher: (iter(batcher), lambda: None))


def test_only_the_first_batch_and_a_short_last_one_are_lists():
    shuffle = Shuffle(BatchSampler(RandomSampler(range(22)), 4, False))
    batches = shuffle.batches()
    assert len(next(batches)) == 4
    assert [len(run) for run in iter(shuffle.take, None)] == [4] * 4
    assert [len(batch) for batch in batches] == [2]


def test_a_random_sampler_that_yields_row_by_row_loses_none(monkeypatch):
    monkeypatch.setattr(RandomSampler, "__iter__", lambda _: (row for row in (2, 0, 1)))
    shuffle = Shuffle(BatchSampler(RandomSampler(range(3)), 2, False))
    assert list(shuffle.batches()) == [[2, 0], [1]]


@pytest.mark.parametrize("is_private", [True, False])
def test_a_random_sampler_is_resumed_only_for_a_draw_that_shows(monkeypatch, is_private):
    draws, randperm = [], torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda *a, **k: draws.append(1) or randperm(*a, **k))
    sampler = RandomSampler(range(50), generator=None if is_private else torch.Generator())
    assert len(list(Shuffle(BatchSampler(sampler, 5, False)).batches())) == 10
    assert len(draws) == (1 if is_private else 2)


ROWS = TensorDataset(torch.arange(90), torch.rand(90, 4))
DATASETS = {
    "table": ROWS,
    "list": Subset(ROWS, list(range(89, 3, -1))),
    "int32": Subset(ROWS, torch.arange(89, 3, -1).int().numpy()),
    "nested": Subset(Subset(ROWS, torch.arange(89, 0, -1)), torch.arange(2, 80)),
    "negative": Subset(ROWS, torch.arange(-40, 40)),
}


@pytest.mark.parametrize("case", DATASETS)
def test_a_long_epoch_equals_the_plain_one(device, case):
    loader = DataLoader(DATASETS[case], 4, shuffle=True)
    torch.manual_seed(0)
    expected = by_to(list(loader), device)
    torch.manual_seed(0)
    assert_same(list(Prefetcher(loader, device)), expected)


def test_an_iterator_whose_indices_are_watched_shows_them_all(device, monkeypatch):
    loader, seen = DataLoader(ROWS, 4, shuffle=True), []
    cls = type(iter(loader))
    theirs = cls._next_index
    monkeypatch.setattr(cls, "_next_index", lambda self: seen.append(theirs(self)) or seen[-1])
    assert [numbers.tolist() for numbers, _ in Prefetcher(loader, device)] == seen


def shuffled():
    torch.manual_seed(0)
    return DataLoader(TensorDataset(torch.arange(24.0)), 2, shuffle=True)


def weighted_sum(batches):
    return lambda weight: sum(k * weight * rows.sum() for k, (rows,) in enumerate(batches))


def test_a_shuffled_table_is_read_inside_a_gradient_transform():
    expected = torch.func.grad(weighted_sum(shuffled()))(torch.ones(()))
    ours = Prefetcher(shuffled(), "cpu")
    assert_same(torch.func.grad(weighted_sum(ours))(torch.ones(())), expected)


def test_a_shuffle_that_has_no_memory_raises_the_plain_error():
    for batches in (shuffled(), Prefetcher(shuffled(), "cpu")):
        with pytest.raises(RuntimeError):
            torch.func.functionalize(weighted_sum(batches))(torch.ones(()))


def test_an_iterator_that_was_reset_gives_no_rows_of_its_old_shuffle():
    def second_epoch(wrap):
        loader = shuffled()
        iterator = iter(loader)
        loader._get_iterator = lambda: iterator
        source = wrap(loader)
        first = iter(source)
        list(itertools.islice(first, 4))
        iterator._reset(loader)
        return [rows.tolist() for (rows,) in source]

    assert second_epoch(lambda loader: Prefetcher(loader, "cpu")) == second_epoch(lambda x: x)


def asks_for_the_length(self):
    rows = torch.randperm(len(self.data_source)).tolist()
    yield from rows[: min(len(rows), self.num_samples)]


def ignores_num_samples(self):
    yield from torch.randperm(len(self.data_source)).tolist()


def converts_each_row(self):
    yield from map(int, torch.randperm(len(self.data_source)).tolist())


def shuffles_in_chunks(self):
    for chunk in torch.randperm(len(self.data_source)).split(4):
        yield from chunk.tolist()


def counts_its_rows(self):
    for count, row in enumerate(torch.randperm(len(self.data_source)).tolist()):
        if count < self.num_samples:
            yield row


def draws_globally_as_it_ends(self):
    yield from torch.randperm(len(self.data_source)).tolist()[: self.num_samples]
    torch.rand(1)


@pytest.mark.parametrize(
    "method",
    [
        asks_for_the_length,
        ignores_num_samples,
        converts_each_row,
        shuffles_in_chunks,
        counts_its_rows,
        draws_globally_as_it_ends,
    ],
)
def test_a_torch_that_words_its_random_sampler_differently_gives_its_own_rows(monkeypatch, method):
    # With the globals of the sampler's module, the method is what another release would ship.
    shipped = types.FunctionType(method.__code__, vars(sys.modules[RandomSampler.__module__]))
    monkeypatch.setattr(RandomSampler, "__iter__", shipped)
    table = TensorDataset(torch.arange(20))

    def epoch(wrap):
        torch.manual_seed(0)
        loader = DataLoader(table, 4, sampler=RandomSampler(table, num_samples=12))
        return [*wrap(loader), torch.rand(1)]

    assert_same(epoch(lambda loader: Prefetcher(loader, "cpu")), epoch(lambda loader: loader))


def test_the_installed_sampler_passes_the_trials_which_draw_nothing(monkeypatch):
    monkeypatch.setattr(shuffles, "_AGREED", set())
    state = torch.get_rng_state()
    assert shuffles.agrees_with_torch()
    assert torch.equal(torch.get_rng_state(), state)
