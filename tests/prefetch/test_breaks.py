"""What becomes of a source and of the batches that were read ahead when a loop ends early."""

import gc
import itertools
import queue
import threading
import weakref

import pytest
import torch
from stalling import Stalls
from support import (
    await_reader,
    eventually,
    library,
    numbered,
    numbers,
    readers,
    reading_ahead,
    worker_loader,
)
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

both_modes = pytest.mark.parametrize("background", [True, False])
pytestmark = pytest.mark.filterwarnings("error:A Prefetcher had read ahead")


class Stream:
    """It goes on where it stopped, though nothing shows that."""

    position = loops = 0

    def __iter__(self):
        self.loops += 1
        return self

    def __next__(self):
        self.position += 1
        return torch.tensor(self.position - 1)


class GeneratedStream:
    def __init__(self):
        self.stream = Stream()

    def __iter__(self):
        while True:
            yield next(self.stream)


class Iterated(GeneratedStream, IterableDataset):
    pass


def take(prefetcher, count):
    """Ends the loop once the prefetcher has surely read ahead."""
    batches = iter(prefetcher)
    taken = numbers(itertools.islice(batches, count))
    eventually(lambda: batches.queue.size == 2)
    return taken


@both_modes
@pytest.mark.parametrize("stream", [Stream, GeneratedStream])
def test_with_continues_the_next_loop_begins_with_what_was_read_ahead(background, stream):
    prefetcher = reading_ahead(stream(), "cpu", background=background, continues=True)
    assert take(prefetcher, 3) + take(prefetcher, 1) + take(prefetcher, 4) == list(range(8))


@both_modes
def test_with_continues_a_loop_ends_where_its_pass_does_and_is_never_empty(background):
    prefetcher = reading_ahead(numbered(4), "cpu", background=background, continues=True)
    loops = [numbers(itertools.islice(prefetcher, count)) for count in (3, 9, 4, 9)]
    assert loops == [[0, 1, 2], [3], [0, 1, 2, 3], [0, 1, 2, 3]]


def test_with_continues_a_blocked_source_does_not_hold_up_what_was_read_ahead():
    items = queue.SimpleQueue()

    class Fed:
        def __iter__(self):
            return iter(items.get, None)

    _ = items.put(0), items.put(1)
    with reading_ahead(Fed(), "cpu", continues=True) as prefetcher:
        batches = iter(prefetcher)
        assert next(batches) == 0
        eventually(lambda held=batches.queue: held.size and held.is_in_source)
        del batches
        batches = iter(prefetcher)
        assert next(batches) == 1
        _ = items.put(2), items.put(None)
        assert list(batches) == [2]


@both_modes
def test_without_continues_they_are_dropped_in_silence(background):
    prefetcher = reading_ahead(iter(numbered(20)), "cpu", background=background, continues=False)
    assert take(prefetcher, 2) + take(prefetcher, 2) == [0, 1, 4, 5]


@both_modes
@pytest.mark.parametrize("source", [Stream, GeneratedStream, lambda: DataLoader(Iterated(), None)])
def test_a_possible_loss_gets_one_warning(background, source):
    prefetcher = reading_ahead(source(), "cpu", background=background)
    take(prefetcher, 1)
    with pytest.warns(UserWarning, match="continues=True") as caught:
        _ = take(prefetcher, 1), take(prefetcher, 1)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_batch_whose_copy_was_interrupted_counts_as_dropped():
    class Interrupting:
        def to(self, *_, **__):
            raise KeyboardInterrupt

    class Leaves:
        def __iter__(self):
            yield Interrupting()

    with reading_ahead(Leaves(), "cpu", background=False) as prefetcher:
        with pytest.raises(KeyboardInterrupt):
            next(iter(prefetcher))
        with pytest.warns(UserWarning, match="were dropped"):
            iter(prefetcher)


def test_closing_frees_the_sources_of_copies_that_were_under_way():
    sources = weakref.WeakValueDictionary()
    large = (sources.setdefault(index, torch.empty(2**23)) for index in range(9))
    with reading_ahead(large, "cpu", background=False) as prefetcher:
        batches = iter(prefetcher)
        next(batches)
    assert not sources


def test_a_second_prefetcher_warns_of_what_the_first_one_kept():
    stream = (batch for batch in numbered(20))
    take(reading_ahead(stream, "cpu"), 1)
    with pytest.warns(UserWarning, match="keep one Prefetcher open"):
        take(reading_ahead(stream, "cpu"), 1)


class PlainIterator(Stream):
    def __iter__(self):
        return self


@pytest.mark.parametrize(
    "source",
    [
        lambda: numbered(9),
        lambda: torch.arange(9),
        lambda: DataLoader(range(9), shuffle=True),
        lambda: pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(range(9)),
        PlainIterator,
    ],
)
def test_there_is_no_warning_where_nothing_can_be_lost(source):
    prefetcher = reading_ahead(source(), "cpu", background=True)
    assert [len(take(prefetcher, 2)) for _ in range(2)] == [2, 2]


def test_an_iterator_that_is_handed_out_twice_has_one_position():
    prefetcher = reading_ahead(iter(numbered(9)), "cpu")
    first = iter(prefetcher)
    assert next(first) == 0
    second = iter(prefetcher)
    assert numbers(map(next, [second, first, second])) == [1, 2, 3]
    del first
    assert numbers(second) == [4, 5, 6, 7, 8]


@both_modes
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_own_generator_shuffles_as_it_does_alone(background, workers):
    def epochs(wrap):
        generator = torch.Generator().manual_seed(0)
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = wrap(DataLoader(range(17), 2, shuffle=True, generator=generator, **options))
        seen = []
        for count in range(1, 11):
            batches = iter(loader)
            seen += [batch.tolist() for batch in itertools.islice(batches, count)]
            if background and not workers and hasattr(batches, "queue"):
                await_reader(batches)
            del batches
        return seen

    ours = epochs(lambda x: reading_ahead(x, "cpu", depth=3, background=background))
    assert ours == epochs(lambda x: x)


class Lottery:
    """Draws each batch as it is asked for, from a generator under the given name."""

    def __init__(self, **generator):
        vars(self).update(generator)

    def __len__(self):
        return 99

    def __iter__(self):
        (generator,) = vars(self).values()
        while True:
            yield torch.randint(9, (2,), generator=generator).tolist()


ROWS = torch.arange(9)
OWNERS = {
    "loader": lambda own: DataLoader(ROWS, batch_sampler=Lottery(hidden=own), generator=own),
    "sampler": lambda own: DataLoader(ROWS, None, sampler=Lottery(generator=own)),
    "batch sampler": lambda own: DataLoader(ROWS, batch_sampler=Lottery(generator=own)),
    "its sampler": lambda own: DataLoader(ROWS, 4, sampler=RandomSampler(ROWS, generator=own)),
    "replacement": lambda own: DataLoader(ROWS, 16, sampler=RandomSampler(ROWS, True, 999, own)),
    "more samples": lambda own: DataLoader(ROWS, 4, sampler=RandomSampler(ROWS, False, 99, own)),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_a_generator_is_left_alone_wherever_the_loader_keeps_it(owner):
    def epochs(wrap):
        loader = wrap(OWNERS[owner](torch.Generator().manual_seed(0)))
        return [next(iter(loader)).tolist() for _ in range(3)]

    assert epochs(lambda x: reading_ahead(x, "cpu", continues=False)) == epochs(lambda x: x)


def test_a_stalled_worker_that_a_source_hides_is_not_waited_for():
    class Hiding:
        def __iter__(self):
            yield from worker_loader(dataset)

    dataset = Stalls()
    for _ in reading_ahead(Hiding(), "cpu"):
        dataset.stalled.wait()
        break
    eventually(lambda: dataset.released.set() or not (readers() or dataset.is_alive()))
    assert dataset.resumed.value.value


def test_a_loader_is_not_read_past_its_length_before_the_loop_asks():
    ends = []

    class Sampler(list):
        def __iter__(self):
            yield from range(2)
            ends.append("reached")

    batches = iter(reading_ahead(DataLoader(range(2), sampler=Sampler([0, 1])), "cpu"))
    assert (numbers(itertools.islice(batches, 2)), ends) == ([0, 1], [])
    assert (list(batches), ends) == ([], ["reached"])


def test_a_paused_pass_that_goes_on_has_its_generators_draws_again():
    def two_epochs(wrap):
        loader = wrap(DataLoader(range(5), 2, shuffle=True, generator=torch.Generator()))
        return loader, iter(loader)

    (ours, batches), (plain, expected) = (
        two_epochs(lambda loader: reading_ahead(loader, "cpu", continues=True)),
        two_epochs(lambda loader: loader),
    )
    assert next(batches).tolist() == next(expected).tolist()
    del batches
    assert [x.tolist() for x in ours] == [x.tolist() for x in expected]
    assert [x.tolist() for x in ours] == [x.tolist() for x in plain]


def test_a_reader_that_was_left_behind_is_waited_for_before_the_source_rewinds():
    entered, released = threading.Event(), threading.Event()

    class Rewinding(Stream):
        def __iter__(self):
            self.position = 0
            return self

        def __next__(self):
            if self.position == 1 and not entered.is_set():
                entered.set()
                released.wait()
            return super().__next__()

    prefetcher = reading_ahead(Rewinding(), "cpu", continues=False)
    for _ in prefetcher:
        entered.wait()
        break
    threading.Timer(0.2, released.set).start()
    batches = iter(prefetcher)
    released.wait()
    eventually(lambda: not readers())
    assert numbers(itertools.islice(batches, 3)) == [0, 1, 2]


def test_an_iter_method_that_names_nothing_may_still_rewind():
    class Rewinding(dict):
        def __iter__(self):
            self["position"] = 0
            return self

        def __next__(self):
            self["position"] += 1
            return torch.tensor(self["position"])

    prefetcher = reading_ahead(Rewinding(), "cpu")
    assert take(prefetcher, 2) == [1, 2]
    with pytest.warns(UserWarning, match="continues"):
        assert take(prefetcher, 2) == [1, 2]


class Rewinds(Stream):
    def __iter__(self):
        self.position = 0
        return self


def test_a_loop_is_whole_when_only_an_undelivered_error_held_the_last_iterator():
    class FailsOnce(Rewinds):
        def __next__(self):
            if self.position == 1 and self.loops == 0:
                self.loops = 1
                raise KeyError
            return super().__next__()

    def peek():
        batches = iter(prefetcher)  # The error's traceback leads to this frame.
        next(batches)

    prefetcher = reading_ahead(FailsOnce(), "cpu", background=False, continues=False)
    peek()
    assert numbers(itertools.islice(prefetcher, 3)) == numbers(itertools.islice(Rewinds(), 3))


@both_modes
def test_a_loop_is_whole_when_another_thread_collects_the_last_iterator(background):
    class Pauses:
        """The collector has forgotten the iterator by now, and has yet to finalize it."""

        def __del__(self):
            collecting.set()
            begun.wait()

    collecting, begun = threading.Event(), threading.Event()
    prefetcher = reading_ahead(Rewinds(), "cpu", background=background, continues=False)
    gc.disable()
    try:
        garbage = [Pauses(), iter(prefetcher)]
        garbage.append(garbage)
        next(garbage[1])
        del garbage
        collector = threading.Thread(target=gc.collect)
        collector.start()
        collecting.wait()
        batches = iter(prefetcher)
    finally:
        begun.set()
        gc.enable()
    collector.join()
    assert numbers(itertools.islice(batches, 3)) == numbers(itertools.islice(Rewinds(), 3))


class Pools:
    """A batch sampler that draws several batches' rows at once."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __len__(self):
        return len(self.sampler) // 2

    def __iter__(self):
        rows = iter(self.sampler)
        while pool := sorted(itertools.islice(rows, 8)):
            yield from (pool[at : at + 2] for at in range(0, len(pool), 2))


def pooling_loader(sampler):
    return DataLoader(sampler.data_source, batch_sampler=Pools(sampler))


def resumed_loader(sampler):
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (cls(sampler.data_source, 2, sampler=sampler) for _ in range(2))
    list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    return second


@pytest.mark.parametrize("make", [pooling_loader, resumed_loader])
def test_a_generator_is_left_alone_where_the_last_draw_comes_before_the_length(make):
    def second_epoch(wrap, taken):
        loader = wrap(make(RandomSampler(range(21), generator=torch.Generator().manual_seed(0))))
        list(itertools.islice(loader, taken))
        return [batch.tolist() for batch in loader]

    for taken in (7, 8):
        ours = second_epoch(lambda loader: reading_ahead(loader, "cpu"), taken)
        assert ours == second_epoch(lambda loader: loader, taken)
