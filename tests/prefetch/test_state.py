"""How a source's state is kept for each batch in flight."""

import copy
import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, numbered, numbers, readers, reading_ahead

from mtc_loader._prefetch.ahead.snapshots import copy_state


class Shuffled:
    """It changes its state in place, and hands out the very objects."""

    def __init__(self):
        self.asked = 0
        self.state = {"order": list(range(1000)), "seen": [], "counts": np.zeros(20_000, np.int64)}

    def __iter__(self):
        for index, batch in enumerate(numbered(9)):
            self.state["seen"].append(index)
            self.state["counts"][0] = index // 2
            yield batch

    def state_dict(self):
        self.asked += 1
        return self.state

    def load_state_dict(self, state):
        self.state["order"] = state["order"]


def test_without_tracking_the_state_is_never_asked_for():
    source = Shuffled()
    prefetcher = reading_ahead(source, "cpu", track_state=False)
    assert (numbers(prefetcher), source.asked) == (list(range(9)), 0)
    assert prefetcher.stats().state_seconds == 0
    with pytest.raises(RuntimeError, match="track_state=False"):
        prefetcher.state_dict()


def test_a_state_that_changes_in_place_is_kept_as_it_was():
    prefetcher = reading_ahead(Shuffled(), "cpu", depth=4, background=False)
    for index, _ in enumerate(prefetcher):
        state = prefetcher.state_dict()
        assert (state["seen"], state["counts"][0]) == (list(range(index + 1)), index // 2)
        assert state["order"] == list(range(1000))
        state["order"].clear()
        state["counts"][0] = -1
    assert "its state" in str(prefetcher.stats())


def test_what_has_not_changed_is_shared_and_not_copied():
    large = {"list": list(range(999)), "array": np.arange(99_999), "tensor": torch.arange(99_999)}
    first = copy_state(large | {"step": 1})
    second = copy_state(large | {"step": 2}, first)
    assert all(large[name] is not first[name] is second[name] for name in large)
    for value in large.values():
        value[-1] = 0
    assert_same(copy_state(large | {"step": 3}, second), large | {"step": 3})
    assert all(second[name][-1] > 0 for name in large)


SCALARS = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, -0.0, 1.0, "a"])
STATES = st.recursive(
    SCALARS | st.sets(st.integers(0, 3)) | st.builds(bytearray, st.binary(max_size=1)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from([0, 1, "a"]), inner)
    ),
    max_leaves=8,
)


def mutable_parts(state):
    parts = state.values() if type(state) is dict else state if type(state) in (list, tuple) else ()
    own = {id(state)} if type(state) in (list, dict, set, bytearray) else set()
    return own.union(*map(mutable_parts, parts))


@given(STATES, STATES)
def test_a_copy_equals_a_deep_copy_whatever_came_before(before, state):
    for earlier in (copy_state(before), copy_state(state)):
        result = copy_state(state, earlier)
        assert repr(result) == repr(copy.deepcopy(state))
        assert not mutable_parts(result) & mutable_parts(state)


def test_aliases_and_cycles_survive():
    shared = [1]
    result = copy_state([shared, shared, [1]], copy_state([[1], [1], [1]]))
    assert result[0] is result[1] is not result[2]
    shared.append(shared)
    result = copy_state(shared)
    assert result[1] is result is not shared


def test_a_load_that_fails_drops_nothing():
    prefetcher = reading_ahead(Shuffled(), "cpu", background=False)
    batches = iter(prefetcher)
    next(batches)
    with pytest.raises(KeyError, match="order"):
        prefetcher.load_state_dict({})
    assert prefetcher.state_dict()["seen"] == [0]
    assert numbers(batches) == list(range(1, 9))


def noted(tensor, note):
    tensor.note = note
    return tensor


ZEROS = np.zeros(20_000, np.int64)
LOOK_ALIKES = {
    "type": lambda: (ZEROS, torch.tensor(ZEROS)),
    "dtype": lambda: (ZEROS, ZEROS.astype(np.int32)),
    "array's sign": lambda: (ZEROS * 0.0, ZEROS * -0.0),
    "tensor's sign": lambda: (torch.tensor(ZEROS * 0.0), torch.tensor(ZEROS * -0.0)),
    "mask": lambda: (np.ma.array(ZEROS), np.ma.array(ZEROS, mask=True)),
    "attribute": lambda: (noted(torch.tensor(ZEROS), 1), noted(torch.tensor(ZEROS), 2)),
    "device": lambda: (torch.tensor(ZEROS), torch.tensor(ZEROS, device="meta")),
    "layout": lambda: (torch.tensor(ZEROS), torch.tensor(ZEROS).to_sparse()),
}


@pytest.mark.parametrize("difference", LOOK_ALIKES)
def test_an_array_that_only_compares_equal_is_not_shared(difference):
    before, now = LOOK_ALIKES[difference]()
    earlier = copy_state([before])
    assert copy_state([now], earlier)[0] is not earlier[0]


def test_an_unchanged_part_of_the_state_is_stored_once_for_all_batches_in_flight():
    source = Shuffled()
    source.state["order"] = list(range(100_000))
    batches = iter(reading_ahead(source, "cpu", depth=6, background=False))
    tracemalloc.start()
    try:
        next(batches)
        stored, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert source.asked == 8
    assert stored < 3 * sys.getsizeof(source.state["order"])


def test_the_states_of_delivered_batches_are_let_go():
    class Position:
        def __deepcopy__(self, _):
            copies.add(copied := Position())
            return copied

    source, copies = Shuffled(), weakref.WeakSet()
    source.state["position"] = Position()
    kept = [len(copies) for _ in reading_ahead(source, "cpu", depth=1, background=False)]
    assert 0 < max(kept) <= 3


@pytest.mark.parametrize("error", [NotImplementedError(), OSError(2, "gone", "file")])
def test_an_error_of_state_dict_does_not_keep_the_loop_alive(error):
    class Secretive(list):
        def state_dict(self):
            raise copy.copy(error)

    def peek():
        prefetcher = reading_ahead(Secretive(range(99)), "cpu")
        batches = iter(prefetcher)
        next(batches)
        try:
            prefetcher.state_dict()
        except type(error) as raised:
            return str(raised)

    assert peek() == str(error)
    gc.collect()
    assert readers() == []
