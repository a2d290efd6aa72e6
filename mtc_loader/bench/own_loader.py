"""The user's own loader, with and without the prefetcher."""

import itertools
import pkgutil
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import torch
from tqdm.auto import tqdm

from .. import Prefetcher, PrefetchStats
from .._compat import pytree
from .table import OURS, Table
from .timing import Bench


def find_factory(name: str) -> Callable[[], Iterable[Any]]:
    try:
        factory: Callable[[], Iterable[Any]] = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"cannot find {name!r}, given as pkg.module:function: {error}") from error
    if not callable(factory):
        raise ValueError(f"{name!r} must be a function that returns a loader")
    return factory


def compare(
    bench: Bench, factory: Callable[[], Iterable[Any]], batches: int
) -> tuple[Table, PrefetchStats]:
    trees, device = pytree(), bench.device
    if trees is None:
        raise ValueError("this torch has no pytree, which moves the plain loader's batches")

    def move(batch: Any) -> Any:
        return trees.tree_map_only(torch.Tensor, lambda x: x.to(device, non_blocking=True), batch)

    plain = _pace(bench, "without", map(move, factory()), batches)
    with Prefetcher(factory(), bench.device) as prefetcher:
        ours = _pace(bench, "with mtc_loader", prefetcher, batches)
        stats = prefetcher.stats()
    row = {OURS: ours, "non_blocking": plain}
    return Table(f"Your loader to {bench.device}", "ms a batch", {"steady": row}), stats


def _pace(bench: Bench, label: str, loader: Iterable[Any], batches: int) -> float:
    """Over the last three quarters of the batches, as the first ones pay for start-up."""
    times = [perf_counter() for _ in tqdm(itertools.islice(loader, batches), label, batches)]
    if len(times) < 2:
        raise ValueError(f"the loader gave {len(times)} batches, and timing needs at least 2")
    bench.synchronize()
    first = (len(times) - 1) // 4
    return 1000 * (times[-1] - times[first]) / (len(times) - 1 - first)
