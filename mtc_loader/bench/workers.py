"""Batches that come from DataLoader workers."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from .. import Prefetcher
from . import rivals, workloads
from .copies import rotation
from .costs import MIB
from .table import OURS, Table
from .timing import Bench

STOCK = "pin_memory + non_blocking"


class Prepared(Dataset[Any]):
    """Each item is a fresh clone of a prepared one, as if it had just been decoded."""

    def __init__(self, items: list[Any], length: int = 10**6) -> None:
        self._items = items
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return rivals.map_tensors(torch.clone, self._items[index % len(self._items)])


def as_is(batch: Any) -> Any:
    return batch


def loader_of(name: str, workers: int, gpu: bool, length: int = 10**6) -> DataLoader[Any]:
    dataset = Prepared(rotation(name), length)
    return DataLoader(dataset, None, num_workers=workers, collate_fn=as_is, pin_memory=gpu)


def hand_off(bench: Bench) -> Iterator[Table]:
    gpu = bench.device.type == "cuda"
    counts = {"meta": 4, "detection": 4, "images": 8, "tokens": 4}
    loaders = {
        f"{name}, {workers} workers": loader_of(name, workers, gpu)
        for name, workers in counts.items()
        if name in bench.workloads
    }
    if "images" in bench.workloads:
        samples = Prepared(list(zip(*workloads.images(0), strict=True)))
        loader = DataLoader(samples, 256, num_workers=8, pin_memory=gpu)
        loaders["images by default_collate, 8 workers"] = loader
    pace = Table("Through DataLoader workers", "ms a batch")
    start = Table("Start-up and memory", "as named")
    for name, loader in loaders.items():
        prefetcher = Prefetcher(loader, bench.device)
        first, steady = _run(bench, prefetcher, loader)
        pinned = prefetcher.stats().pinned_slot_bytes / MIB
        prefetcher.close()
        stock_first, stock = _run(
            bench, map(rivals.non_blocking(bench.device), _lazy(loader)), loader
        )
        pace.rows[name] = {OURS: steady, STOCK: stock}
        start.rows[name] = {
            "first batch, ms": first,
            "stock first batch, ms": stock_first,
            "peak locked MiB": pinned,
        }
    yield pace
    yield start


def _lazy(loader: Iterable[Any]) -> Iterator[Any]:
    yield from loader


def _run(bench: Bench, batches: Iterable[Any], loader: DataLoader[Any]) -> tuple[float, float]:
    """The ms until the first batch, and the steady ms a batch."""
    began = perf_counter()
    iterator = iter(batches)
    first = next(iterator)
    bench.synchronize()
    start_up = 1000 * (perf_counter() - began)
    items = [loader.dataset[index] for index in range(loader.batch_size or 1)]
    rivals.require_equal(
        first, loader.collate_fn(items if loader.batch_size else items[0]), bench.device
    )
    # Long enough to use up the batches that were queued meanwhile.
    warm_up = 4 * loader.num_workers
    return start_up, bench.pace(iterator, as_is, warm_up, seconds=0.4 * bench.rounds)
