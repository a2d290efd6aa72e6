"""Drives a prefetcher and its plain source side by side, and compares all that they show."""

import copy
import gc
import sys
import traceback
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import assert_same, readers
from torch.utils.data import DataLoader

import mtc_loader
from mtc_loader import Prefetcher

LENGTH = 7
PACKAGE = str(Path(mtc_loader.__file__).parent)


class Items:
    def __init__(self, faults):
        self.faults = faults

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if index in self.faults:
            raise KeyError(index)
        return torch.tensor([index])


class Tape:
    """An iterator that no loop rewinds."""

    def __init__(self, items):
        self.items, self.position = items, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position >= LENGTH:
            raise StopIteration
        self.position += 1
        return self.items[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class RewindingTape(Tape):
    def __iter__(self):
        self.position = 0
        return self


class Endless:
    """Each loop is a new generator over one position."""

    __init__, state_dict, load_state_dict = Tape.__init__, Tape.state_dict, Tape.load_state_dict

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.tensor([self.position])


def loader(items, cls=DataLoader, **options):
    return cls(items, 2, shuffle=True, generator=torch.Generator().manual_seed(1), **options)


def stateful_loader(items, **options):
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return loader(items, cls, **options)


def nodes_loader(_):
    nodes = pytest.importorskip("torchdata.nodes")
    return nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(LENGTH)), torch.tensor))


# How to make each source, its `continues`, and the number of runs.
SOURCES = {
    "iterator": (Tape, None, 150),
    "rewinding iterator": (RewindingTape, False, 150),
    "continuing generators": (Endless, True, 100),
    "nodes": (nodes_loader, False, 60),
    "loader": (loader, None, 100),
    "persistent workers": (lambda x: loader(x, num_workers=2, persistent_workers=True), None, 15),
    "stateful loader": (stateful_loader, None, 100),
    "stateful workers": (lambda items: stateful_loader(items, num_workers=1), None, 8),
}


def outcome_of(batches):
    try:
        return next(batches).tolist()
    except (KeyError, StopIteration) as error:
        error.__traceback__ = None  # A worker's error is in a cycle, which would hold `batches`.
        return type(error)


def is_out_of_reach(frame):
    """Whether an interrupt here would do the same harm without us.

    Our code that runs inside the source's `next()` counts as the source's. Python drops an error in
    a destructor, and pytest's report of that would keep `batches` alive.
    """
    calls = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
    return not calls.isdisjoint({"__next__", "__del__"})


def interrupted_outcome_of(batches, step):
    """Raises Ctrl-C at one of the places where Python can: as a call of ours begins or ends."""

    def profile(frame, event, _):
        nonlocal step
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            step -= 1
            if step < 0 and not is_out_of_reach(frame):
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        return outcome_of(batches)
    except KeyboardInterrupt:
        return outcome_of(batches)  # Raising has switched the profile off.
    finally:
        sys.setprofile(None)


class SideBySide(RuleBasedStateMachine):
    def __init__(self, name, device):
        super().__init__()
        self.make, self.continues, _ = SOURCES[name]
        self.device = device
        self.ours = self.loops = None
        self.saved = []

    @initialize(
        faults=st.sets(st.integers(0, LENGTH - 1), max_size=2),
        depth=st.none() | st.integers(1, 4),
        background=st.booleans(),
    )
    def wrap(self, faults, depth, background):
        self.plain = self.make(Items(faults))
        options = {"depth": depth, "background": background, "continues": self.continues}
        self.ours = Prefetcher(self.make(Items(faults)), self.device, **options)

    @rule()
    def begin(self):
        self.loops = iter(self.ours), iter(self.plain)

    @precondition(lambda self: self.loops)
    @rule(count=st.integers(1, 4), interrupt=st.none() | st.integers(0, 80))
    def take(self, count, interrupt):
        for _ in range(count):
            ours, plain = self.loops
            got = outcome_of(ours) if interrupt is None else interrupted_outcome_of(ours, interrupt)
            assert got == outcome_of(plain)
            if got is StopIteration:
                self.loops = None
                return

    @precondition(lambda self: self.loops)
    @rule()
    def leave(self):
        self.loops = None
        assert readers() == []

    @rule()
    def close(self):
        self.ours.close()
        self.loops = None
        assert readers() == []
        if isinstance(self.plain, (Tape, Endless)):  # They have to be told what was dropped.
            self.ours.load_state_dict(self.ours.state_dict())

    @precondition(lambda self: hasattr(self.plain, "state_dict"))
    @rule()
    def save(self):
        state = copy.deepcopy(self.plain.state_dict())
        assert_same(self.ours.state_dict(), state)
        self.saved.append(state)

    @precondition(lambda self: self.saved)
    @rule(choice=st.integers(0, 9))
    def load(self, choice):
        was_ahead = "ahead, on" in self.ours.stats().read_plan
        for each in (self.ours, self.plain):
            each.load_state_dict(copy.deepcopy(self.saved[choice % len(self.saved)]))
        # These would go on with their old loop, whose batches the load has dropped.
        if not isinstance(self.plain, (Tape, Endless)) and was_ahead:
            self.loops = None

    def teardown(self):
        if self.ours is not None:
            self.ours.close()
            # Left to the garbage collector, PyTorch waits five seconds for each worker.
            for each in (self.ours, self.plain):
                if getattr(each, "num_workers", 0) and each._iterator is not None:
                    each._iterator._shutdown_workers()


@pytest.mark.filterwarnings("error:A Prefetcher had read ahead")
@pytest.mark.parametrize("source", SOURCES)
def test_a_prefetcher_does_what_its_source_does(device, source):
    runs = settings(
        max_examples=SOURCES[source][2], stateful_step_count=25, phases=[Phase.generate]
    )
    run_state_machine_as_test(lambda: SideBySide(source, device), settings=runs)
    gc.collect()  # Freeing workers can take seconds, which must not fall on a later test's reader.
