"""Lets the engine gather a TensorDataset's rows, where that gives what the loader would collate."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from .. import _compat
from .._extension import _C
from .._workers import current
from .shuffles import Shuffle

# What gathering does in their place.
_SKIPPED_METHODS = (
    (TensorDataset, "__getitem__"),
    (Subset, "__getitem__"),
    (Subset, "__getitems__"),
    (BatchSampler, "__iter__"),
    (RandomSampler, "__iter__"),
)


class Table:
    """Stands in for an iterator's fetcher. For any caller but its feed, it changes nothing."""

    def __init__(self, fetcher: Any, dataset: Any, is_ours_alone: bool) -> None:
        self._fetcher = fetcher
        self._dataset = dataset
        self._is_ours_alone = is_ours_alone
        self._shuffle: Shuffle | None = None
        self.has_stock_sampler = False
        #: Whether the last fetch left the rows to the engine.
        self.has_gathered = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        return self._fetch(indices, getattr(current.waiter, "table", None) is self)

    def index_batches(self, batcher: BatchSampler) -> Iterator[list[int]]:
        self._shuffle = Shuffle(batcher)
        self.has_stock_sampler = type(batcher.sampler) in (RandomSampler, SequentialSampler)
        return self._shuffle.batches()

    def batches(self, iterator: Any) -> Iterator[Any] | None:
        """The iterator's, without the bookkeeping of its `next()`. None if that could be missed."""
        next_indices = _compat.index_reader(iterator) if self._is_ours_alone else None
        if next_indices is None:
            return None

        def next_batch() -> Any:
            if self._shuffle is None or (run := self._shuffle.take()) is None:
                return self._fetch(next_indices(), True)
            return _rows_of(self._dataset, run) or self._fetch(run.tolist(), False)

        return iter(next_batch, None)

    def _fetch(self, indices: Any, is_wanted: bool) -> Any:
        rows = _rows_of(self._dataset, indices) if is_wanted and type(indices) is list else None
        self.has_gathered = rows is not None
        return rows or self._fetcher.fetch(indices)


def _rows_of(dataset: Any, indices: list[Any] | memoryview) -> list[_C.Rows] | None:
    """None for all that is unusual, including what the plain fetch will raise an error for."""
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


def table_of(loader: Any, iterator: Any) -> Table | None:
    """It asks the iterator, since a subclass may hand out that of another loader."""
    fetching = _compat.fetching_of(iterator) if isinstance(loader, DataLoader) else None
    if fetching is None or type(fetching.dataset) not in (TensorDataset, Subset):
        return None
    parts = _compat.collation()
    if parts is None or fetching.collate_fn is not default_collate:
        return None
    if parts.handlers.get(torch.Tensor) is not parts.stack or isinstance((), tuple(parts.handlers)):
        return None
    if not all(itertools.starmap(_compat.is_unpatched, _SKIPPED_METHODS)):
        return None
    table = Table(fetching.fetcher, fetching.dataset, type(loader) is DataLoader)
    _compat.replace_fetcher(iterator, table)
    _compat.replace_index_batches(iterator, table.index_batches)
    return table
