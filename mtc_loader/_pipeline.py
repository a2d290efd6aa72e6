"""A prefetcher's state across epochs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ._epoch import PATIENCE, Epoch
from ._extension import _C
from ._feed import Feed, Snapshot
from ._options import CopyOptions, make_spec
from ._reader import ThreadState
from ._source import Source
from ._stats import PrefetchStats


@dataclasses.dataclass(frozen=True)
class Settings:
    device: torch.device
    depth: int
    background: bool | None
    pack_in_workers: bool
    options: CopyOptions


class Batches(Iterator[Any]):
    """The consumer's hold on an epoch. The reader has none, so a `break` ends the reading."""

    def __init__(self, epoch: Epoch, pipeline: "Pipeline") -> None:
        self._epoch = epoch
        self._pipeline = pipeline

    def __next__(self) -> Any:
        return self._epoch.next()

    def __len__(self) -> int:
        return len(self._pipeline.source.iterable)

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        self._pipeline.release(self._epoch)


class Pipeline:
    def __init__(self, iterable: Iterable[Any], settings: Settings) -> None:
        self.settings = settings
        self.source = Source(iterable, settings.options, settings.pack_in_workers)
        self.count_limit: Callable[[], float] | None = None
        self._spec = make_spec(settings.device, True, *settings.options)
        self.totals = PrefetchStats()
        # The latest epoch, and the earlier ones that somebody still holds.
        self._epochs: list[Epoch] = []

    def begin(self) -> Iterator[Any]:
        for epoch in self._epochs:
            epoch.pause(None if self.source.shares_iterator else PATIENCE)
        self._epochs = [epoch for epoch in self._epochs if not epoch.closed]
        background = self.settings.background
        if background is None:
            background = self.source.has_workers or not self.source.is_loader
        state = ThreadState(self.settings.device) if background else None
        if self._epochs and self.source.continues:
            epoch = self._epochs[-1]
            epoch.thread_state = state
            epoch.renew_limit()
        else:
            feed = Feed(self.source, self.settings.device, self._spec)
            limit = self.count_limit or self.source.length
            epoch = Epoch(feed, self.settings.depth, state, self.totals, limit)
            self._epochs.append(epoch)
        return Batches(epoch, self)

    def release(self, epoch: Epoch) -> None:
        """The consumer has let go of the epoch's iterator."""
        if self.source.continues:
            epoch.pause()
        else:
            self._close(epoch)

    def close(self) -> None:
        for epoch in self._epochs:
            self._close(epoch)
        self.source.channel = None

    def _close(self, epoch: Epoch) -> None:
        if not epoch.closed and self.source.has_workers and self.source.iterable.persistent_workers:
            # The loader may be iterated again without us, through the very same iterator.
            epoch.pause(None)
        epoch.close()

    def stats(self) -> PrefetchStats:
        stats = dataclasses.replace(self.totals, staging_bytes=_C.staging_bytes())
        if channel := self.source.channel:
            stats.slot_bytes = channel.file.slot_bytes()
            stats.pinned_slot_bytes = channel.file.pinned_bytes()
        return stats

    @property
    def snapshot(self) -> Snapshot | None:
        return self._epochs[-1].snapshot if self._epochs else None

    def source_state(self, *args: Any, **kwargs: Any) -> Any:
        """The source's `state_dict()`, as of the last batch that was delivered."""
        if snapshot := self.snapshot:
            return snapshot.restore()
        with self.source.packing():  # StatefulDataLoader starts its workers in order to answer.
            return self.source.iterable.state_dict(*args, **kwargs)

    def reposition(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method that moves the source. Batches that were read ahead are dropped."""
        for epoch in self._epochs:
            epoch.restart()
        return getattr(self.source.iterable, method)(*args, **kwargs)
