"""What a prefetcher knows about its source, and how it gets a DataLoader's workers to pack."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ._channel import Channel, Selection, open_channel
from ._hand_off import PackingCollate
from ._options import CopyOptions

# Each passes on what a worker sent, unread. A subclass of one may not.
_WORKER_ITERATORS = {
    ("torch", "_MultiProcessingDataLoaderIter"),
    ("torchdata", "_StatefulMultiProcessingDataLoaderIter"),
}


def comes_from_workers(iterator: Iterator[Any]) -> bool:
    cls = type(iterator)
    return (cls.__module__.partition(".")[0], cls.__name__) in _WORKER_ITERATORS


class Source:
    def __init__(
        self, iterable: Iterable[Any], options: CopyOptions, pack_in_workers: bool
    ) -> None:
        self.iterable: Any = iterable
        self.is_loader = isinstance(iterable, DataLoader)
        self.is_stateful = callable(getattr(iterable, "state_dict", None))
        self.channel: Channel | None = None
        self._options = options
        self._packs = pack_in_workers

    @property
    def continues(self) -> bool:
        """Whether a new epoch takes up where the last one stopped, so that read-ahead is its due."""
        rewinds = hasattr(self.iterable, "reset") or hasattr(self.iterable, "seek")
        return isinstance(self.iterable, Iterator) and not rewinds

    @property
    def has_workers(self) -> bool:
        return self.is_loader and bool(self.iterable.num_workers > 0)

    @property
    def pins(self) -> bool:
        return self.is_loader and bool(self.iterable.pin_memory) and torch.cuda.is_available()

    @property
    def selection(self) -> Selection | None:
        return self.channel.selection if self.channel else None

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
