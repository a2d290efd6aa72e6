"""Lets the engine gather a TensorDataset's rows, where that gives what the loader would collate."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from .. import _compat
from .._extension import _C
from .shuffles import Shuffle, agrees_with_torch

# Gathering skips these methods, so it is used only while nobody has patched them.
_SKIPPED_METHODS = (
    (TensorDataset, "__getitem__"),
    (Subset, "__getitem__"),
    (Subset, "__getitems__"),
    (BatchSampler, "__iter__"),
    (RandomSampler, "__iter__"),
)


class Table:
    """Stands in for the fetcher of an iterator that `is_table`.

    The queue that has this table as its asker gets row numbers. Any other caller gets batches.
    """

    def __init__(self, iterator: Any) -> None:
        fetching: Any = _compat.dataloader.fetching_of(iterator)
        self._fetcher = fetching.fetcher
        self._shuffle: Shuffle | None = None
        _compat.dataloader.replace_fetcher(iterator, self)
        _compat.dataloader.replace_index_batches(iterator, self._index_batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        return self._fetch(indices) if _C.asker() is self else self._fetcher.fetch(indices)

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """The iterator's batches, without the bookkeeping of its `next()` where that is unseen."""
        next_indices, fetcher = _compat.dataloader.index_reader(iterator), self._fetcher
        if next_indices is None:
            return iterator

        def next_batch() -> Any:
            if self._shuffle is None or (run := self._shuffle.take()) is None:
                return self._fetch(next_indices())
            return _rows_of(fetcher.dataset, run) or fetcher.fetch(run.tolist())

        return itertools.starmap(next_batch, itertools.repeat(()))

    def _index_batches(self, batcher: BatchSampler) -> Iterator[list[int]]:
        if type(batcher.sampler) is not RandomSampler or not agrees_with_torch():
            return iter(batcher)
        self._shuffle = Shuffle(batcher)
        return self._shuffle.batches()

    def _fetch(self, indices: Any) -> Any:
        rows = _rows_of(self._fetcher.dataset, indices) if type(indices) is list else None
        return rows or self._fetcher.fetch(indices)


def _rows_of(dataset: Any, indices: list[Any] | memoryview) -> list[_C.Rows] | None:
    """The rows to gather, or None for anything unusual, such as an index that is not valid."""
    while type(dataset) is Subset and "__getitems__" not in vars(dataset):
        chosen = dataset.indices
        try:
            if type(chosen) is list and (picked := _C.Rows.among(chosen, indices)):
                indices = memoryview(picked).cast("q")
            elif type(chosen) in (list, tuple, range):
                indices = [chosen[index] for index in indices]
            elif _is_index_array(chosen) and _are_ints(indices):
                indices = np.asarray(chosen)[np.asarray(indices, np.int64)].astype(np.int64).data
            else:
                return None
        except (IndexError, OverflowError, TypeError):
            return None
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or hasattr(dataset, "__getitems__"):
        return None
    return _C.Rows.of(tuple(dataset.tensors), indices)


def _are_ints(indices: list[Any] | memoryview) -> bool:
    return type(indices) is memoryview or set(map(type, indices)) == {int}


def _is_index_array(array: Any) -> bool:
    if type(array) is torch.Tensor:
        return bool(array.dtype == torch.int64 and array.ndim == 1 and array.is_cpu)
    return bool(type(array) is np.ndarray and array.dtype.kind == "i" and array.ndim == 1)


def is_table(iterator: object) -> bool:
    """Whether rows can be gathered. The iterator decides, as it may be another loader's."""
    fetching, parts = _compat.dataloader.fetching_of(iterator), _compat.dataloader.collation()
    if fetching is None or parts is None or fetching.collate_fn is not default_collate:
        return False
    dataset = fetching.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    stacks = parts.handlers.get(torch.Tensor) is parts.stack
    if type(dataset) is not TensorDataset or not stacks or isinstance((), tuple(parts.handlers)):
        return False
    return all(itertools.starmap(_compat.is_unpatched, _SKIPPED_METHODS))
