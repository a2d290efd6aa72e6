"""What a prefetcher knows about its source, and how it gets a DataLoader's workers to pack."""

import contextlib
import dis
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ._channel import Channel, Selection, open_channel
from ._hand_off import PackingCollate
from ._options import CopyOptions

# Each passes on what a worker sent, unread. A subclass of one may not.
_WORKER_ITERATORS = {
    ("torch", "_MultiProcessingDataLoaderIter"),
    ("torchdata", "_StatefulMultiProcessingDataLoaderIter"),
}
_IDLE_STEPS = ("RESUME", "NOP")


def package_and_class(iterator: Iterator[Any]) -> tuple[str, str]:
    cls = type(iterator)
    return cls.__module__.partition(".")[0], cls.__name__


def comes_from_workers(iterator: Iterator[Any]) -> bool:
    return package_and_class(iterator) in _WORKER_ITERATORS


def _iter_only_returns_self(cls: Any) -> bool:
    """Many an iterator of Python's making rewinds itself in `__iter__`."""
    code = getattr(cls.__iter__, "__code__", None)
    if code is None:
        return True
    steps = [step.opname for step in dis.get_instructions(code) if step.opname not in _IDLE_STEPS]
    return len(steps) == 2 and steps[0].startswith("LOAD_FAST") and steps[1] == "RETURN_VALUE"


class Source:
    def __init__(
        self, iterable: Iterable[Any], options: CopyOptions, pack_in_workers: bool
    ) -> None:
        self.iterable: Any = iterable
        self.is_loader = isinstance(iterable, DataLoader)
        self.is_stateful = callable(getattr(iterable, "state_dict", None))
        #: A new epoch takes up where the last one stopped, so what was read ahead is its due.
        self.continues = isinstance(iterable, Iterator) and _iter_only_returns_self(type(iterable))
        self.channel: Channel | None = None
        self._options = options
        self._packs = pack_in_workers

    @property
    def has_workers(self) -> bool:
        return self.is_loader and bool(self.iterable.num_workers > 0)

    @property
    def shares_iterator(self) -> bool:
        """Whether its epochs have state in common, so that no reader may be left behind in it."""
        persistent = self.has_workers and self.iterable.persistent_workers
        return bool(persistent) or (
            not self.continues and (self.is_stateful or isinstance(self.iterable, Iterator))
        )

    @property
    def pins(self) -> bool:
        return self.is_loader and bool(self.iterable.pin_memory) and torch.cuda.is_available()

    @property
    def stages_all(self) -> bool:
        """Whether an upload takes every plain tensor through pinned memory of our own."""
        return bool(self._options.use_pinned_staging) and not self._options.exclude

    @property
    def selection(self) -> Selection | None:
        return self.channel.selection if self.channel else None

    def length(self) -> float:
        """How far to read ahead. A sampler that is read past its end draws once more."""
        sized = self.is_loader and not isinstance(self.iterable.dataset, IterableDataset)
        try:
            return len(self.iterable) if sized else math.inf
        except (NotImplementedError, TypeError):
            return math.inf

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """Workers that start in here pack their batches. The loader is as it was afterwards."""
        if self._packs and self.has_workers and self.channel is None:
            self.channel = open_channel(self._options)
            self._packs = self.channel is not None
        if self.channel is None:
            yield
            return
        loader = self.iterable
        collate_fn, pin_memory = loader.collate_fn, loader.pin_memory
        users = collate_fn.__wrapped__ if isinstance(collate_fn, PackingCollate) else collate_fn
        loader.collate_fn = PackingCollate(users, self.channel, self.pins)
        loader.pin_memory = False
        try:
            yield
        finally:
            loader.collate_fn, loader.pin_memory = collate_fn, pin_memory
