"""Which route a batch takes, and what `stats()` says about it."""

import collections
import copy
import dataclasses
import sys
import time

import numpy as np
import pytest
import torch
from support import MIB, assert_same, await_reader, send, stall, storage_of, worker_loader

from mtc_loader import _C, Prefetcher, register_container, start_copy

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def python_calls(function):
    calls = []
    sys.setprofile(lambda _, event, __: calls.append(event) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(
    "make", [Frozen, Slotted, lambda x: Pair(x, 1), lambda x: collections.OrderedDict(a=x)]
)
def test_records_cost_no_python_call_each(device, make):
    def calls(count):
        batch = [make(torch.ones(1)) for _ in range(count)]
        return python_calls(lambda: start_copy(batch, device).get())

    calls(1)
    assert calls(50) == calls(1)


def test_an_instance_that_differs_from_its_type_keeps_all_that_it_has(device, way):
    x = torch.rand(2)
    extra, ordered = Frozen(x), collections.OrderedDict(a=x, b=1)
    object.__setattr__(extra, "note", "text")
    ordered.move_to_end("a")
    tagged = ordered.copy()
    tagged.note = "text"
    results = send([extra, ordered, tagged, Slotted.__new__(Slotted)], device, way)
    assert_same(vars(results[0]), {"value": x.to(device), "note": "text"})
    assert_same(results[1:3], [collections.OrderedDict(b=1, a=x.to(device))] * 2)
    assert results[2].note == "text"
    assert not hasattr(results[3], "value")


def test_a_record_that_is_registered_later_takes_the_new_route():
    late = dataclasses.make_dataclass("Late", ["value"])
    assert type(start_copy(late(1), "cpu").get()) is late
    register_container(late, lambda each: ([], None), lambda *_: "registered")
    assert start_copy(late(1), "cpu").get() == "registered"


class Tagged(torch.Tensor):
    pass


class Retagged(Tagged):
    pass


class Unknown(torch.Tensor):
    pass


register_container(
    Tagged,
    lambda tensor: ([tensor.as_subclass(torch.Tensor)], type(tensor)),
    lambda children, cls: children[0].as_subclass(cls),
    subclasses=True,
)


@pytest.mark.parametrize("workers", [0, 1])
def test_registered_subclasses_are_packed_and_stats_names_the_others(device, workers):
    batch = [torch.rand(3).as_subclass(cls) for cls in (Tagged, Retagged, Unknown)]
    prefetcher = Prefetcher(worker_loader([batch], workers), device)
    assert_same(list(prefetcher), [[tensor.to(device) for tensor in batch]])
    stats = prefetcher.stats()
    assert (stats.packed_tensors, stats.own_to_leaves) == (2, 1)
    assert "type Unknown" in str(stats)
    assert "register_container" in str(stats)


def test_small_tensors_beside_the_block_need_no_segment_and_still_share_memory():
    small, large = torch.arange(6), torch.rand(MIB)
    kept = [small, small[1::2], torch.empty(0), large]
    result = beside_the_block(kept)
    assert_same(result, kept)
    assert storage_of(result[0]) == storage_of(result[1])
    assert (result[0].is_shared(), result[3].is_shared()) == (False, True)


def beside_the_block(values):
    return send({"x": torch.ones(1), "kept": values}, "cpu", "worker", exclude=["kept"])["kept"]


def test_two_storages_at_one_address_keep_their_own_sizes():
    array = np.arange(40.0).reshape(10, 4)
    kept = [torch.from_numpy(array[0]), torch.from_numpy(array)]
    assert_same(beside_the_block(kept), kept)


def test_tensors_beside_the_block_are_no_autograd_views_and_share_one_storage():
    whole = torch.arange(6.0)
    first, second = copy.deepcopy(received := beside_the_block([whole, whole[2:]]))
    first[2] = 99
    assert second[0] == 99
    assert received[0].detach_() is received[0]


def test_arrays_beside_the_block_arrive_as_from_the_plain_loader():
    kept = [np.frombuffer(bytes(4), np.uint8), np.arange(3, dtype=">i4")]
    (plain,) = worker_loader([kept])
    for ours, theirs in zip(beside_the_block(kept), plain, strict=True):
        assert (ours.dtype, ours.flags.writeable) == (theirs.dtype, theirs.flags.writeable)


class Pinnable:
    def __init__(self, tensor):
        self.tensor, self.pins = tensor, 0

    def pin_memory(self):
        self.tensor, self.pins = self.tensor.pin_memory(), self.pins + 1
        return self


class Movable(Pinnable):
    def to(self, device, non_blocking=False):
        self.was_pinned = self.tensor.is_pinned()
        self.tensor = self.tensor.to(device, non_blocking=non_blocking)
        return self


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_what_is_not_packed_is_pinned_once_and_waits_for_no_kernel(workers):
    x = torch.rand(99)
    source = [[Pinnable(x), Movable(x), x.as_subclass(Unknown)] for _ in range(4)]
    prefetcher = Prefetcher(worker_loader(source, workers, pin_memory=True), "cuda")
    if workers:
        list(prefetcher)
    _warm = [x.pin_memory().cuda() for _ in range(16)]
    del _warm
    batches = iter(prefetcher)
    stalled = stall(milliseconds=3000)
    kept, moved, subclass = next(batches)
    assert not stalled.query()
    assert (kept.pins, moved.pins, kept.tensor.is_pinned(), moved.was_pinned) == (1, 1, True, True)
    assert_same([moved.tensor, subclass], [x.cuda(), x.as_subclass(Unknown).cuda()])


class Busy:
    def to(self, _device):
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass
        return self


def test_stats_blames_the_gil_though_the_consumer_never_waits():
    prefetcher = Prefetcher(iter([Busy()] * 20), "cpu", depth=2)
    for _ in (batches := iter(prefetcher)):
        await_reader(batches)
    stats = prefetcher.stats()
    assert stats.gil_seconds >= 19 * 0.01
    assert "the GIL" in str(dataclasses.replace(stats, wait_seconds=0))


def test_stats_does_not_blame_the_gil_for_a_source_that_sleeps():
    prefetcher = Prefetcher((time.sleep(0.05) for _ in range(10)), "cpu", depth=2)
    assert len(list(prefetcher)) == 10
    stats = prefetcher.stats()
    assert stats.gil_seconds < stats.source_seconds / 2


@pytest.mark.gpu
def test_stats_counts_the_time_that_the_stream_waits_for_an_upload():
    prefetcher = Prefetcher([torch.ones(2 * MIB)], "cuda")  # Too large for the caller's stream.
    list(prefetcher)
    stall(torch.cuda.ExternalStream(_C.upload_stream(0)), milliseconds=500)
    list(prefetcher)
    torch.cuda.synchronize()
    assert prefetcher.stats().stream_wait_seconds > 0.1
    assert "the upload" in str(prefetcher.stats())
