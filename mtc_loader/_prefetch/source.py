"""What a prefetcher knows about its source."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .. import _compat
from .._containers import FrameworkRules
from .._devices import CPU
from .._images import ImageDemand, demand
from .._options import Settings, cast_keys
from .._workers import (
    Channel,
    can_pack,
    guard_packets,
    join_running_workers,
    open_channel,
    packing_workers,
    starts_processes,
)
from .adapters import ADAPTERS
from .restarts import goes_on


class Source:
    def __init__(
        self,
        iterable: Iterable[Any],
        settings: Settings,
        rules: FrameworkRules | None,
    ) -> None:
        """`rules` are given where the prefetcher moves batches in a framework's place."""
        self.iterable: Any = iterable
        #: The target of the latest loop.
        self.device = CPU
        #: The keys of `dtype` that have matched nothing, and have not been warned of.
        self.unmatched_keys = cast_keys(settings)
        self.images = ImageDemand()
        self.settings = settings
        self.rules = rules
        self.is_loader = isinstance(iterable, DataLoader)
        self._look_inside()
        self.is_stateful = callable(getattr(iterable, "state_dict", None))
        self.channel: Channel | None = None
        #: An iterator that somebody else has begun, for the next pass to go on with.
        self.adopted: Iterator[Any] | None = None
        self._packs: bool = settings["pack_in_workers"]

    def _look_inside(self) -> None:
        source = self.iterable
        behind = [adapter.loader_behind(source) for adapter in ADAPTERS]
        self._behind: Any = next((each for each in behind if each is not None), None)
        #: The DataLoader that the batches come from, if there is one.
        self.loader: Any = source if self.is_loader else self._behind
        self._keeper = next(filter(None, (each.keeper_of(source) for each in ADAPTERS)), None)
        inside = [each for adapter in ADAPTERS for each in adapter.loaders_inside(source)]
        self._packers = [x for x in (self.loader, *inside) if x is not None and can_pack(x)]

    @cached_property
    def is_plain_iterator(self) -> bool:
        """Whether `iter(source)` only returns the source, so that a second loop goes on."""
        return goes_on(self.iterable)

    @property
    def has_workers(self) -> bool:
        return self.loader is not None and bool(self.loader.num_workers > 0)

    @property
    def has_worker_processes(self) -> bool:
        return self.has_workers and starts_processes(self.loader)

    @property
    def has_persistent_workers(self) -> bool:
        keeps_its_iterator = self.is_loader and self._keeper is not None
        return self.has_workers and bool(self.loader.persistent_workers or keeps_its_iterator)

    @property
    def expects_packets(self) -> bool:
        return bool(self.settings["pack_in_workers"] and (self.has_workers or self._packers))

    @property
    def pins(self) -> bool:
        return _pins(self.loader)

    def length_of_iterator(self) -> int:
        """The `len()` of our iterator. Only a DataLoader with indices has one, as in PyTorch."""
        if self.is_loader and not isinstance(self.loader.dataset, IterableDataset):
            with contextlib.suppress(NotImplementedError):
                return len(self.iterable)
        raise TypeError("only the iterator of a DataLoader with indices has a len()")

    def passes_workers_on(self, iterator: object) -> bool:
        """Whether only PyTorch's code and ours sees a worker's batch before `iterator` gives it."""
        if self._behind is not None:
            return self.has_worker_processes and _compat.dataloader.worker_iterators_are_stock()
        is_stock = _compat.dataloader.workers_are_processes(
            iterator
        ) and _compat.dataloader.hands_on_unread(iterator)
        return self.has_workers and is_stock

    def start(self) -> Iterator[Any]:
        """Calls `iter(source)`. Any workers that this starts will pack their batches."""
        self._look_inside()  # A pipeline can be given more stages at any time.
        iterator, self.adopted = self.adopted, None
        with self.packing():
            iterator = iter(self.iterable) if iterator is None else iterator
        if self._packs and self.channel is not None:
            join_running_workers(iterator, self.loader, self.channel, self.pins)
        return iterator

    def with_late_workers(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Wraps the iterator where needed, so that workers pack even if `next()` starts them."""
        if not self._packers or not self._packs or _compat.dataloader.is_loaders_iterator(iterator):
            return iterator
        return _StartingWorkers(self, iterator)

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """Workers that start inside this context pack their batches."""
        owners = self._packers if self._packs else []
        if owners and self.channel is None:
            self.channel = open_channel(self.settings)
            self._packs = self.channel is not None
        self.images.from_loader = self.loader is not None and demand.renders_on(self.device)
        if self.channel is not None:
            self.channel.file.wants_images = self.images.from_loader
        with contextlib.ExitStack() as stack:
            for owner in owners:
                if self.channel is not None:
                    stack.enter_context(packing_workers(owner, self.channel, _pins(owner)))
            yield

    def guard_kept_iterator(self) -> None:
        """Wraps the iterator that the source keeps, so that no other reader gets its packets."""
        if self._keeper is not None:
            guard_packets(getattr(*self._keeper))


class _StartingWorkers(Iterator[Any]):
    """A loader whose `__iter__` is a generator starts its workers at the first `next()`.

    A pipeline around loaders may start workers at any `next()`.
    """

    def __init__(self, source: Source, iterator: Iterator[Any]) -> None:
        self._source = source
        self._iterator = iterator
        self._may_start_workers = True

    def __next__(self) -> Any:
        source = self._source
        if not self._may_start_workers:
            return next(self._iterator)
        self._may_start_workers = not source.is_loader
        try:
            with source.packing():
                return next(self._iterator)
        finally:
            source.guard_kept_iterator()


def _pins(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.pin_memory and torch.cuda.is_available()
