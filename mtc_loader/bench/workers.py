"""Batches that come from DataLoader workers."""

from collections.abc import Generator, Iterable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from .. import Prefetcher
from . import flat, rivals, workloads
from .copies import rotation
from .costs import MIB
from .table import OURS, Table
from .timing import Bench

STOCK = "pin_memory + non_blocking"
FLOOR = "sending nothing"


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
    counts = {"meta": 4, "detection": 4, "images": 8, "tokens": 4}
    loaders = {
        f"{name}, {workers} workers": loader_of(name, workers, gpu=False)
        for name, workers in counts.items()
        if name in bench.workloads
    }
    if "images" in bench.workloads:
        samples = Prepared(list(zip(*workloads.images(0), strict=True)))
        loaders["images by default_collate, 8 workers"] = DataLoader(samples, 256, num_workers=8)
    pace = Table("Through DataLoader workers", "ms a batch", limits=(FLOOR,))
    start = Table("Start-up and memory", "as named")
    for name, loader in loaders.items():
        loader.pin_memory = bench.device.type == "cuda"
        with Prefetcher(loader, bench.device) as prefetcher:
            first, steady = _run(bench, prefetcher, loader)
            pinned = prefetcher.stats().pinned_slot_bytes / MIB
        others = {way: _run(bench, each, loader) for way, each in _rivals(bench, loader).items()}
        floor = bench.pace(_like(loader, _nothing, False), as_is, *_span(bench, loader))
        pace.rows[name] = {
            OURS: steady,
            **{way: ms for way, (_, ms) in others.items()},
            FLOOR: floor,
        }
        start.rows[name] = {
            "first batch, ms": first,
            "stock first batch, ms": others[STOCK][0],
            "peak locked MiB": pinned,
        }
    yield pace
    yield start


def _rivals(bench: Bench, loader: DataLoader[Any]) -> dict[str, Iterator[Any]]:
    """The rivals' loops, which start no workers until they are read."""
    move = rivals.non_blocking(bench.device)
    ways = {STOCK: _lazy(move, loader)}
    if loader.batch_size is None:
        flat_loader = _like(loader, flat.flatten, loader.pin_memory)
        ways["one buffer + pin_memory"] = flat.by_hand(flat_loader, bench.device)
        if bench.device.type == "cuda" and rivals.optional("spdl.io"):
            ways["one buffer + SPDL"] = flat.by_spdl(_like(loader, flat.flatten, False))
    return ways


def _like(loader: DataLoader[Any], collate: rivals.Mover, pin: bool) -> DataLoader[Any]:
    options: dict[str, Any] = {"num_workers": loader.num_workers, "pin_memory": pin}
    return DataLoader(loader.dataset, loader.batch_size, collate_fn=collate, **options)


def _nothing(_: Any) -> int:
    return 0


def _lazy(move: rivals.Mover, loader: Iterable[Any]) -> Iterator[Any]:
    yield from map(move, loader)


def _span(bench: Bench, loader: DataLoader[Any]) -> tuple[int, float]:
    """A warm-up that uses up the batches which were queued meanwhile, and the seconds to time."""
    return 4 * loader.num_workers, 0.4 * bench.rounds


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
    steady = bench.pace(iterator, as_is, *_span(bench, loader))
    if isinstance(iterator, Generator):
        iterator.close()  # Its workers must not run beside the next rival's.
    return start_up, steady
