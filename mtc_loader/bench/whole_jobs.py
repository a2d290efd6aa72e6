"""Whole training jobs: their best-practice loop, the same with us, and the ceiling."""

import itertools
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import torch

from .. import Prefetcher
from .jobs import JOBS, Job, Step
from .table import OURS, RESIDENT, Table
from .timing import Bench

# The steps of one turn. The untimed steps use up what was uploaded during the other turns.
_UNTIMED_STEPS, _TIMED_STEPS = 3, 6


def races(bench: Bench) -> Iterator[Table]:
    rows = {name: race(bench, job) for name, job in _jobs(bench)}
    yield Table("Whole jobs", "ms a step", rows, limits=(RESIDENT,))


def close_races(bench: Bench) -> Iterator[Table]:
    rows = {name: race_in_short_turns(bench, job) for name, job in _jobs(bench)}
    yield Table("Jobs in short turns", "ms a step", rows, limits=(RESIDENT,))


def _jobs(bench: Bench) -> Iterator[tuple[str, Job]]:
    for name in bench.jobs:
        try:
            if not bench.sizes:
                yield name, JOBS[name]()
            for size in bench.sizes:
                yield f"{name}, {size}", JOBS[name](size)
        except ImportError as error:
            print(f"Skipped {name}: it needs {error.name}.")


def race(bench: Bench, job: Job) -> dict[str, float]:
    """Each round is an epoch of each way, and the first round is not counted."""
    plain: Any = job.loader()
    move, length, stream = partial(by_hand, bench.device), len(plain), torch.cuda.Stream()
    ready = [move(batch) for batch in itertools.islice(plain, 4)]
    with Prefetcher(job.loader(), bench.device) as ours:
        ways: dict[str, Callable[[], Iterable[Any]]] = {
            OURS: lambda: ours,
            "best practice": lambda: (
                _one_ahead(plain, move, stream) if job.side_stream else map(move, plain)
            ),
            RESIDENT: lambda: itertools.islice(itertools.cycle(ready), length),
        }
        laps = [
            {name: epoch(bench, batches(), job.step, length) for name, batches in ways.items()}
            for _ in range(bench.rounds + 1)
        ]
    return {name: statistics.median(lap[name] for lap in laps[1:]) for name in ways}


def race_in_short_turns(bench: Bench, job: Job) -> dict[str, float]:
    """Resolves a percent on a host whose speed drifts from one epoch to the next.

    Each round lasts a second. A loader's workers get ahead during the other turns, so this shows
    what a batch costs the step, and not whether they keep up. Only a list has a plain loop here.
    """
    source, move = job.loader(), partial(by_hand, bench.device)
    with Prefetcher(source, bench.device) as prefetcher:
        ours = itertools.chain.from_iterable(itertools.repeat(prefetcher))
        ways: dict[str, Iterator[Any]] = {OURS: ours}
        if isinstance(source, list):
            ways["best practice"] = map(move, itertools.cycle(source))
        ways[RESIDENT] = itertools.cycle(list(itertools.islice(ours, 3)))
        for batches in ways.values():
            _turn(bench, batches, job.step)
        laps: list[dict[str, float]] = []
        end, order = perf_counter() + bench.rounds, random.Random(0)
        while perf_counter() < end:
            names = order.sample(list(ways), len(ways))
            laps.append({name: _turn(bench, ways[name], job.step) for name in names})
    usual = statistics.median(lap[OURS] for lap in laps)
    return {name: usual * statistics.median(lap[name] / lap[OURS] for lap in laps) for name in ways}


def _turn(bench: Bench, batches: Iterator[Any], step: Step) -> float:
    for batch in itertools.islice(batches, _UNTIMED_STEPS):
        step(batch)
    bench.synchronize()
    began = perf_counter()
    for batch in itertools.islice(batches, _TIMED_STEPS):
        step(batch)
    bench.synchronize()
    return 1000 * (perf_counter() - began) / _TIMED_STEPS


def by_hand(device: torch.device, batch: Any) -> Any:
    """What a careful loop does with a batch."""
    if hasattr(batch, "to"):
        try:
            return batch.to(device, non_blocking=True)
        except TypeError:  # A class of the user's may not know the keyword.
            return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: by_hand(device, value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        items = [by_hand(device, item) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch


def _one_ahead(loader: Iterable[Any], move: Step, stream: torch.cuda.Stream) -> Iterator[Any]:
    """The usual hand-written prefetcher, for batches that are lists of tensors."""
    last = None
    for batch in loader:
        with torch.cuda.stream(stream):
            moved = move(batch)
        if last is not None:
            yield last
        torch.cuda.current_stream().wait_stream(stream)
        for tensor in moved:
            tensor.record_stream(torch.cuda.current_stream())
        last = moved
    yield last


def epoch(bench: Bench, batches: Iterable[Any], step: Step, length: int) -> float:
    """The first third uses up what the workers had ready, and is not counted."""
    first, began = length // 3, 0.0
    for index, batch in enumerate(batches):
        if index == first:
            bench.synchronize()
            began = perf_counter()
        step(batch)
    bench.synchronize()
    return 1000 * (perf_counter() - began) / (length - first)
