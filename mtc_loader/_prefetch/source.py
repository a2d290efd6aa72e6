"""What a prefetcher knows about its source."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .. import _compat
from .._options import Settings
from .._workers import Channel, can_pack, open_channel, packing_workers
from . import restarts
from .disposal import dispose


class Source:
    def __init__(self, iterable: Iterable[Any], settings: Settings) -> None:
        self.iterable: Any = iterable
        self.settings = settings
        self.is_loader = isinstance(iterable, DataLoader)
        self.is_stateful = callable(getattr(iterable, "state_dict", None))
        self.is_tracked: bool = self.is_stateful and settings["track_state"]
        #: What was read ahead at a `break` begins the next loop.
        self.continues: bool = settings["continues"]
        if self.continues is None:
            self.continues = restarts.goes_on(iterable)
        self.channel: Channel | None = None
        #: An ordered set of the sentences for `PrefetchStats.plain_routes`.
        self.plain_routes: dict[str, None] = {}
        self._packs: bool = settings["pack_in_workers"]

    def __del__(self) -> None:
        if (
            "_packs" in vars(self)
            and not sys.is_finalizing()
            and self.may_own_workers(self.iterable)
        ):
            dispose([vars(self).pop("iterable")])

    def may_own_workers(self, part: object) -> bool:
        """For the source or its iterator. A generator that a thread of ours ran may end on one."""
        hides_them = isinstance(part, GeneratorType) and self.is_read_in_background
        return self.has_workers or hides_them or _compat.is_worker_iterator(part)

    @property
    def is_read_in_background(self) -> bool:
        background: bool | None = self.settings["background"]
        return (self.has_workers or not self.is_loader) if background is None else background

    @property
    def has_workers(self) -> bool:
        return self.is_loader and bool(self.iterable.num_workers > 0)

    @property
    def has_persistent_workers(self) -> bool:
        return self.has_workers and bool(self.iterable.persistent_workers)

    @property
    def shares_iterator(self) -> bool:
        """Whether its epochs have state in common, so that no reader may be left behind in it."""
        has_position = self.is_stateful or isinstance(self.iterable, Iterator)
        return self.has_persistent_workers or (has_position and not restarts.goes_on(self.iterable))

    @property
    def pins(self) -> bool:
        return self.is_loader and bool(self.iterable.pin_memory) and torch.cuda.is_available()

    def generators(self) -> list[torch.Generator]:
        """The random generators that a DataLoader was given for itself."""
        if not self.is_loader:
            return []
        loader = self.iterable
        batcher = loader.batch_sampler
        owners = (loader, loader.sampler, batcher, getattr(batcher, "sampler", None))
        found = {id(each): each for each in (getattr(x, "generator", None) for x in owners)}
        found.pop(id(torch.default_generator), None)
        return [each for each in found.values() if isinstance(each, torch.Generator)]

    def length(self) -> float:
        """How far to read ahead. A sampler that is read past its end draws once more."""
        sized = self.is_loader and not isinstance(self.iterable.dataset, IterableDataset)
        try:
            return len(self.iterable) if sized else math.inf
        except (NotImplementedError, TypeError):
            return math.inf

    def start(self) -> Iterator[Any]:
        with self.packing():
            iterator: Iterator[Any] = iter(self.iterable)
        return iterator

    def packing(self) -> contextlib.AbstractContextManager[None]:
        """Workers that start in here pack their batches."""
        if not (self._packs and self.has_workers and can_pack(self.iterable)):
            return contextlib.nullcontext()
        self.channel = self.channel or open_channel(self.settings)
        if self.channel is None:
            self._packs = False
            return contextlib.nullcontext()
        return packing_workers(self.iterable, self.channel, self.pins)
