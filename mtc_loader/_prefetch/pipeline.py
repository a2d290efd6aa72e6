"""A prefetcher's passes over its source, one after another."""

import contextlib
import dataclasses
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any

import torch

from .._containers import Movement
from .._extension import _C
from .._options import Settings
from . import forks, restarts
from .feed import Feed
from .history import Snapshot
from .read_ahead import ReadAhead, passes_over
from .source import Source
from .stats import PrefetchStats
from .thread_state import ThreadState

# With a batch to spare, a reader lets this share of the last step pass before it takes the GIL, and
# at most so many seconds. The GPU may be idle until the step's first launch.
HEAD_START = (1 / 8, 0.002)

# By id, the sources that some prefetcher has taken batches from and has not delivered them.
_SHORTCHANGED: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_OWN_TO = (
    "Leaves of type {} took their own .to(), one by one. Describe a class with "
    "register_container(). A Tensor must be dense, on the CPU and without a gradient to be packed."
)
_DROPPED = (
    "A Prefetcher had read ahead of a loop that ended early, and those batches were dropped. If "
    "this source goes on where it stopped, they are lost: keep one Prefetcher open and pass "
    "continues=True. If it starts again from the beginning, pass continues=False."
)


class Batches(_C.Outlet):
    """The consumer's hold on a pass. The reader has none, so a `break` ends the reading."""

    def __init__(self, read_ahead: ReadAhead, pipeline: "Pipeline") -> None:
        self.read_ahead = read_ahead
        self.pipeline = pipeline
        super().__init__(read_ahead.feed.mailbox)

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self.pipeline.source.iterable)

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        # The garbage collector may come to this after the pass has been given a new iterator.
        if self.read_ahead.outlet() in (None, self):
            self.pipeline.release(self.read_ahead)


class _WatchedBatches(Batches):
    def __next__(self) -> Any:
        batch = super().__next__()
        if self.pipeline.host is not None:
            self.pipeline.host.on_delivery(batch)
        return batch


@dataclasses.dataclass
class Host:
    """What a trainer that has made the prefetcher itself adds to it."""

    #: How many batches the loop that is beginning will take.
    count_limit: Callable[[], float]
    on_delivery: Callable[[Any], None]


class Pipeline:
    def __init__(
        self,
        iterable: Iterable[Any],
        device: torch.device,
        settings: Settings,
        movement: Movement | None,
    ) -> None:
        self.device = device
        self.settings = settings
        self.source = Source(iterable, settings, movement)
        self.totals = _C.Totals()
        self.host: Host | None = None
        #: It stands inside a framework, which has seen to the sharding.
        self.is_inner = movement is not None
        # The latest pass, and the earlier ones that somebody still holds.
        self._passes: list[ReadAhead] = []
        self._has_dropped = False
        self._has_warned = False

    def __del__(self) -> None:
        for read_ahead in [] if sys.is_finalizing() else vars(self).get("_passes", []):
            read_ahead.close()

    def begin(self) -> Iterator[Any]:
        source = self.source
        # An old iterator that died in here would close a pass that is about to serve again.
        _held = [each.outlet() for each in self._passes]
        self._pause_all()
        self._passes = [each for each in self._passes if not each.feed.mailbox.inherited]
        latest = self._passes[-1] if self._passes and not self._passes[-1].is_over else None
        continued = latest if latest is not None and latest.can_go_on else None
        self._warn_of_a_loss(continued)
        state = ThreadState(self.device) if source.is_read_in_background else None
        if continued is not None:
            continued.go_on(state)
            return self._outlet_of(continued)
        if source.shares_iterator:
            forks.join_readers_of(source.iterable)
        iterator = source.start()
        # An iterator that is handed out twice has one position, so it gets one pass.
        if latest is not None and latest.feed.iterator is iterator:
            latest.begin_again(state)
            return self._outlet_of(latest)
        return self._outlet_of(self._new_pass(iterator, state))

    def release(self, read_ahead: ReadAhead) -> None:
        """The consumer has let go of the pass's iterator."""
        if self.source.continues:
            read_ahead.pause()
            undelivered = read_ahead.holds_batches  # The next loop may be another prefetcher's.
        else:
            undelivered = read_ahead.close()
        if undelivered:
            self._note_loss()

    def close(self) -> None:
        for read_ahead in self._passes:
            if read_ahead.close():
                self._note_loss()
        if (channel := self.source.channel) is not None:
            channel.file.trim()  # Persistent workers keep the channel.
        self.source.channel = None

    def stats(self) -> PrefetchStats:
        names = [field.name for field in dataclasses.fields(PrefetchStats)]
        totals = {name: getattr(self.totals, name) for name in names if hasattr(self.totals, name)}
        stats = PrefetchStats(**totals, staging_bytes=_C.staging_bytes())
        own_to = map(_OWN_TO.format, sorted(self.totals.own_to_types))
        stats.plain_routes = (*self.source.named_routes(stats.worker_batches), *own_to)
        if channel := self.source.channel:
            stats.slot_bytes = channel.file.slot_bytes()
            stats.pinned_slot_bytes = channel.file.pinned_bytes()
        return stats

    @property
    def snapshot(self) -> Snapshot | None:
        return self._passes[-1].snapshot if self._passes else None

    def source_state(self, *args: Any, **kwargs: Any) -> Any:
        """The source's `state_dict()`, as of the last batch that was delivered."""
        if not self.settings["track_state"]:
            raise RuntimeError(
                "this Prefetcher was made with track_state=False, so it does not know the source's "
                "state as of the last batch that it delivered"
            )
        if snapshot := self.snapshot:
            return snapshot.restore()
        with self.source.packing():  # StatefulDataLoader starts its workers in order to answer.
            return self.source.iterable.state_dict(*args, **kwargs)

    def reposition(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method that moves the source. If that fails, only a kept generator is lost."""
        self._pause_all()
        forks.join_readers_of(self.source.iterable)
        self._close_kept_generators()
        result = getattr(self.source.iterable, method)(*args, **kwargs)
        for read_ahead in passes_over(self.source.iterable):
            read_ahead.follow_move(method)
        self._forget_losses()
        return result

    def _outlet_of(self, read_ahead: ReadAhead) -> Iterator[Any]:
        outlet = read_ahead.outlet()
        if outlet is None:
            outlet = (Batches if self.host is None else _WatchedBatches)(read_ahead, self)
            read_ahead.outlet = weakref.ref(outlet)
        return outlet

    def _new_pass(self, iterator: Iterator[Any], state: ThreadState | None) -> ReadAhead:
        mailbox = _C.Mailbox(self.totals, self.settings["depth"], *HEAD_START)
        feed = Feed(self.source, self.device, mailbox)
        feed.attach(iterator)
        limit = self.source.length if self.host is None else self.host.count_limit
        for earlier in self._passes:
            earlier.retire()
            if earlier.outlet() is None:
                earlier.close()
        read_ahead = ReadAhead(feed, state, limit)
        self._passes = [*(each for each in self._passes if not each.is_over), read_ahead]
        return read_ahead

    def _pause_all(self) -> None:
        for read_ahead in passes_over(self.source.iterable):
            read_ahead.pause()

    def _close_kept_generators(self) -> None:
        """A plain loop ends its generator at the `break`. Later, a `finally` could undo a move."""
        for read_ahead in self._passes:
            is_generator = isinstance(read_ahead.feed.iterator, GeneratorType)
            if is_generator and read_ahead.outlet() is None and read_ahead.close():
                self._note_loss()

    def _note_loss(self) -> None:
        self._has_dropped = True
        with contextlib.suppress(TypeError):  # Not every source takes a weak reference.
            _SHORTCHANGED[id(self.source.iterable)] = self.source.iterable

    def _forget_losses(self) -> bool:
        """Returns whether there were any."""
        had_dropped, self._has_dropped = self._has_dropped, False
        return _SHORTCHANGED.pop(id(self.source.iterable), None) is not None or had_dropped

    def _warn_of_a_loss(self, continued: ReadAhead | None) -> None:
        iterable = self.source.iterable
        held = any(each.holds_batches for each in passes_over(iterable) if each is not continued)
        lost = (self._forget_losses() and continued is None) or held
        told = self._has_warned or self.settings["continues"] is False
        if lost and not told and not restarts.starts_afresh(iterable):
            self._has_warned = True
            warnings.warn(_DROPPED, stacklevel=4)
