"""A prefetcher's state is its source's own, as of the last batch delivered."""

import copy
import itertools

import pytest
import torch
from support import eventually, numbers, reading_ahead
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher

stateful = pytest.importorskip("torchdata.stateful_dataloader")
nodes = pytest.importorskip("torchdata.nodes")

LENGTH = 6


def stateful_loader(workers):
    generator = torch.Generator().manual_seed(1)
    return stateful.StatefulDataLoader(
        range(LENGTH), shuffle=True, generator=generator, num_workers=workers
    )


def node():
    return nodes.Mapper(nodes.IterableWrapper(range(LENGTH)), torch.tensor)


SOURCES = {
    "no workers": lambda: stateful_loader(0),
    "workers": lambda: stateful_loader(2),
    "nodes": lambda: nodes.Loader(node()),
}


def interrupted_run(make_source, stop, first, second):
    """The batches before a checkpoint, and those of the pass that follows it in a new loader."""
    loader = first(make_source())
    batches = iter(loader) if stop is not None else ()
    before = numbers(itertools.islice(batches, stop))
    state = loader.state_dict()
    resumed = second(make_source())
    resumed.load_state_dict(state)
    return before, numbers(resumed)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("stop", [None, 0, 3, LENGTH - 1, LENGTH, LENGTH + 1])
def test_a_checkpoint_resumes_as_the_plain_one_with_and_without_us(device, source, stop):
    def plain(loader):
        return loader

    def wrapped(loader):
        return reading_ahead(loader, device, depth=3)

    expected = interrupted_run(SOURCES[source], stop, plain, plain)
    for first, second in ((wrapped, plain), (plain, wrapped), (wrapped, wrapped)):
        assert interrupted_run(SOURCES[source], stop, first, second) == expected


def test_a_bare_node_continues_rewinds_and_loads_as_it_does_alone():
    def history(source):
        seen = [numbers(itertools.islice(source, 2)), numbers(itertools.islice(source, 1))]
        seen.append(state := source.state_dict())
        source.reset()
        seen += [source.state_dict(), numbers(itertools.islice(source, 1))]
        source.reset(state)
        return [*seen, numbers(source)]

    assert history(reading_ahead(node(), "cpu")) == history(node())


def test_an_iterator_that_rewinds_in_iter_is_rewound():
    class Rewinding:
        def __iter__(self):
            self.items = iter(torch.arange(4))
            return self

        def __next__(self):
            return next(self.items)

    prefetcher = reading_ahead(Rewinding(), "cpu", continues=False)
    assert [numbers(itertools.islice(prefetcher, n)) for n in (2, 4)] == [[0, 1], [0, 1, 2, 3]]


def test_taking_exactly_len_batches_leaves_the_next_shuffle_alone():
    def two_epochs(wrap):
        loader = wrap(DataLoader(range(5), shuffle=True, generator=torch.Generator()))
        return [numbers(itertools.islice(loader, 5)) for _ in range(2)]

    assert two_epochs(lambda loader: reading_ahead(loader, "cpu")) == two_epochs(lambda x: x)


def test_a_state_that_cannot_be_had_fails_only_when_it_is_asked_for():
    class Secretive(list):
        def state_dict(self):
            raise NotImplementedError("no state")

    prefetcher = reading_ahead(Secretive([torch.ones(1)] * 3), "cpu")
    assert not hasattr(prefetcher, "load_state_dict")
    batches = iter(prefetcher)
    next(batches)
    with pytest.raises(NotImplementedError, match="no state"):
        prefetcher.state_dict()
    assert len(list(batches)) == 2


class Counting(DataLoader):
    """Its state is the number of batches that it has given."""

    def state_dict(self):
        return {"given": self._iterator._num_yielded}

    def load_state_dict(self, state):
        pass


class Lines:
    """A generator over a position that can be moved at any time."""

    position = 0

    def __iter__(self):
        while self.position < LENGTH:
            self.position += 1
            yield torch.tensor(self.position)

    def state_dict(self):
        return self.position

    def load_state_dict(self, position):
        self.position = position


class Offset(Lines):
    """It reads its position only as a loop begins."""

    def __iter__(self):
        return iter(torch.arange(self.position, LENGTH))


class Overriding(stateful.StatefulDataLoader):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("later", [1, 4])
@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("new_loop", [False, True])
@pytest.mark.parametrize(
    "make_source",
    [
        *SOURCES.values(),
        lambda: Overriding(range(LENGTH)),
        lambda: iter(stateful_loader(0)),
        lambda: Counting(range(LENGTH), num_workers=1, persistent_workers=True),
    ],
)
def test_a_load_in_the_middle_of_a_loop(make_source, new_loop, continues, later):
    def history(source):
        batches = iter(source)
        seen = [next(batches).item()]
        state = copy.deepcopy(source.state_dict())
        seen += numbers(itertools.islice(batches, later))
        source.load_state_dict(state)
        if new_loop:
            batches = iter(source)
            seen += [next(batches).item(), repr(source.state_dict())]
        return seen + numbers(batches)

    # Reading ahead drops batches at the load, which these loaders would have gone on with.
    depth = 3 if new_loop else None
    ours = Prefetcher(make_source(), "cpu", depth=depth, background=False, continues=continues)
    assert history(ours) == history(make_source())


@pytest.mark.parametrize("cls", [Lines, Offset])
def test_a_load_between_loops_applies_to_a_source_that_continues(cls):
    prefetcher = reading_ahead(cls(), "cpu", continues=True)
    next(iter(prefetcher))
    prefetcher.load_state_dict(3)
    plain = cls()
    plain.load_state_dict(3)
    assert numbers(prefetcher) == numbers(plain)


@pytest.mark.parametrize("continues", [None, True])
@pytest.mark.parametrize("taken", [1, LENGTH - 1])
def test_two_moves_of_a_generator_that_may_have_been_read_to_its_end(continues, taken):
    prefetcher = reading_ahead(Lines(), "cpu", background=False, continues=continues)
    batches = iter(prefetcher)
    assert len(list(itertools.islice(batches, taken))) == taken
    prefetcher.load_state_dict(0)
    prefetcher.load_state_dict(3)
    if continues or taken == 1:
        assert numbers(batches) == [4, 5, 6]
    else:
        with pytest.warns(UserWarning, match="read to its end"):
            assert numbers(batches) == []
        assert numbers(prefetcher) == [4, 5, 6]


def test_a_move_through_one_prefetcher_reaches_another():
    source = Lines()
    first, second = (reading_ahead(source, "cpu", background=False) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(4)
    assert numbers(batches) == [5, 6]


@pytest.mark.parametrize("background", [True, False])
def test_a_break_after_a_load_in_the_middle_of_a_loop_loses_nothing(background):
    class Endless:
        position = 0

        def __iter__(self):
            while True:
                self.position += 1
                yield torch.tensor(self.position)

        def load_state_dict(self, state):
            self.position = state

    prefetcher = reading_ahead(Endless(), "cpu", background=background, continues=True)
    batches = iter(prefetcher)
    prefetcher.load_state_dict(10)
    assert numbers(itertools.islice(batches, 2)) == [11, 12]
    assert "repositioned in the middle" in str(prefetcher.stats())
    batches = iter(prefetcher)
    assert numbers(itertools.islice(batches, 2)) == [13, 14]
    eventually(lambda: batches.queue.size == 2)


@pytest.mark.parametrize("background", [True, False])
def test_a_kept_generator_cannot_undo_a_seek_as_it_ends(background):
    class Cursor:
        position = 0

        def __iter__(self):
            at = self.position
            try:
                while True:
                    at += 1
                    yield torch.tensor(at)
            finally:
                self.position = at

        def seek(self, position):
            self.position = position

    prefetcher = reading_ahead(Cursor(), "cpu", background=background, continues=True)
    assert numbers(itertools.islice(prefetcher, 2)) == [1, 2]
    prefetcher.seek(100)
    assert numbers(itertools.islice(prefetcher, 2)) == [101, 102]


@pytest.mark.filterwarnings("error:A Prefetcher had read ahead")
@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_loader_of_nodes_keeps_its_loop_and_its_state_until_the_loop_after_a_load(is_subclass):
    nodes = pytest.importorskip("torchdata.nodes")

    def history(wrap):
        cls = type("Subclass", (nodes.Loader,), {}) if is_subclass else nodes.Loader
        loader = wrap(cls(nodes.IterableWrapper(range(9))))
        start, batches = loader.state_dict(), iter(loader)
        taken = list(itertools.islice(batches, 3))
        loader.load_state_dict(start)
        return taken, loader.state_dict(), next(batches), list(loader)

    ours = history(lambda loader: Prefetcher(loader, "cpu", depth=2, background=False))
    assert ours == history(lambda loader: loader)
