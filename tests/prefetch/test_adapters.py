"""What a prefetcher does with an adapter's answers, shown with a loader of our own."""

import weakref

import pytest
import torch
from support import numbered, numbers
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher
from mtc_loader._containers import FrameworkRules
from mtc_loader._prefetch import Adapter, Wrapping
from mtc_loader._prefetch.adapters import ADAPTERS


class Wrapper:
    def __init__(self, inner):
        self.inner, self.device = inner, "theirs"
        self.devices, self.states = [], []

    def __iter__(self):
        yield from map(self.pass_on, self.inner)

    def pass_on(self, batch):
        self.devices.append(self.device)
        if hasattr(self.inner, "state_dict"):
            self.states.append(self.inner.state_dict())
        return batch


class Trying(Adapter):
    def wrapping_of(self, source):
        return (
            Wrapping("inner", "device", None, FrameworkRules(False))
            if isinstance(source, Wrapper)
            else None
        )

    def before_iter(self, holder, loader):
        self.asked.append(loader)
        return True


@pytest.fixture(autouse=True)
def adapter():
    adapter = Trying()
    adapter.asked = []
    ADAPTERS.append(adapter)
    yield adapter
    ADAPTERS.remove(adapter)


def test_a_wrapping_loader_moves_nothing_and_is_as_it_was_between_batches(adapter):
    inner = numbered(2)
    loader = Wrapper(inner)
    for _ in Prefetcher(loader, "cpu"):
        assert (loader.inner is inner, loader.device) == (True, "theirs")
    assert (loader.devices, adapter.asked) == ([None, None], [])


def test_a_wrapping_loader_gets_its_states_though_the_user_tracks_none():
    class Stateful(list):
        def state_dict(self):
            return "state"

    class Keeping(Wrapper):
        def state_dict(self):
            return self.states[-1]

    loader = Keeping(Stateful(numbered(2)))
    list(Prefetcher(loader, "cpu", track_state=False))
    assert loader.states == ["state"] * 2


def test_a_wrapping_loaders_last_batch_is_not_held_while_it_makes_the_next():
    class Fresh(Wrapper):
        def pass_on(self, _):
            held.append(len(alive))
            return alive.setdefault(len(held), torch.ones(1))

    alive, held = weakref.WeakValueDictionary(), []
    batches = iter(Prefetcher(Fresh(numbered(2)), "cpu"))
    next(batches)
    next(batches)
    assert held == [0, 0]


def test_an_iter_that_may_be_a_trial_begins_at_its_first_next():
    class Counting(DataLoader):
        loops = 0

        def __iter__(self):
            self.loops += 1
            return super().__iter__()

    source = Counting(numbered(3))
    batches = iter(Prefetcher(source, "cpu"))
    assert source.loops == 0
    assert (numbers(next(batches) for _ in range(3)), source.loops) == ([0, 1, 2], 1)
