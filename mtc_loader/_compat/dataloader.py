"""The private names of PyTorch's DataLoader, and of torchdata's StatefulDataLoader."""

import inspect
import multiprocessing
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from .probes import find, has, has_stock_method, is_unpatched, loaded

_STATEFUL_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
# The methods of a loader's iterator that see a batch. One without workers has the first two.
_RECEIVERS = ("__next__", "_next_data", "_process_data", "_get_data", "_try_get_data")
_DELIVER = "_process_data"


class Collation(NamedTuple):
    """The parts of `default_collate`."""

    collate: Callable[..., Any]
    handlers: dict[Any, Callable[..., Any]]
    stack: Callable[..., Any]
    #: The handlers that come with PyTorch. None of them reads a stack that it has asked for.
    stock_handlers: list[Callable[..., Any]]


def collation() -> Collation | None:
    module = find(torch.utils.data, "_utils.collate")
    kinds = ("tensor", "numpy_array", "numpy_scalar", "float", "int", "str")
    names = ("collate", "default_collate_fn_map", *(f"collate_{kind}_fn" for kind in kinds))
    collate, handlers, *stock = parts = [find(module, name) for name in names]
    return None if None in parts else Collation(collate, handlers, stock[0], stock)


def worker_loops() -> list[Callable[..., Any]]:
    """The functions that put what `collate_fn` returns into their `data_queue`, unread."""
    loops = (
        find(torch.utils.data, "_utils.worker._worker_loop"),
        loaded("torchdata.stateful_dataloader.worker", "_worker_loop"),
    )
    return [loop for loop in loops if loop is not None]


def worker_arguments(target: object, args: tuple[Any, ...]) -> dict[str, Any] | None:
    """A known worker loop's arguments by name, with `collate_fn` and `data_queue` among them."""
    for loop in worker_loops():
        names = list(inspect.signature(loop).parameters)[: len(args)] if loop is target else []
        if len(names) == len(args) and {"collate_fn", "data_queue"} <= set(names):
            return dict(zip(names, args, strict=True))
    return None


def own_worker_arguments() -> dict[str, Any] | None:
    """The `worker_arguments` of this process, or None if it is no known worker."""
    process = multiprocessing.current_process()
    return worker_arguments(find(process, "_target"), find(process, "_args", ()))


def _worker_iterator_classes() -> tuple[Any, Any]:
    return (
        find(torch.utils.data.dataloader, "_MultiProcessingDataLoaderIter"),
        loaded(_STATEFUL_LOADER, "_StatefulMultiProcessingDataLoaderIter"),
    )


def is_worker_iterator(iterator: object) -> bool:
    """Whether it is exactly a stock iterator over workers. A subclass may read their batches."""
    return type(iterator) in _worker_iterator_classes()


def is_workerless_iterator(iterator: object) -> bool:
    return type(iterator) in (
        find(torch.utils.data.dataloader, "_SingleProcessDataLoaderIter"),
        loaded(_STATEFUL_LOADER, "_StatefulSingleProcessDataLoaderIter"),
    )


def is_loaders_iterator(iterator: object) -> bool:
    return is_worker_iterator(iterator) or is_workerless_iterator(iterator)


def workers_are_processes(iterator: object) -> bool:
    workers = find(iterator, "_workers") if is_worker_iterator(iterator) else None
    return bool(workers) and all(isinstance(worker, BaseProcess) for worker in workers or ())


def kept_iterator(loader: object) -> Any:
    """The iterator that a loader with persistent workers uses for every epoch, or None."""
    return find(loader, "_iterator")


class _Delivery:
    """Takes the place of `_process_data`, through which an iterator over workers delivers."""

    def __init__(self, iterator: Any, change: Callable[[Any], Any]) -> None:
        self._iterator = weakref.ref(iterator)  # A cycle would keep the workers past a `break`.
        self._change = change
        self.users_hook = vars(iterator).get(_DELIVER)

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.users_hook is not None:
            return self.users_hook(self._change(batch), *args, **kwargs)
        iterator = self._iterator()
        return find(type(iterator), _DELIVER)(iterator, self._change(batch), *args, **kwargs)


def change_deliveries(iterator: object, change: Callable[[Any], Any]) -> None:
    """Has an iterator over workers deliver `change(batch)`. A second call does nothing."""
    if is_worker_iterator(iterator) and type(vars(iterator).get(_DELIVER)) is not _Delivery:
        vars(iterator)[_DELIVER] = _Delivery(iterator, change)


def error_for_delivery() -> Any:
    """The error being handled, in the form that a loader raises in its batch's place."""
    wrapper = find(torch.utils.data, "_utils.worker.ExceptionWrapper")
    if wrapper is None:
        raise
    return wrapper(where="while pinning a batch")


def _are_unpatched(cls: Any, names: tuple[str, ...]) -> bool:
    base = find(torch.utils.data.dataloader, "_BaseDataLoaderIter")
    is_known = cls is not None and base is not None and is_unpatched(base, "__next__")
    return is_known and all(is_unpatched(cls, name) for name in names)


def hands_on_unread(iterator: object) -> bool:
    """Whether this is a loader's own iterator, and nobody has hooked a method that sees a batch."""
    names = _RECEIVERS if is_worker_iterator(iterator) else _RECEIVERS[:2]
    is_stock = is_loaders_iterator(iterator) and _are_unpatched(type(iterator), names)
    hooks = [vars(iterator)[name] for name in names if name in vars(iterator)] if is_stock else []
    return is_stock and all(type(x) is _Delivery and x.users_hook is None for x in hooks)


def worker_iterators_are_stock() -> bool:
    """Whether iterators over workers that are made from now on will hand batches on unread."""
    torchs, stateful = _worker_iterator_classes()
    is_stock = stateful is None or _are_unpatched(stateful, _RECEIVERS)
    return is_stock and _are_unpatched(torchs, _RECEIVERS)


class Workers(NamedTuple):
    """The workers of a StatefulDataLoader, which unpickle what is put in their task queues."""

    processes: list[Any]
    tasks: list[Any]
    #: The thread that receives their results and pins them, if there is one.
    pinner: Any


def stateful_workers(iterator: object) -> Workers | None:
    is_known = type(iterator) is loaded(_STATEFUL_LOADER, "_StatefulMultiProcessingDataLoaderIter")
    if not (
        is_known and workers_are_processes(iterator) and has(iterator, "_index_queues", _DELIVER)
    ):
        return None
    paths = ("_workers", "_index_queues", "_pin_memory_thread")
    return Workers(*(find(iterator, path) for path in paths))


def is_signal(result: object) -> bool:
    """Whether a worker's result is an error or the end of its data, and no batch."""
    worker = find(torch.utils.data, "_utils.worker")
    kinds = find(worker, "ExceptionWrapper"), find(worker, "_IterableDatasetStopIteration")
    return None in kinds or isinstance(result, kinds)


class Fetching(NamedTuple):
    """What makes an iterator's batches: `fetcher.fetch(indices)` collates those samples."""

    fetcher: Any
    dataset: Any
    collate_fn: Any


def fetching_of(iterator: object) -> Fetching | None:
    """None unless the iterator has no workers, and fetches batches of samples by their indices."""
    fetcher: Any = find(iterator, "_dataset_fetcher") if is_workerless_iterator(iterator) else None
    is_stock = type(fetcher) is find(torch.utils.data, "_utils.fetch._MapDatasetFetcher")
    is_known = is_stock and has(fetcher, "fetch", "dataset", "collate_fn")
    if is_known and has_stock_method(fetcher, "fetch") and find(fetcher, "auto_collation"):
        return Fetching(fetcher, fetcher.dataset, fetcher.collate_fn)
    return None


def replace_fetcher(iterator: Any, fetcher: object) -> None:
    """Replaces the fetcher of an iterator that has a `Fetching`."""
    iterator._dataset_fetcher = fetcher


def replace_index_batches(iterator: Any, make: Callable[[Any], Any]) -> None:
    """Has a fresh iterator without workers take its indices from `make(its batch sampler)`."""
    sampler, batches = find(iterator, "_index_sampler"), find(iterator, "_sampler_iter")
    is_stock = type(sampler) is torch.utils.data.BatchSampler and inspect.isgenerator(batches)
    is_its_own = is_stock and inspect.getgeneratorlocals(batches).get("self") is sampler
    if is_its_own and inspect.getgeneratorstate(batches) == inspect.GEN_CREATED:
        iterator._sampler_iter = make(sampler)


def index_reader(iterator: object) -> Callable[[], Any] | None:
    """The method that gives the next batch's indices, for PyTorch's own iterator without workers.

    The iterator's `next()` only fetches those, counts the batch and names a profiler range.
    """
    is_torchs = type(iterator) is find(torch.utils.data.dataloader, "_SingleProcessDataLoaderIter")
    if is_torchs and has_stock_method(iterator, "_next_index"):
        return find(iterator, "_next_index")  # type: ignore[no-any-return]
    return None


def loaders_pinning() -> Callable[[Any], Any] | None:
    """The function that a DataLoader pins its batches with."""
    return find(torch.utils.data, "_utils.pin_memory.pin_memory")  # type: ignore[no-any-return]


def take_over_pinning(iterator: Any) -> Callable[[Any], Any] | None:
    """Stops an iterator without workers from pinning. Returns the function that it pinned with."""
    pin = loaders_pinning()
    if pin is None or not is_workerless_iterator(iterator) or not find(iterator, "_pin_memory"):
        return None
    iterator._pin_memory = False
    return pin
