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
from .._containers import Movement
from .._options import Settings
from .._workers import (
    Channel,
    Unpacking,
    can_pack,
    join_running_workers,
    open_channel,
    packing_workers,
)
from . import restarts, samplers
from .adapters import ADAPTERS
from .disposal import dispose

_UNPACKED = (
    "Most batches were not uploaded from the workers' memory. The loader's iterator is not "
    "PyTorch's own, its workers are threads or started earlier, or a batch had nothing to pack. "
    "For workers that start earlier, make the loader with collate_fn=packed_collate(...) and "
    "pin_memory=False. For tensors inside a class of yours, call register_container() on import."
)

_SEEN = (
    "The source is read on demand, because its code runs in this process, where reading ahead "
    "could change what it draws or sees. Give it workers and one of PyTorch's samplers, or pass "
    "background=True if that does not matter."
)

_ASKED = (
    "The source is read on demand, because a checkpoint that asked it for its state would be "
    "ahead. Pass background=True if your own code never asks it, but only the prefetcher."
)


class Source:
    def __init__(
        self, iterable: Iterable[Any], settings: Settings, movement: Movement | None
    ) -> None:
        """With a `movement`, the prefetcher stands inside a framework."""
        self.iterable: Any = iterable
        self.settings = settings
        self.movement = movement
        self.is_loader = isinstance(iterable, DataLoader)
        self._look_inside()
        self.is_stateful = callable(getattr(iterable, "state_dict", None))
        #: What was read ahead at a `break` begins the next loop.
        self.continues: bool = settings["continues"]
        if self.continues is None:
            self.continues = restarts.goes_on(iterable)
        self.channel: Channel | None = None
        #: An ordered set of the sentences for `PrefetchStats.plain_routes`.
        self.plain_routes: dict[str, None] = {}
        #: Those that came from workers the ordinary way.
        self.unpacked_batches = 0
        #: An iterator that somebody else has begun, for the next pass to go on with.
        self.adopted: Iterator[Any] | None = None
        #: A framework promises the same numbers, and the user has not asked to read ahead.
        self._keeps_numbers = movement is not None and not settings["background"]
        self.set_pace(hides_state=False)
        self._packs: bool = settings["pack_in_workers"]

    def __del__(self) -> None:
        if (
            "_packs" in vars(self)
            and not sys.is_finalizing()
            and self.may_own_workers(self.iterable)
        ):
            dispose([vars(self).pop(name) for name in ("iterable", "loader", "_behind", "_inside")])

    def set_pace(self, hides_state: bool) -> None:
        """With `hides_state`, a wrapping loader answers for the source's state."""
        reasons = {_SEEN: self._keeps_numbers and not self._is_read_unseen()}
        reasons[_ASKED] = self._keeps_numbers and self.is_stateful and not hides_state
        self.plain_routes = {reason: None for reason, holds in reasons.items() if holds}
        self.waits_for_demand = any(reasons.values())
        #: One that is never ahead is asked itself, and so shows what a hook has changed in it.
        self.is_tracked: bool = (
            self.is_stateful and self.settings["track_state"] and not self.waits_for_demand
        )

    def _look_inside(self) -> None:
        source = self.iterable
        behind = [adapter.loader_behind(source) for adapter in ADAPTERS]
        self._behind: Any = next((each for each in behind if each is not None), None)
        #: The DataLoader that the batches come from, if there is one.
        self.loader: Any = source if self.is_loader else self._behind
        self._keeper = next(filter(None, (each.keeper_of(source) for each in ADAPTERS)), None)
        inside = [each for adapter in ADAPTERS for each in adapter.loaders_inside(source)]
        self._inside = list(filter(can_pack, inside))

    def _is_read_unseen(self) -> bool:
        """Whether no code of the user's runs in this process as a batch is read."""
        if not self.has_workers:
            return type(self.iterable) in (list, tuple)
        loader = self.loader
        is_stock = self._behind is not None or type(loader).__iter__ is DataLoader.__iter__
        if not is_stock and not any(adapter.is_like_torchs(loader) for adapter in ADAPTERS):
            return False
        return isinstance(loader.dataset, IterableDataset) or samplers.draws_at_its_start(loader)

    def may_own_workers(self, part: object) -> bool:
        """For the source or its iterator. A generator that a thread of ours ran may end on one."""
        hides_them = isinstance(part, GeneratorType) and self.is_read_in_background
        return self.has_workers or hides_them or _compat.is_worker_iterator(part)

    @property
    def is_read_in_background(self) -> bool:
        background: bool | None = self.settings["background"]
        if background is None:
            return (self.has_workers or not self.is_loader) and not self.waits_for_demand
        return background

    @property
    def suits_any_thread(self) -> bool:
        return self.settings["background"] is None and type(self.iterable) in (list, tuple)

    @property
    def has_workers(self) -> bool:
        return self.loader is not None and bool(self.loader.num_workers > 0)

    @property
    def has_persistent_workers(self) -> bool:
        return self.has_workers and bool(self.loader.persistent_workers or self._keeper)

    @property
    def shares_iterator(self) -> bool:
        """Whether its epochs have state in common, so that no reader may be left behind in it."""
        has_position = self.is_stateful or isinstance(self.iterable, Iterator)
        return self.has_persistent_workers or (has_position and not restarts.goes_on(self.iterable))

    @property
    def keeps_its_order(self) -> bool:
        """Whether its loader holds an iterator, and so may go on using what the sampler drew."""
        held = sum(isinstance(value, Iterator) for value in vars(self.loader).copy().values())
        return held > (_compat.kept_iterator(self.loader) is not None)  # PyTorch rewinds that one.

    @property
    def pins(self) -> bool:
        return _pins(self.loader)

    @property
    def passes_workers_on(self) -> bool:
        """Whether its own iterator stands between us and worker processes, and looks at nothing."""
        return self._behind is not None and self.has_workers and can_pack(self.loader)

    @property
    def starts_workers_late(self) -> bool:
        """Whether any pull may start workers."""
        return not self.is_loader and (self.has_workers or bool(self._inside))

    def kept_iterator(self) -> Any:
        """The iterator of workers that outlive a pass, or None."""
        if self._keeper is None:
            return _compat.kept_iterator(self.loader)
        kept = getattr(self.iterable, self._keeper)
        return kept.iterator if isinstance(kept, Unpacking) else kept

    def guard_kept_iterator(self) -> None:
        """It may hold packets that came early, which nobody else must see."""
        if self._keeper is not None and (kept := self.kept_iterator()) is not None:
            setattr(self.iterable, self._keeper, Unpacking(kept))

    def named_routes(self, packed_batches: int) -> list[str]:
        routes = list(self.plain_routes.copy())
        # A few are no sign of anything: an earlier loop of the user's may have received them.
        if self.unpacked_batches > packed_batches:
            routes.append(_UNPACKED)
        return [f"{type(self.iterable).__name__}: {route}" for route in routes]

    def generators(self) -> list[torch.Generator]:
        """The random generators that a DataLoader was given for itself."""
        loader = self.loader
        if not isinstance(loader, DataLoader):
            return []
        batchers = samplers.chain_of(loader)
        owners = (loader, loader.sampler, *batchers, getattr(batchers[-1], "sampler", None))
        found = {id(each): each for each in (getattr(x, "generator", None) for x in owners)}
        found.pop(id(torch.default_generator), None)
        return [each for each in found.values() if isinstance(each, torch.Generator)]

    def length(self) -> float:
        """How far to read ahead. A sampler that is read past its end draws once more."""
        sized = self.is_loader and not isinstance(self.iterable.dataset, IterableDataset)
        try:
            return min(len(self.iterable) if sized else math.inf, self.unseen_length())
        except (NotImplementedError, TypeError):
            return math.inf

    def unseen_length(self) -> float:
        """Inside a framework, the pull that runs a sampler out must come at its plain time."""
        loader = self.loader
        if not (self._keeps_numbers and self.has_workers and samplers.draws_at_its_end(loader)):
            return math.inf
        # Its workers are given indices ahead, and a sampler that shards takes one batch more.
        lead = loader.prefetch_factor * loader.num_workers + 2
        return max(len(samplers.chain_of(loader)[0]) - lead, 0)

    def start(self) -> Iterator[Any]:
        self._look_inside()  # A pipeline can be given more stages at any time.
        iterator, self.adopted = self.adopted, None
        with self.packing():
            iterator = iter(self.iterable) if iterator is None else iterator
        if self._packs and self.channel is not None:
            join_running_workers(iterator, self.channel, self.pins)
        return iterator

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """Workers that start in here pack their batches."""
        owners = [self.loader, *self._inside] if self._packs else []
        owners = [each for each in owners if each is not None and can_pack(each)]
        if owners and self.channel is None:
            self.channel = open_channel(self.settings)
            self._packs = self.channel is not None
        with contextlib.ExitStack() as stack:
            for owner in owners:
                if self.channel is not None:
                    stack.enter_context(packing_workers(owner, self.channel, _pins(owner)))
            yield


def _pins(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.pin_memory and torch.cuda.is_available()
