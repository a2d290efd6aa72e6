"""The state and the batches around a load, an interrupt, or the start of another loop."""

import itertools
import weakref

import pytest
from support import library, reading_ahead

from mtc_loader._prefetch.adapters import ADAPTERS, Adapter

pytestmark = pytest.mark.filterwarnings(
    "error:A Prefetcher had read ahead", "error:This loop's iterator had been read"
)
LENGTH = 9


def inline(source, **options):
    """It has read ahead whenever `next()` returns."""
    return reading_ahead(source, "cpu", background=False, **options)


def take(batches, count):
    return list(itertools.islice(batches, count))


class Position:
    position = 0

    def step(self):
        if self.position >= LENGTH:
            raise StopIteration
        self.position += 1
        return self.position

    def state_dict(self):
        return self.position

    def load_state_dict(self, position):
        self.position = int(position)


class Tape(Position):
    __next__ = Position.step

    def __iter__(self):
        return self


class RewindingTape(Tape):
    def __iter__(self):
        self.position = 0
        return self


class Cursors(Position):
    """Each loop has an iterator of its own, which is no generator."""

    def __iter__(self):
        return iter(self.step, None)


def test_a_loop_that_goes_on_has_the_states_of_the_batches_that_were_kept():
    prefetcher = inline(Tape(), depth=4)
    assert [(next(iter(prefetcher)), prefetcher.state_dict()) for _ in range(3)] == [
        (position, position) for position in (1, 2, 3)
    ]


def test_the_first_batch_after_the_end_has_its_own_state():
    class Epochs(Position):
        def __iter__(self):
            self.position = 0
            return iter(self.step, None)

    prefetcher = inline(Epochs(), continues=True)
    take(prefetcher, LENGTH)
    assert (next(iter(prefetcher)), prefetcher.state_dict()) == (1, 1)


class Interrupted(Tape):
    def __next__(self):
        if self.position == 1:
            raise KeyboardInterrupt
        return self.step()


def test_the_state_is_not_ahead_where_the_first_next_was_interrupted():
    prefetcher = inline(Interrupted())
    with pytest.raises(KeyboardInterrupt):
        next(iter(prefetcher))
    assert prefetcher.state_dict() == 0


def test_a_first_state_that_could_not_be_asked_for_is_an_error_and_not_a_later_one():
    class Forbids(Adapter):
        def forbids_asking_yet(self, source):
            return True

    prefetcher = inline(Interrupted())
    ADAPTERS.append(Forbids())
    try:
        with pytest.raises(KeyboardInterrupt):
            next(iter(prefetcher))
    finally:
        ADAPTERS.pop()
    with pytest.raises(RuntimeError, match="still holds"):
        prefetcher.state_dict()


def test_a_load_leaves_the_loops_over_other_sources_alone():
    batches = iter(inline(Tape()))
    next(batches)
    inline(Tape()).load_state_dict(5)
    assert take(batches, 2) == [2, 3]


def test_a_load_that_fails_between_loops_drops_nothing():
    prefetcher = inline(Tape())
    take(prefetcher, 1)
    with pytest.raises(ValueError, match="invalid literal"):
        prefetcher.load_state_dict("bad")
    assert take(prefetcher, 2) == [2, 3]


def test_a_plain_iterator_is_still_read_ahead_after_a_load():
    prefetcher = inline(Tape())
    batches = iter(prefetcher)
    next(batches)
    prefetcher.load_state_dict(3)
    assert (next(batches), prefetcher.position) == (4, 6)


def test_a_load_after_the_first_batch_of_a_loop_loses_nothing_to_its_break():
    prefetcher = inline(Cursors(), continues=True)
    batches = iter(prefetcher)
    next(batches)
    prefetcher.load_state_dict(3)
    assert next(batches) == 4
    del batches
    assert take(prefetcher, 1) == [5]


def test_loops_continue_again_once_one_has_begun_after_a_load():
    prefetcher = inline(RewindingTape(), continues=True)
    take(prefetcher, 1)
    prefetcher.load_state_dict(5)
    assert take(prefetcher, 2) + take(prefetcher, 2) == [1, 2, 3, 4]


@pytest.mark.parametrize("loads", [1, 2])
def test_an_iterator_that_was_read_to_its_end_is_replaced_after_a_load(loads):
    prefetcher = inline(Cursors(), continues=True)
    batches = iter(prefetcher)
    prefetcher.load_state_dict(0)
    batches = iter(prefetcher)
    take(batches, LENGTH - 1)
    for _ in range(loads):
        prefetcher.load_state_dict(LENGTH - 2)
    assert list(batches) == [LENGTH - 1, LENGTH]


def test_a_generator_that_died_of_an_undelivered_error_is_replaced_after_a_load():
    class Damaged(Position):
        def __iter__(self):
            while self.position != 1:
                yield self.step()
            raise KeyError

    prefetcher = inline(Damaged(), continues=True)
    batches = iter(prefetcher)
    next(batches)
    prefetcher.load_state_dict(5)
    assert take(batches, 2) == [6, 7]


def test_an_iterator_that_is_moved_to_its_end_ends_in_silence():
    prefetcher = inline(Tape(), continues=False)
    batches = iter(prefetcher)
    take(batches, LENGTH - 1)
    prefetcher.load_state_dict(LENGTH)
    assert list(batches) == []


def test_the_iterator_that_a_load_has_outdated_is_freed_by_the_next_loop():
    class Cursor(Tape):
        pass

    class Source(Position):
        def __iter__(self):
            return cursors.setdefault(object(), Cursor())

    cursors = weakref.WeakValueDictionary()
    prefetcher = inline(Source(), continues=True)
    for _ in range(3):
        take(prefetcher, 1)
        prefetcher.load_state_dict(0)
    assert len(cursors) == 1


def test_an_old_loop_does_not_ask_a_stateful_loader_for_its_state_after_a_load():
    loader = library("torchdata.stateful_dataloader").StatefulDataLoader(range(20))
    prefetcher = inline(loader)
    batches = iter(prefetcher)
    next(batches)
    prefetcher.load_state_dict(prefetcher.state_dict())
    take(batches, 4)
    assert loader.next_iter_state is not None  # Asking would have used it up.


def nodes_loader():
    nodes = library("torchdata.nodes")
    return nodes.Loader(nodes.IterableWrapper(range(LENGTH)))


def test_only_the_loop_right_after_a_load_is_spared_the_warning():
    prefetcher = inline(nodes_loader())
    batches = iter(prefetcher)
    next(batches)
    prefetcher.load_state_dict(prefetcher.state_dict())
    assert next(iter(prefetcher)) == 1
    with pytest.warns(UserWarning, match="were dropped"):
        iter(prefetcher)


def test_a_state_that_cannot_be_had_does_not_keep_the_loop_alive():
    ended = []

    class Secretive:
        def __iter__(self):
            try:
                yield from range(LENGTH)
            finally:
                ended.append(True)

        def state_dict(self):
            raise NotImplementedError

    def peek():
        batches = iter(prefetcher)  # The error's traceback leads to this frame.
        next(batches)

    prefetcher = inline(Secretive())
    peek()
    assert ended
