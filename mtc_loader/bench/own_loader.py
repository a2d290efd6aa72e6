"""The user's own loader, with and without the prefetcher."""

import itertools
import pkgutil
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from tqdm.auto import tqdm

from .. import Prefetcher, PrefetchStats
from .jobs import Step
from .table import OURS, RESIDENT, Table
from .timing import Bench
from .whole_jobs import by_hand
from .workers import as_is


def find_function(name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"cannot find {name!r}, given as pkg.module:function: {error}") from error
    if not callable(function):
        raise ValueError(f"{name!r} must be a function")
    return function


def compare(
    bench: Bench, factory: Callable[[], Iterable[Any]], step: Step | None, batches: int
) -> tuple[Table, PrefetchStats]:
    """With a step, the ceiling is that step on a few batches that are on the device already."""
    move = partial(by_hand, bench.device)
    pace = partial(_pace, bench, step or as_is, batches)
    plain, count = pace("without", map(move, factory()))
    with Prefetcher(factory(), bench.device) as prefetcher:
        ours, _ = pace("with mtc_loader", prefetcher)
        stats = prefetcher.stats()
    row = {OURS: ours, "non_blocking": plain}
    if step is not None:
        ready = list(map(move, itertools.islice(factory(), 4)))
        row[RESIDENT], _ = pace("ceiling", itertools.islice(itertools.cycle(ready), count))
    table = Table(f"Your loader to {bench.device}", "ms a batch", {"steady": row}, (RESIDENT,))
    return table, stats


def _pace(
    bench: Bench, step: Step, batches: int, label: str, loader: Iterable[Any]
) -> tuple[float, int]:
    """The ms a batch, and their number. The first quarter pays for start-up, and is left out."""
    times = []
    for batch in tqdm(itertools.islice(loader, batches), label, batches):
        step(batch)
        times.append(perf_counter())
    if len(times) < 2:
        raise ValueError(f"the loader gave {len(times)} batches, and timing needs at least 2")
    # A step that never synchronises is ahead of the GPU, so the time to catch up is shared out.
    ended = perf_counter()
    bench.synchronize()
    backlog = (perf_counter() - ended) / len(times)
    first = (len(times) - 1) // 4
    return 1000 * ((times[-1] - times[first]) / (len(times) - 1 - first) + backlog), len(times)
