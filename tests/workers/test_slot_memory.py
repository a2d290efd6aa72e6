"""The workers' slots follow the size of the batches, and their memory is given back."""

import gc
import os
from pathlib import Path

import pytest
import torch
from support import MIB, worker_loader

from mtc_loader import Prefetcher


class Clips:
    def __init__(self, length, is_large):
        self.length, self.is_large = length, is_large

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((2 * MIB if self.is_large(index) else 1000,), float(index))


def slot_bytes_by_batch(dataset, device):
    prefetcher, sizes = Prefetcher(worker_loader(dataset, 2), device), []
    for index, batch in enumerate(prefetcher):
        assert batch.min() == batch.max() == index
        stats = prefetcher.stats()
        sizes.append(max(stats.slot_bytes, stats.pinned_slot_bytes))
    return sizes


def test_slots_shrink_after_outliers(device):
    sizes = slot_bytes_by_batch(Clips(400, lambda index: 10 <= index < 22), device)
    assert sizes[100] > 24 * MIB
    assert sizes[-1] < MIB


@pytest.mark.parametrize(("period", "settled"), [(50, 0), (400, 1200)])
def test_sizes_that_alternate_stop_moving_slots(period, settled):
    sizes = slot_bytes_by_batch(Clips(settled + 800, lambda index: index % period == 0), "cpu")
    assert min(sizes[settled:]) > 8 * MIB


def slot_files():
    links = {path: path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    return {path for path, target in links.items() if target.startswith("memfd:mtc_loader")}


@pytest.mark.parametrize("ending", ["close", "drop"])
@pytest.mark.parametrize("persistent", [False, True])
def test_the_memory_is_given_back_while_another_process_holds_the_file(device, persistent, ending):
    gc.collect()
    before = slot_files()
    loader = worker_loader(Clips(9, lambda _: True), persistent_workers=persistent)
    prefetcher = Prefetcher(loader, device)
    assert len(list(prefetcher)) == 9
    # A process that is forked now holds the file just as this descriptor does.
    with min(slot_files() - before).open("rb") as held:
        if os.fstat(held.fileno()).st_blocks * 512 < 8 * MIB:
            pytest.skip("this system does not report the size of shared memory")
        if ending == "close":
            prefetcher.close()
            assert os.fstat(held.fileno()).st_blocks * 512 < MIB
            assert [batch.max().item() for batch in loader] == list(range(9))
        del prefetcher, loader
        gc.collect()
        assert os.fstat(held.fileno()).st_blocks * 512 < MIB
