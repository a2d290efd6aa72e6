"""Where a second loop begins, and the warning where batches may have been lost on the way."""

import functools
import itertools

import pytest
from stalling import Blocks
from support import eventually, readers, reading_ahead
from torch.utils.data import DataLoader, IterableDataset

from mtc_loader._prefetch.restarts import goes_on

pytestmark = pytest.mark.filterwarnings("error:A Prefetcher had read ahead")
REWOUND = []


def iterator_with(method):
    return type("Source", (), {"__iter__": method, "__next__": lambda _: 1})()


@pytest.mark.parametrize(
    "method",
    [
        lambda self: REWOUND.append(1) or self,
        lambda self, note=REWOUND.append: note(1) or self,
        lambda self, *, note=REWOUND.append: note(1) or self,
        functools.partialmethod(lambda self: REWOUND.append(1) or self),
        functools.cache(lambda self: REWOUND.append(1) or self),
        lambda self: (batch for batch in (1, 2)),
        lambda self: self if self else (),
    ],
    ids=["global", "default", "keyword", "partial", "wrapper", "another", "condition"],
)
def test_an_iter_method_that_may_do_more_than_return_proves_nothing_and_does_nothing(method):
    REWOUND.clear()
    assert (goes_on(iterator_with(method)), REWOUND) == (False, [])


@pytest.mark.parametrize("is_itself", [True, False])
def test_an_extensions_iterator_goes_on_unless_it_hands_out_a_copy(is_itself):
    answers = []
    source = iterator_with(answers.pop)  # A built-in function, as pybind11's methods are.
    answers.append(source if is_itself else iter([]))
    assert goes_on(source) == is_itself


class Stream(IterableDataset):
    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return (number for number in self.numbers)


@pytest.mark.parametrize("source", [Stream, lambda: iter(range(9))])
def test_what_close_has_dropped_is_warned_of(source):
    with reading_ahead(source(), "cpu", background=False) as prefetcher:
        batches = iter(prefetcher)
        next(batches)
    with pytest.warns(UserWarning, match="were dropped"):
        iter(prefetcher)


def test_what_an_earlier_loop_still_holds_is_warned_of():
    prefetcher = reading_ahead(Stream(), "cpu", background=False)
    batches = iter(prefetcher)
    next(batches)
    with pytest.warns(UserWarning, match="were dropped"):
        iter(prefetcher)


def test_the_batch_that_a_blocked_reader_will_get_is_warned_of(monkeypatch):
    monkeypatch.setattr("mtc_loader._prefetch.ahead.reader.MAX_WAIT_SECONDS", 0)
    source = Blocks()
    prefetcher = reading_ahead(source, "cpu")
    for _ in prefetcher:
        source.entered.wait()
        break
    source.released.set()
    eventually(lambda: not readers())
    with pytest.warns(UserWarning, match="were dropped"):
        iter(prefetcher)


def test_an_iterator_that_rewinds_has_one_position_for_its_old_and_its_new_loop():
    class Rewinds:
        def __iter__(self):
            self.numbers = itertools.count()
            return self

        def __next__(self):
            return next(self.numbers)

    def history(source):
        first = iter(source)
        seen = [next(first)]
        second = iter(source)
        seen += map(next, [second, first, second])
        del second
        return [*seen, next(first)]

    ours = reading_ahead(Rewinds(), "cpu", background=False, continues=False)
    assert history(ours) == history(Rewinds())


def test_an_end_that_was_read_ahead_is_delivered_though_the_iterator_has_more():
    class Log:
        def __init__(self):
            self.lines = [1, None, 2, None]

        def __iter__(self):
            return self

        def __next__(self):
            if (line := self.lines.pop(0)) is None:
                raise StopIteration
            return line

    def history(source):
        return [next(iter(source)), list(source), list(source)]

    assert history(reading_ahead(Log(), "cpu", background=False)) == history(Log())


def test_a_source_that_continues_and_has_nothing_left_is_begun_again_once():
    class Drains:
        loops = 0

        def __iter__(self):
            self.loops += 1
            assert self.loops < 9
            return iter([1] if self.loops == 1 else [])

    prefetcher = reading_ahead(Drains(), "cpu", background=False, continues=True)
    assert (next(iter(prefetcher)), list(prefetcher), prefetcher.loops) == (1, [], 2)


def test_a_loop_that_another_has_paused_is_not_read_past_its_length():
    ends = []

    class Sampler(list):
        def __iter__(self):
            yield from range(6)
            ends.append("reached")

    prefetcher = reading_ahead(
        DataLoader(range(6), sampler=Sampler(range(6))), "cpu", continues=False
    )
    batches = iter(prefetcher)
    next(batches)
    iter(prefetcher)
    assert (len(list(itertools.islice(batches, 5))), ends) == (5, [])


def test_a_stream_is_read_ahead_past_the_length_that_it_claims():
    class Short(Stream):
        def __len__(self):
            return 1

    dataset = Short()
    with reading_ahead(DataLoader(dataset, 2), "cpu") as prefetcher:
        batches = iter(prefetcher)
        next(batches)
        assert batches.queue.size == 2
