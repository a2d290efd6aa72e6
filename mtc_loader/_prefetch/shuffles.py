"""Batches a RandomSampler's rows without making a Python integer of each.

The sampler's own code runs and draws. Only its `tolist()` calls are answered by us, with one object
that stands for the whole list.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import BatchSampler, RandomSampler, Subset, TensorDataset

_SOURCES = (TensorDataset, Subset, range, list)


class _Run:
    """A list of rows that can be sliced, and that is its own only item."""

    def __init__(self, rows: memoryview) -> None:
        self.rows = rows

    def __getitem__(self, part: slice) -> "_Run":
        return _Run(self.rows[part])

    def __iter__(self) -> Iterator["_Run"]:
        yield self


class _KeepingRuns(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.tolist and is_index_array(args[0]):
            return _Run(memoryview(args[0].contiguous().numpy()))
        return func(*args, **kwargs or {})


def is_index_array(array: Any) -> bool:
    if type(array) is torch.Tensor:
        return bool(array.dtype == torch.int64 and array.ndim == 1 and array.is_cpu)
    return bool(type(array) is np.ndarray and array.dtype.kind == "i" and array.ndim == 1)


def _runs_of(sampler: RandomSampler) -> Iterator[memoryview]:
    """It shuffles all rows again as it ends, and takes none of them.

    That is left out where the generator is the sampler's own, so that nobody can tell.
    """
    count, taken, is_private = len(sampler), 0, sampler.generator is None
    items: Iterator[Any] = iter(sampler)
    # A dataset that has grown meanwhile gets some rows more.
    while not (is_private and taken == count == len(sampler)):
        with _KeepingRuns():
            item = next(items, None)
        if item is None:
            return
        run = item.rows if type(item) is _Run else memoryview(np.array([item], np.int64))
        taken += len(run)
        yield run


def _batches_of(batcher: BatchSampler) -> Iterator[memoryview]:
    """As PyTorch's does, it reads its size for each batch, unless it drops the last."""
    runs, rest = _runs_of(batcher.sampler), memoryview(np.empty(0, np.int64))  # type: ignore[arg-type]
    size, drops = batcher.batch_size, batcher.drop_last
    while True:
        size = size if drops else batcher.batch_size
        parts, count = [rest], len(rest)
        while count < size and (run := next(runs, None)) is not None:
            parts.append(run)
            count += len(run)
        if len(parts) > 1:
            rest = memoryview(np.concatenate(parts))
        if count < (size if drops else 1):
            return
        batch, rest = rest[:size], rest[size:]
        yield batch


@functools.cache
def _agrees_with_torch() -> bool:
    def trial(batches_of: Callable[[BatchSampler], Any], replaces: bool) -> Any:
        generator = torch.Generator().manual_seed(0)
        batcher = BatchSampler(RandomSampler(range(5), replaces, 38, generator), 4, replaces)
        return [
            (list(x), hash(generator.get_state().numpy().tobytes())) for x in batches_of(batcher)
        ]

    try:
        return all(trial(_batches_of, each) == trial(iter, each) for each in (False, True))
    except Exception:
        return False


def index_batches(batcher: BatchSampler) -> Iterator[list[int] | memoryview]:
    """What iterating the batch sampler gives, but a batch may be a view of 64-bit integers."""
    sampler = batcher.sampler
    # Any other source's `__len__` might call `tolist()` itself.
    is_stock = type(sampler) is RandomSampler and type(sampler.data_source) in _SOURCES
    yield from _batches_of(batcher) if is_stock and _agrees_with_torch() else batcher
