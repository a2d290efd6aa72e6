"""Beside a short step, most pulls run none of the reader's Python, or are left to the consumer."""

import collections
import itertools
import threading
import time
import weakref

import pytest
import torch
from support import MIB, assert_same, by_to, readers
from torch.utils.data import DataLoader, Subset, TensorDataset

from mtc_loader import Prefetcher
from mtc_loader._extension import _C
from mtc_loader._prefetch.feed import Feed


@pytest.fixture(autouse=True)
def no_thread_for_lists(monkeypatch):
    monkeypatch.setattr("mtc_loader._prefetch.readers._WAKING_SECONDS", 3600)


@pytest.fixture
def pulls(monkeypatch, device):
    """The entries that the reader's Python has pulled."""
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("beside a GPU, batches for the CPU take the reader's Python")
    entries, pull = [], Feed.pull
    monkeypatch.setattr(Feed, "pull", lambda feed: entries.append(pull(feed)) or entries[-1])
    return entries


def small_batches():
    return [torch.tensor([number]) for number in range(40)]


def table(cls=DataLoader, **options):
    return cls(TensorDataset(torch.arange(80)), 2, shuffle=True, **options)


class Loader(DataLoader):
    pass


@pytest.mark.parametrize(
    ("make", "is_tapped"),
    [
        (small_batches, True),
        (table, True),
        (lambda: table(Loader), False),
        (lambda: table(generator=torch.Generator()), False),
    ],
)
def test_lists_and_plain_tables_are_pulled_in_cpp(device, pulls, make, is_tapped):
    torch.manual_seed(0)
    expected = by_to(list(make()), device)
    torch.manual_seed(0)
    prefetcher = Prefetcher(make(), device)
    assert_same(list(prefetcher), expected)
    assert (len(pulls) < 8) == is_tapped
    assert prefetcher.stats().batches == 40


@pytest.mark.parametrize(("width", "is_tapped"), [(MIB // 8 + 3, True), (MIB // 2, False)])
def test_rows_of_a_few_mib_are_pulled_in_cpp_and_whole(device, pulls, width, is_tapped):
    values = torch.zeros(3, width)

    def batches():
        for number in range(40):
            values.fill_(number)
            yield [2, 0, 1]

    loader = DataLoader(TensorDataset(values), batch_sampler=batches())
    received = [batch.unique().tolist() for (batch,) in Prefetcher(loader, device)]
    assert received == [[number] for number in range(40)]
    assert (len(pulls) < 8) == is_tapped


def test_a_list_is_pulled_in_cpp_once_the_readers_copies_have_ended(device, pulls):
    source = [torch.full((MIB // 4 + 3,), float(number)) for number in range(40)]
    source[3:] = small_batches()[3:] if device.type == "cpu" else source[3:]
    batches, seen = iter(Prefetcher(source, device)), []
    for batch in batches:
        seen.append(batch.cpu())
        time.sleep(0.1 * (len(seen) == 3))
    assert_same(seen, source)
    assert len(pulls) < 7, "a second round of three ran the reader's Python"


def test_a_patched_iterator_class_is_not_passed_by(device, pulls, monkeypatch):
    cls = type(iter(table()))
    theirs = cls.__next__
    monkeypatch.setattr(cls, "__next__", lambda self: theirs(self) and "patched")
    assert list(Prefetcher(table(), device)) == ["patched"] * 40


@pytest.mark.parametrize("owner", [type, lambda iterator: iterator], ids=["class", "instance"])
def test_an_iterators_patched_fetching_is_not_passed_by(device, pulls, monkeypatch, owner):
    loader = table()
    iterator = iter(loader)
    theirs = iterator._next_data
    monkeypatch.setattr(owner(iterator), "_next_data", lambda *_: theirs() and "patched")
    loader._get_iterator = lambda: iterator
    assert list(Prefetcher(loader, device)) == ["patched"] * 40


class Unmovable:
    def __init__(self):
        self.calls = []

    def to(self, *_, **__):
        self.calls.append(1)
        raise KeyError("stuck")


@pytest.mark.parametrize("place", range(9, 12))
def test_unusual_batches_among_small_ones_arrive_in_their_places(device, pulls, place):
    source, unmovable = small_batches(), Unmovable()
    source[place], source[20 + place] = unmovable, torch.rand(MIB)
    batches = iter(Prefetcher(source, device))
    assert_same(list(itertools.islice(batches, place)), by_to(source[:place], device))
    with pytest.raises(Exception, match="stuck"):
        next(batches)
    assert_same(list(batches), by_to(source[place + 1 :], device))
    assert unmovable.calls == [1]
    assert len(pulls) < 25


def test_a_list_keeps_the_mode_in_which_its_loop_began(device, pulls):
    batches = iter(Prefetcher(small_batches(), device))
    list(itertools.islice(batches, 10))
    assert len(pulls) < 8
    with torch.inference_mode():
        assert not any(batch.is_inference() for batch in batches)


def many_tensors(index):
    return {"index": index, "tensors": [torch.full((3,), index + k) for k in range(300)]}


@pytest.mark.parametrize("inference", [False, True])
def test_the_consumer_copies_for_itself_where_its_step_is_short(device, monkeypatch, inference):
    late, post = [], Feed.post
    monkeypatch.setattr(
        Feed, "post", lambda feed, entry: late.append(entry.copy is None) or post(feed, entry)
    )
    loader = DataLoader(range(10**6), None, num_workers=1, collate_fn=many_tensors)
    with Prefetcher(loader, device) as prefetcher:
        with torch.inference_mode(inference):
            batches = iter(prefetcher)
        seen = []
        while sum(late) < 10:
            assert len(seen) < 3000, "they never took turns"
            seen.append(next(batches))
    assert {batch["tensors"][0].is_inference() for batch in seen} == {inference}
    for index in range(len(seen))[-15:]:
        assert_same(seen[index], by_to(many_tensors(index), device))
    assert [batch["index"] for batch in seen] == list(range(len(seen)))


def test_the_reader_copies_until_they_take_turns(device, monkeypatch):
    late, post = [], Feed.post
    monkeypatch.setattr(
        Feed, "post", lambda feed, entry: late.append(entry.copy is None) or post(feed, entry)
    )
    list(Prefetcher(DataLoader(range(4), 1, num_workers=1), device))
    assert late == [False] * 4


class Witness:
    def to(self, *_, **__):
        return threading.get_ident()


def test_a_leafs_own_code_stays_on_the_readers_thread_while_they_take_turns(device, monkeypatch):
    monkeypatch.setattr(_C.Mailbox, "takes_turns", True)
    loader = DataLoader(range(4), num_workers=1, collate_fn=lambda _: [torch.ones(1), Witness()])
    on_ours = [thread != threading.get_ident() for _, thread in Prefetcher(loader, device)]
    assert on_ours == [True] * 4


Point = collections.namedtuple("Point", "x")


@pytest.mark.parametrize(
    ("beside", "is_late"), [(Point(1), True), (Point, False), ({int: 1}, False)]
)
def test_only_a_copy_that_runs_no_python_is_left_to_the_consumer(monkeypatch, beside, is_late):
    late, post = [], Feed.post
    monkeypatch.setattr(_C.Mailbox, "takes_turns", True)
    monkeypatch.setattr(
        Feed, "post", lambda feed, entry: late.append(entry.copy is None) or post(feed, entry)
    )
    loader = DataLoader(range(2), num_workers=1, collate_fn=lambda _: [torch.ones(1), beside])
    assert [other for _, other in Prefetcher(loader, "cpu")] == [beside] * 2
    assert late == [is_late] * 2


def test_beside_a_gpu_each_copy_for_the_cpu_asks_whether_it_is_in_use(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("mtc_loader._prefetch.feed.cuda_is_usable", lambda _: bool(asked.append(1)))
    assert len(list(Prefetcher(small_batches(), "cpu"))) == len(asked) == 40


def test_a_table_that_was_given_a_state_has_it_kept_for_each_batch(device):
    drawn = []
    sampler = (drawn.append(row) or row for row in range(40))
    loader = DataLoader(TensorDataset(torch.arange(40)), sampler=sampler)
    loader.state_dict = lambda: {"rows": len(drawn)}
    prefetcher = Prefetcher(loader, device)
    assert [prefetcher.state_dict()["rows"] for _ in prefetcher] == list(range(1, 41))


def test_closing_frees_the_iterator_that_was_pulled_in_cpp(device):
    with Prefetcher(table(), device) as prefetcher:
        batches = iter(prefetcher)
        list(itertools.islice(batches, 10))
        iterator = weakref.ref(batches.read_ahead.feed.iterator)
    assert iterator() is None


def test_a_subset_of_another_dataset_is_pulled_one_batch_at_a_time(device, pulls):
    list(Prefetcher(DataLoader(Subset(small_batches(), range(40))), device))
    assert len(pulls) >= 40


def test_a_subclass_of_list_is_read_as_any_source(device):
    class Source(list):
        def __iter__(self):
            yield threading.get_ident()

    assert list(Prefetcher(Source(), device)) != [threading.get_ident()]


def test_a_list_that_was_quick_for_long_gets_its_thread_soon_after_it_turns_slow(monkeypatch):
    monkeypatch.setattr(Feed, "tap", lambda *_: None)  # Every round is measured.
    with Prefetcher(list(range(999)), "cpu") as prefetcher:
        batches = iter(prefetcher)
        list(itertools.islice(batches, 300))
        assert not readers()
        monkeypatch.setattr("mtc_loader._prefetch.readers._WAKING_SECONDS", -1)
        list(itertools.islice(batches, 100))
        assert readers()


def test_a_rounds_batches_are_built_as_they_are_pulled_and_fail_in_their_places(device, pulls):
    class Key:
        is_broken = False

        def __hash__(self):
            hashed.append(self)
            if self.is_broken:
                raise KeyError("broken")
            return 0

    hashed = []
    keys = [Key() for _ in range(20)]
    source = [{key: torch.tensor(number)} for number, key in enumerate(keys)]
    keys[10].is_broken = True
    batches = iter(Prefetcher(source, device))
    hashed.clear()
    for _ in range(7):
        torch.get_device_module(device).synchronize()
        next(batches)
    assert keys[8] in hashed
    assert [int(*batch.values()) for batch in itertools.islice(batches, 3)] == [7, 8, 9]
    with pytest.raises(KeyError, match="broken"):
        next(batches)
    assert [int(*batch.values()) for batch in batches] == list(range(11, 20))
