"""How much of a source's work and of its uploads a prefetcher hides behind a step."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import Prefetcher
from . import rivals
from .copies import rotation
from .table import OURS, RESIDENT, Table
from .timing import Bench, gpu_stall
from .workers import loader_of

_WORKERS = 8
Ways = dict[str, Callable[[], Iterable[Any]]]


def steps(bench: Bench) -> Iterator[Table]:
    table = Table("Steps that synchronise", "ms a step", limits=(RESIDENT,))
    memory = Table("The most GPU memory beside 8 workers", "batches")
    move, device = rivals.non_blocking(bench.device), bench.device
    for name, milliseconds in (("images", 30), ("meta", 5)):
        row = f"{name} from {_WORKERS} workers, {milliseconds} ms step"
        table.rows[row] = _from_workers(bench, name, milliseconds)
    table.rows["the same, with views"] = _from_workers(bench, "meta", 5, independent_outputs=False)
    batches = rotation("detection")

    def slow() -> Iterator[Any]:
        for batch in itertools.cycle(batches):
            time.sleep(0.01)
            yield batch

    ways: Ways = {
        OURS: lambda: Prefetcher(slow(), device, depth=2),
        "on demand": lambda: Prefetcher(slow(), device),
        "best practice": lambda: map(move, slow()),
    }
    row = "detection from a generator of 10 ms with depth=2, 15 ms step"
    table.rows[row] = _race(bench, ways, "detection", 15, warm_up=4)
    yield table
    memory.rows = {f"depth={depth}": {"value": _most_batches(bench, depth)} for depth in (None, 4)}
    yield memory


def _from_workers(bench: Bench, name: str, milliseconds: float, **options: Any) -> dict[str, float]:
    """The warm-up of each turn uses up what the workers have made during the other's turn."""
    with Prefetcher(loader_of(name, _WORKERS, gpu=True), bench.device, **options) as prefetcher:
        ours = iter(prefetcher)
        return _race(bench, {OURS: lambda: ours}, name, milliseconds, warm_up=2 * _WORKERS)


def _race(
    bench: Bench, ways: Ways, name: str, milliseconds: float, warm_up: int
) -> dict[str, float]:
    stall, resident = gpu_stall(milliseconds), rivals.plain_to(bench.device)(rotation(name))

    def step(_: Any) -> None:
        stall()
        bench.synchronize()

    ways = ways | {RESIDENT: lambda: itertools.cycle(resident)}
    laps = [
        {way: bench.pace(make(), step, warm_up, seconds=0.5) for way, make in ways.items()}
        for _ in range(bench.rounds)
    ]
    return {way: statistics.median(lap[way] for lap in laps) for way in ways}


def _most_batches(bench: Bench, depth: int | None) -> float:
    """The step is slower than the workers, and never synchronises."""
    stall, size = gpu_stall(40), sum(tensor.nbytes for tensor in rotation("images")[0])
    options: Any = {} if depth is None else {"depth": depth}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with Prefetcher(loader_of("images", _WORKERS, True, 40), bench.device, **options) as prefetcher:
        for _ in prefetcher:
            stall()
    return float((torch.cuda.max_memory_reserved() - before) / size)
