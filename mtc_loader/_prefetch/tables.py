"""Lets the engine gather a TensorDataset's rows, where that gives what the loader would collate."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from .. import _compat
from .._extension import _C
from .._workers import current

_LIST_ITERATOR: type = type(iter([]))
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
        #: Whether the last fetch left the rows to the engine.
        self.has_gathered = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        return self._fetch(indices, getattr(current.waiter, "table", None) is self)

    def batches(self, iterator: Any) -> Iterator[Any] | None:
        """The iterator's, without the bookkeeping of its `next()`. None if that could be missed."""
        next_indices = _compat.index_reader(iterator) if self._is_ours_alone else None
        if next_indices is None:
            return None
        return iter(lambda: self._fetch(next_indices(), True), None)

    def _fetch(self, indices: Any, is_wanted: bool) -> Any:
        rows = _rows_of(self._dataset, indices) if is_wanted and type(indices) is list else None
        self.has_gathered = rows is not None
        return rows or self._fetcher.fetch(indices)


def _rows_of(dataset: Any, indices: list[Any]) -> list[_C.Rows] | None:
    """None for all that is unusual, including what the plain fetch will raise an error for."""
    while type(dataset) is Subset and "__getitems__" not in vars(dataset):
        chosen = dataset.indices
        try:
            if type(chosen) in (list, tuple, range):
                indices = [chosen[index] for index in indices]
            elif _is_index_array(chosen) and set(map(type, indices)) == {int}:
                indices = np.asarray(chosen)[indices].tolist()
            else:
                return None
        except (IndexError, TypeError):
            return None
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or hasattr(dataset, "__getitems__"):
        return None
    return _C.Rows.of(tuple(dataset.tensors), indices)


def _is_index_array(array: Any) -> bool:
    if type(array) is torch.Tensor:
        return bool(array.dtype == torch.int64 and array.ndim == 1 and array.is_cpu)
    return bool(type(array) is np.ndarray and array.dtype.kind == "i" and array.ndim == 1)


class _Rebatcher(BatchSampler):
    """Batches other rows, with the settings that a batch sampler has at the time."""

    def __init__(self, batcher: BatchSampler, rows: Iterator[int]) -> None:
        self._batcher, self.sampler = batcher, rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batcher, name)


def _index_batches(batcher: BatchSampler) -> Iterator[list[int]]:
    if type(batcher.sampler) is RandomSampler:
        batcher = _Rebatcher(batcher, itertools.chain.from_iterable(_runs_of(batcher.sampler)))
    yield from batcher


def _runs_of(sampler: RandomSampler) -> Iterator[Iterable[int]]:
    """Its rows, taken from the lists that it yields from, so that it is not resumed for each.

    It shuffles all rows again as it ends, and takes none of them. That is left out where the
    generator is the sampler's own, so that nobody can tell.
    """
    count, taken, is_private = len(sampler), 0, sampler.generator is None
    rows: Any = iter(sampler)
    for row in rows:
        run: Any = rows.gi_yieldfrom if type(rows.gi_yieldfrom) is _LIST_ITERATOR else ()
        taken += 1 + operator.length_hint(run)
        yield (row,)
        yield run
        # A dataset that has grown meanwhile gets some rows more.
        if is_private and taken == count == len(sampler):
            return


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
    _compat.replace_index_batches(iterator, _index_batches)
    return table
