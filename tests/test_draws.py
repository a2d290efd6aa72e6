"""A `break` takes back what a sampler drew for batches that nobody took, and nothing else."""

import itertools

import numpy as np
import pytest
import torch
from stalling import Stalls
from support import eventually, numbers
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from mtc_loader import Prefetcher
from mtc_loader._prefetch.draws import Draws


class Followed:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.draws = Draws(self.generator)
        self.start = self.state()

    def state(self):
        return self.generator.get_state().numpy().tobytes()

    def draw(self):
        torch.rand(1, generator=self.generator)
        return self.state()

    def pull(self, entry):
        self.draws.before_draw()
        self.draw()
        self.draws.after_draw(entry, delivered=0)
        return self.state()


@pytest.fixture
def followed():
    return Followed()


def test_the_draws_of_several_batches_are_taken_back_at_every_break(followed):
    followed.pull(1)
    ahead = followed.pull(2)
    for _ in range(2):
        followed.draws.undo(delivered=0)
        assert followed.state() == followed.start
        followed.draws.redo()
        assert followed.state() == ahead


def test_a_draw_between_two_of_the_samplers_is_not_taken_back(followed):
    followed.pull(1)
    users = followed.draw()
    followed.pull(2)
    followed.draws.undo(delivered=0)
    assert followed.state() == users


def test_a_draw_is_taken_back_once_though_the_user_repeats_it(followed):
    followed.pull(1)
    followed.draws.undo(delivered=0)
    users = followed.draw()
    followed.draws.undo(delivered=0)
    assert followed.state() == users


def test_a_draw_is_made_again_once_though_the_user_seeds_again(followed):
    followed.pull(1)
    followed.draws.undo(delivered=0)
    followed.draws.redo()
    followed.generator.manual_seed(0)
    followed.draws.redo()
    assert followed.state() == followed.start


def test_the_draws_of_dropped_batches_are_not_made_again(followed):
    followed.pull(1)
    followed.draws.undo(delivered=0)
    followed.draws.forget()
    followed.draws.redo()
    assert followed.state() == followed.start


def test_the_draws_of_delivered_batches_do_not_pile_up(followed):
    for entry in range(1, 20):
        followed.draws.before_draw()
        followed.draw()
        followed.draws.after_draw(entry, delivered=entry - 1)
    assert len(followed.draws._made) == 1


class Lottery:
    """Draws each batch as it is asked for, from a generator under the given name."""

    def __init__(self, **generator):
        vars(self).update(generator)

    def __iter__(self):
        (generator,) = vars(self).values()
        while True:
            yield torch.randint(9, (2,), generator=generator).tolist()


ROWS = torch.arange(9)
OWNERS = {
    "loader": lambda own: DataLoader(ROWS, batch_sampler=Lottery(hidden=own), generator=own),
    "sampler": lambda own: DataLoader(ROWS, None, sampler=Lottery(generator=own)),
    "batch sampler": lambda own: DataLoader(ROWS, batch_sampler=Lottery(generator=own)),
    "its sampler": lambda own: DataLoader(
        ROWS, batch_sampler=BatchSampler(RandomSampler(ROWS, generator=own), 4, False)
    ),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_a_generator_is_found_wherever_the_loader_keeps_it(owner):
    def epochs(wrap):
        loader = wrap(OWNERS[owner](torch.Generator().manual_seed(0)))
        return [next(iter(loader)).tolist() for _ in range(3)]

    assert epochs(lambda x: Prefetcher(x, "cpu", continues=False)) == epochs(lambda x: x)


def test_the_draw_that_ends_a_whole_epoch_stands():
    def epochs(wrap):
        loader = wrap(DataLoader(ROWS, 3, shuffle=True, generator=torch.Generator()))
        return [batch.tolist() for _ in range(2) for batch in loader]

    assert epochs(lambda loader: Prefetcher(loader, "cpu")) == epochs(lambda loader: loader)


def test_the_global_generator_is_never_set_back():
    loader = DataLoader(ROWS, batch_sampler=Lottery(generator=torch.default_generator))
    batches = iter(Prefetcher(loader, "cpu", continues=False))
    next(batches)
    state = torch.get_rng_state()
    del batches
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sampler_may_have_a_generator_of_another_library():
    class Sampler(list):
        generator = np.random.default_rng(0)

    assert numbers(Prefetcher(DataLoader(ROWS, sampler=Sampler([2, 1])), "cpu")) == [2, 1]


def test_a_draw_for_a_batch_that_was_interrupted_is_taken_back():
    class Interrupted:
        fetches = itertools.count()

        def __getitems__(self, indices):
            if next(self.fetches) == 1:
                raise KeyboardInterrupt
            return indices

    generator = torch.Generator()
    start = generator.get_state()
    loader = DataLoader(Interrupted(), batch_sampler=Lottery(generator=generator))
    with Prefetcher(loader, "cpu") as prefetcher, pytest.raises(KeyboardInterrupt):
        next(iter(prefetcher))
    assert torch.equal(generator.get_state(), start)


def test_a_draw_of_the_steps_during_the_wait_for_workers_is_not_taken_back():
    dataset, generator = Stalls(), torch.Generator()
    with Prefetcher(DataLoader(dataset, num_workers=1, generator=generator), "cpu") as prefetcher:
        batches = iter(prefetcher)
        next(batches)
        feed = batches.read_ahead.feed
        idle = feed.gate.idle_seconds
        eventually(lambda: feed.gate.idle_seconds > idle)
        torch.rand(1, generator=generator)
        state = generator.get_state()
        dataset.released.set()
        eventually(lambda: feed.mailbox.size == 2)
    assert torch.equal(generator.get_state(), state)
