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
    Subset,
    TensorDataset,
    default_collate,
)

from .. import _compat
from .._extension import _C
from .._workers import current


def _methods() -> tuple[object, ...]:
    datasets = TensorDataset.__getitem__, Subset.__getitem__, Subset.__getitems__
    return *datasets, BatchSampler.__iter__, RandomSampler.__iter__


_STOCK_METHODS = _methods()


class Table:
    """Stands in for an iterator's fetcher. For any caller but its feed, it changes nothing."""

    def __init__(self, fetcher: Any, dataset: Any) -> None:
        self._fetcher = fetcher
        self._dataset = dataset
        #: Whether the last fetch left the rows to the engine.
        self.has_gathered = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        is_wanted = getattr(current.waiter, "table", None) is self and type(indices) is list
        rows = _rows_of(self._dataset, indices) if is_wanted else None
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


def _index_batches(batcher: BatchSampler) -> Iterator[list[int]]:
    """A RandomSampler shuffles all rows again as it ends, and takes none of them.

    That is a quarter of a small table's cost. It is left out where the generator is the sampler's
    own, so that nobody can tell.
    """
    sampler = batcher.sampler
    if type(sampler) is RandomSampler and sampler.generator is None:
        count, rows = len(sampler), iter(sampler)
        # A dataset that has grown meanwhile gets some rows more.
        more = (rows for _ in range(1) if len(sampler) != count)
        drawn = itertools.chain(itertools.islice(rows, count), itertools.chain.from_iterable(more))
        batcher = BatchSampler(drawn, batcher.batch_size, batcher.drop_last)
    yield from batcher


def table_of(loader: Any, iterator: Any) -> Table | None:
    if not isinstance(loader, DataLoader) or type(loader.dataset) not in (TensorDataset, Subset):
        return None
    parts = _compat.collation()
    if parts is None or loader.collate_fn is not default_collate or loader.batch_sampler is None:
        return None
    is_stock = parts.handlers.get(torch.Tensor) is parts.stack and _methods() == _STOCK_METHODS
    if not is_stock or isinstance((), tuple(parts.handlers)):
        return None
    table: Table | None = _compat.wrap_fetcher(iterator, lambda f: Table(f, loader.dataset))
    if table is not None:
        _compat.replace_index_batches(iterator, _index_batches)
    return table
