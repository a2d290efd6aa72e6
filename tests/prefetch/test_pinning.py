"""A loader with `pin_memory=True` goes on pinning what is not staged for a GPU."""

import pytest
import torch
from support import numbered, run_script, worker_loader
from torch.utils.data import DataLoader, TensorDataset

from mtc_loader import Prefetcher

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("target", "options"), [("cpu", {}), ("cuda", {"use_pinned_staging": False})]
)
def test_a_loader_goes_on_pinning_where_its_batches_are_not_staged(monkeypatch, target, options):
    pins, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pins.append(x.item()) or pin(x))
    list(Prefetcher(worker_loader(numbered(2), workers=0, pin_memory=True), target, **options))
    assert pins == [0, 1]


def test_a_pinning_table_for_the_cpu_is_collated_by_the_loader(monkeypatch):
    loader = DataLoader(TensorDataset(torch.arange(8)), 2, pin_memory=True)
    stacks, stack = [], torch.stack
    monkeypatch.setattr(torch, "stack", lambda *a, **k: stacks.append(1) or stack(*a, **k))
    batches = list(Prefetcher(loader, "cpu"))
    assert len(stacks) == 4
    assert [batch.tolist() for (batch,) in batches] == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("loop", ["Prefetcher(loader, 'cpu')", "loader"])
def test_batches_from_workers_are_pinned_before_anything_else_has_used_the_gpu(loop):
    run_script(f"""
        loader = worker_loader(numbered(2), pin_memory=True, persistent_workers=True)
        iter(Prefetcher(loader, "cpu"))  # It starts workers that pack.
        assert [batch.is_pinned() for batch in {loop}] == [True] * 2
    """)


def test_slots_that_cannot_be_locked_are_tried_once(monkeypatch):
    def refuse(*_):
        tries.append(1)
        raise RuntimeError("CUDA failed to page-lock memory")

    tries = []
    monkeypatch.setattr("mtc_loader._C.Slot.pin", refuse)
    with pytest.warns(RuntimeWarning, match="one more copy"):
        list(Prefetcher(worker_loader(numbered(4)), "cuda"))
    assert tries == [1]


def test_a_batch_with_nothing_to_pack_is_still_pinned():
    loader = worker_loader([{"kept": torch.ones(2)}], pin_memory=True)
    (batch,) = Prefetcher(loader, "cuda", exclude=["kept"])
    assert batch["kept"].is_pinned()


class Unpinnable:
    def __init__(self, rows):
        (self.row,) = rows

    def pin_memory(self):
        if self.row == 1:
            raise KeyError(self.row)
        return self


def test_an_error_of_pinning_comes_in_its_place_and_the_loader_goes_on():
    class Wrapping(DataLoader):
        def __iter__(self):
            return map(lambda batch: batch, super().__iter__())  # noqa: C417

    loader = Wrapping(range(3), num_workers=1, pin_memory=True, collate_fn=Unpinnable, timeout=60)
    batches = iter(Prefetcher(loader, "cuda"))
    assert next(batches).row == 0
    with pytest.raises(RuntimeError, match="KeyError: 1"):
        next(batches)
    assert next(batches).row == 2
