"""Takes a RandomSampler's rows from its shuffled tensor, without a Python int for each."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

# The rows, the samples, the batch size and `drop_last` of the trials.
_TRIALS = ((13, 13, 4, False), (12, 12, 3, True), (23, 9, 2, False), (7, 17, 3, True))
# The pairs of sampler methods that have passed the trials.
_AGREED: set[tuple[object, object]] = set()


def agrees_with_torch() -> bool:
    """Whether a Shuffle gives the rows and the random states that the installed samplers give.

    A Shuffle runs the samplers' code on stand-ins, which another release may use in another way.
    """
    methods = RandomSampler.__iter__, BatchSampler.__iter__
    if methods not in _AGREED:
        state = torch.get_rng_state()
        try:
            if all(_agrees(*trial, shares) for trial in _TRIALS for shares in (False, True)):
                _AGREED.add(methods)
        except Exception:
            return False
        finally:
            torch.set_rng_state(state)
    return methods in _AGREED


def _agrees(rows: int, samples: int, size: int, drop_last: bool, shares_generator: bool) -> bool:
    def epoch(is_ours: bool) -> list[Any]:
        """Each batch, with the random states after it."""
        generators = [torch.default_generator.manual_seed(rows), torch.Generator().manual_seed(1)]
        own = generators[1] if shares_generator else None
        batcher = BatchSampler(RandomSampler(range(rows), False, samples, own), size, drop_last)
        shuffle = Shuffle(batcher)
        batches, seen = shuffle.batches() if is_ours else iter(batcher), []
        for _ in range(samples // size + 2):
            run = shuffle.take()
            runs.append(run)
            batch = next(batches, None) if run is None else run.tolist()
            seen.append((batch, [each.get_state().numpy().tobytes() for each in generators]))
        return seen

    runs: list[memoryview | None] = []
    # If take() never gave any rows, as inside torch.func, the trial has proved nothing.
    return epoch(is_ours=True) == epoch(is_ours=False) and any(runs)


class Shuffle:
    """One epoch of a batch sampler. Its own code forms every batch that `take` does not."""

    def __init__(self, batcher: BatchSampler) -> None:
        self._batcher = batcher
        self._size = 0
        # The rows that were drawn, and that nobody has been given.
        self._rows = memoryview(b"")
        # The rows that the batch sampler has been given, and has not put into a batch.
        self._lent: Iterator[int] = iter(())

    def batches(self) -> Iterator[list[int]]:
        batcher = self._batcher
        sampler = batcher.sampler
        if type(sampler) is RandomSampler and not sampler.replacement:
            self._size = batcher.batch_size
            batcher = _Rebatcher(batcher, itertools.chain.from_iterable(self._lend(sampler)))
        try:
            yield from batcher
        finally:  # Also where the loader's iterator has been reset, and drops this generator.
            self._size = 0

    def take(self) -> memoryview | None:
        """Takes the rows that `batches` would give next, or None if they are not certain."""
        size, rows = self._size, self._rows
        is_usual = 0 < size <= len(rows) and self._batcher.batch_size == size
        if not is_usual or operator.length_hint(self._lent):
            return None
        self._rows = rows[size:]
        return rows[:size]

    def _lend(self, sampler: RandomSampler) -> Iterator[Iterable[int]]:
        """The sampler shuffles all rows again as it ends, and takes none of them.

        That is left out where the generator is the sampler's own, so that nobody can tell.
        """
        count, taken, is_private = len(sampler), 0, sampler.generator is None
        size = max(self._size, 1)
        for run in _runs_of(sampler):
            if type(run) is not memoryview:
                yield (run,)
                continue
            self._rows = run
            while self._rows:
                self._lent, self._rows = iter(self._rows[:size].tolist()), self._rows[size:]
                yield self._lent
            taken += len(run)
            # A dataset that has grown meanwhile gets some rows more.
            if is_private and taken == count == len(sampler):
                return


class _Rebatcher(BatchSampler):
    """Batches other rows, with the settings that a batch sampler has at the time."""

    def __init__(self, batcher: BatchSampler, rows: Iterator[int]) -> None:
        self._batcher, self.sampler = batcher, rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batcher, name)


def _runs_of(sampler: RandomSampler) -> Any:
    """Runs the sampler's own code, which then yields a whole shuffle in place of its rows."""
    method = RandomSampler.__iter__
    return FunctionType(method.__code__, method.__globals__ | {"torch": _Torch()})(sampler)


class _Torch:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def randperm(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        rows = torch.randperm(*args, **kwargs)
        # Inside torch.func's transforms the tensor is a wrapper, without memory of its own.
        is_plain = type(rows) is torch.Tensor and torch.func.debug_unwrap(rows) is rows
        return rows.as_subclass(_Shuffled) if is_plain else rows


class _Shuffled(torch.Tensor):
    def tolist(self) -> Any:
        return _Run(self.numpy(force=True).data)


class _Run:
    """Stands for a list of rows that is sliced, or yielded from."""

    def __init__(self, rows: memoryview) -> None:
        self._rows = rows

    def __getitem__(self, part: slice) -> "_Run":
        return _Run(self._rows[part])

    def __iter__(self) -> Iterator[memoryview]:
        yield self._rows
