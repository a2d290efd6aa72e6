"""`transform=` gives what calling it at the top of the loop's body gives."""

import itertools
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
from support import MIB, assert_same, library, numbered, numbers, stall, worker_loader

from mtc_loader import Prefetcher


@pytest.mark.parametrize("make", [list, worker_loader])
def test_a_seeded_run_draws_what_the_plain_loop_draws(device, make):
    def noisy(batch):
        threads.add(threading.get_ident())
        return batch + torch.rand(3, device=device)

    def run(batches):
        torch.manual_seed(0)
        return [batch * torch.rand(3, device=device) for batch in batches()]

    source, threads = make(numbered(20)), set()
    expected = run(lambda: (noisy(batch.to(device)) for batch in source))
    assert_same(run(lambda: Prefetcher(source, device, transform=noisy)), expected)
    assert threads == {threading.get_ident()}


def test_it_is_called_once_for_each_batch_that_is_delivered(device):
    calls = []
    prefetcher = Prefetcher(iter(numbered(9)), device, transform=lambda x: calls.append(x.item()))
    assert list(itertools.islice(prefetcher, 3)) == [None] * 3
    assert calls == [0, 1, 2]
    list(prefetcher)
    assert calls == list(range(9))


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyError, KeyError), (StopIteration, RuntimeError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_its_error_takes_the_batchs_place(device, raised, seen):
    def transform(batch):
        if batch.add_(10).item() == 12:
            raise raised
        return batch

    source = numbered(5)
    batches = iter(Prefetcher(source, device, transform=transform))
    assert numbers(itertools.islice(batches, 2)) == [10, 11]
    with pytest.raises(seen):
        next(batches)
    assert (numbers(batches), numbers(source)) == ([13, 14], list(range(5)))


@pytest.mark.parametrize("fault", [KeyError, StopIteration, ValueError])
def test_around_a_loader_that_looks_ahead_an_error_costs_only_its_own_batch(device, fault):
    def transform(batch):
        if batch == 2 and fault is not ValueError:
            raise fault
        return batch.repeat(2) if batch == 2 else batch  # It does not fit out.

    loader = library("accelerate.data_loader").DataLoaderShard(torch.arange(5), batch_size=1)
    out = torch.zeros(1, device=device)
    batches = iter(Prefetcher(loader, device, transform=transform, out=out))
    assert [next(batches).item(), next(batches).item()] == [0, 1]
    with pytest.raises(RuntimeError if fault is StopIteration else fault):
        next(batches)
    assert [batch.item() for batch in batches] == [3, 4]


def test_a_loader_that_splits_batches_does_not_split_what_it_returns(device):
    loader = library("accelerate.data_loader").DataLoaderDispatcher(torch.arange(4), batch_size=2)
    prefetcher = Prefetcher(loader, device, transform=lambda x: [x, x.repeat(2), x.sum()])
    assert [(y.tolist(), z.item()) for _, y, z in prefetcher] == [([0, 1] * 2, 1), ([2, 3] * 2, 5)]


def test_around_a_loader_that_looks_ahead_it_runs_as_its_batch_is_delivered(device):
    loader = library("accelerate.data_loader").DataLoaderShard(torch.arange(3), batch_size=1)
    calls = []
    prefetcher = Prefetcher(loader, device, transform=lambda x: calls.append(x.item()))
    assert [len(calls) for _ in prefetcher] == [1, 2, 3]


def test_around_a_wrapping_loader_it_survives_pickling(device):
    loader = library("accelerate.data_loader").DataLoaderShard(torch.arange(3), batch_size=1)
    prefetcher = pickle.loads(pickle.dumps(Prefetcher(loader, device, transform=torch.neg)))
    assert b"last_steps" not in pickle.dumps(prefetcher)
    assert [batch.item() for batch in prefetcher] == [0, -1, -2]


def test_it_must_be_callable_and_hides_no_attribute_of_the_source():
    class Source(list):
        transform = "the source's"

    assert Prefetcher(Source(), "cpu", transform=abs).transform == "the source's"
    with pytest.raises(TypeError, match="transform must be callable"):
        Prefetcher([], "cpu", transform="abs")


@pytest.mark.gpu
def test_it_follows_what_the_step_wrote_and_may_reuse_a_buffer():
    weight, buffer, seen = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda"), []
    (weight + buffer.add(1).clone()).item()  # A kernel's first launch can wait for the whole GPU.
    for batch in Prefetcher(numbered(4), "cuda", transform=lambda x: buffer.copy_(x + weight)):
        stall(milliseconds=30)
        seen.append(batch.clone())
        weight.add_(10)
    assert numbers(seen) == [0, 11, 22, 33]


@pytest.mark.gpu
def test_it_sees_what_was_queued_before_the_loop():
    mean = torch.zeros(1, device="cuda")
    prefetcher = Prefetcher(numbered(2), "cuda", transform=lambda batch: batch + mean)
    for epoch in (1, 2):
        stall(milliseconds=100)
        mean.fill_(epoch)
        assert numbers(prefetcher) == [epoch, epoch + 1]


class Opaque:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.gpu
@pytest.mark.parametrize("holder", [SimpleNamespace, Opaque])
@pytest.mark.parametrize("slow", ["transform", "step"])
def test_its_results_are_safe_on_the_consumers_stream(holder, slow):
    def transform(batch):
        stall(milliseconds=10 * (slow == "transform"))
        return holder(new=batch * 2, same=batch)

    source = [torch.full((MIB,), float(k)) for k in range(12)]
    means = []
    for batch in Prefetcher(source, "cuda", transform=transform):
        stall(milliseconds=10 * (slow == "step"))
        means.append((batch.new + batch.same).mean())
        del batch
    assert numbers(means) == [3 * k for k in range(12)]
