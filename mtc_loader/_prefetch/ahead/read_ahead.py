"""One pass that reads ahead, or whose iterator is kept for the next loop."""

import atexit
import multiprocessing.util  # noqa: F401  Its exit handler ends workers, and must run after ours.
import warnings
import weakref
from collections.abc import Iterator
from inspect import GEN_CLOSED, getgeneratorstate
from types import GeneratorType
from typing import Any

from ... import _compat
from ..._extension import _C
from ..adapters import ADAPTERS
from ..queues import attach, new_queue
from ..read_plan import ReadPlan, plan_for
from ..source import Source
from .disposal import dispose
from .dropped import LostBatchWarning
from .reader import Reader
from .snapshots import Snapshot, StateSnapshots

_ENDED_EARLY = (
    "This loop's iterator had been read to its end before the source was repositioned, so the "
    "loop ends here. Begin a new loop, or pass continues=True if iter(source) keeps the source's "
    "position."
)

# Unlike a WeakSet, this can be copied while another thread adds to it.
_ALL: "set[weakref.ref[ReadAheadPass]]" = set()


class ReadAheadPass:
    """The queue owns the batches in flight. This class starts, stops and redirects the reading.

    A paused queue calls `_advance` from the consumer's next `next()`, so a pause needs no undoing.
    In a forked child the pass counts as closed, since its thread and its copies are the parent's.
    """

    def __init__(
        self,
        source: Source,
        totals: _C.Totals,
        dropped: LostBatchWarning,
        iterator: Iterator[Any],
        plan: ReadPlan,
    ) -> None:
        self.source = source
        self.plan = plan
        self.iterator: Iterator[Any] | None = iterator
        #: How many of the consumer's iterators deliver this pass.
        self.references = 0
        continues = source.settings["continues"]
        self._continues: bool = source.is_plain_iterator if continues is None else continues
        self._dropped = dropped
        self._is_closed = self._was_repositioned = False
        # Whether the next `iter(source)` will begin at a state that has been loaded.
        self._is_superseded = False
        # If the iterator ends after exactly so many deliveries, a plain loop would have had more
        # batches.
        self._restarts_at: int | None = None
        self._states = StateSnapshots(source)
        is_tracked = source.is_stateful and source.settings["track_state"] and plan.lead > 0
        self._is_tracked = self._states.is_current = is_tracked
        record = self._record if is_tracked else None
        self.queue = new_queue(source, totals, self._advance, record)
        self._reader = Reader(self.queue, source)
        attach(self.queue, source, iterator, plan)
        _ALL.add(weakref.ref(self, _ALL.discard))

    @property
    def is_open(self) -> bool:
        return not self._is_closed and not self.queue.inherited

    @property
    def holds_batches(self) -> bool:
        """Whether it has read batches that a new loop over the source would skip."""
        return self.is_open and self.queue.undelivered > 0 and not self._is_superseded

    @property
    def can_go_on(self) -> bool:
        """Whether the next loop can go on with this pass, without calling `iter(source)`."""
        is_in_place = not self._was_repositioned or self.source.is_plain_iterator
        return self.is_open and self._continues and is_in_place

    @property
    def snapshot(self) -> Snapshot | None:
        """The state as of the last delivery, or None if that is the source's own state."""
        return self._states.as_of(self.queue.delivered)

    def pause(self) -> None:
        """Stops reading the source, and keeps what was read ahead."""
        if self.is_open:
            self._reader.stop(self.queue)
            self.queue.stop_uploads()
            self.queue.forget_last_delivery()

    def leave(self) -> None:
        """Is called when the consumer has dropped its last iterator of this pass."""
        if not self._continues:
            self.close()
            return
        self.pause()
        if self.holds_batches:
            self._dropped.note()  # The next loop may be another prefetcher's.

    def go_on(self) -> None:
        """Begins another loop where the last one stopped. If that was the end, it begins anew."""
        self._reader.take_thread_state()
        if not self.source.is_plain_iterator:
            self._restarts_at = self.queue.delivered

    def begin_again(self) -> None:
        """Is called when `iter(source)` has rewound this pass's iterator and returned it again."""
        self.queue.drop()
        self._states.forget()
        self._read_from(self.iterator)

    def follow_repositioning(self) -> None:
        """Is called when a method such as `load_state_dict()` has repositioned the source."""
        self._was_repositioned = True
        self._is_superseded = any(x.repositions_at_iter(self.source.iterable) for x in ADAPTERS)
        if self._is_superseded:
            return
        self._states.forget()
        if not self.is_open:
            return
        # Without us, the iterator would not have met its end or a fatal error yet.
        iterator, delivered = self.iterator, self.queue.delivered
        died = isinstance(iterator, GeneratorType) and getgeneratorstate(iterator) == GEN_CLOSED
        ran_out = self.queue.has_ended or died or self._restarts_at == delivered
        self._restarts_at = delivered if ran_out and iterator is not self.source.iterable else None
        self.queue.drop()
        self.plan = plan_for(self.source, iterator, was_repositioned=True)
        self._states.is_current &= self.plan.lead > 0

    def retire(self) -> None:
        """Is called when another pass begins, which the source's state describes from then on."""
        self._states.is_current = False
        self._states.forget()
        if self.references == 0:
            self.close()
            self._dropped.forget()

    def close_kept_generator(self) -> None:
        """Ends a generator as its `break` would have. Later, its `finally` could undo a seek."""
        if isinstance(self.iterator, GeneratorType) and self.references == 0:
            self.close()

    def close(self) -> None:
        if not self.is_open:
            return
        self._is_closed = True
        self._reader.stop(self.queue)
        if self.queue.undelivered and not self._is_superseded:
            self._dropped.note()
        self.queue.close()
        last_reference: list[object] = [self.iterator]
        self.iterator = None
        # A generator that a thread of ours has run may end on one, and may hide a loader.
        hides_workers = self.plan.on_thread and isinstance(last_reference[0], GeneratorType)
        if hides_workers or (
            self.plan.lead and _compat.dataloader.is_worker_iterator(last_reference[0])
        ):
            dispose(last_reference)

    def _advance(self) -> None:
        """The queue calls this from `next()`, after a pause or once all has been delivered.

        The call can be repeated after an interrupt.
        """
        queue, plan = self.queue, self.plan
        if self._is_closed:  # Another thread is closing the pass, or was interrupted at that.
            queue.close()
        elif not queue.has_ended or queue.size > 0:
            self._states.record_start(queue.delivered)
            queue.read_ahead(plan.lead, plan.limit, plan.on_thread and not queue.has_ended)
            if queue.is_read_by_thread:
                self._reader.start()
        elif self._restarts_at == queue.delivered and self._continues:
            self._reader.stop(queue)
            self._read_from(self.source.start())
        else:
            if self._restarts_at == queue.delivered:
                warnings.warn(_ENDED_EARLY, stacklevel=2)
            self._states.forget()
            self.close()

    def _read_from(self, iterator: Any) -> None:
        self.iterator, self.plan = iterator, plan_for(self.source, iterator)
        self._reader.take_thread_state()
        attach(self.queue, self.source, iterator, self.plan)
        self._states.is_current = self._is_tracked
        self._was_repositioned, self._is_superseded, self._restarts_at = False, False, None

    def _record(self, entries: int) -> None:
        self._states.record(entries, self.queue.delivered)


def _all_passes() -> list[ReadAheadPass]:
    return [each for reference in _ALL.copy() if (each := reference()) is not None]


def passes_over(iterable: object) -> list[ReadAheadPass]:
    """The passes that any prefetcher has over this source."""
    return [each for each in _all_passes() if each.source.iterable is iterable]


@atexit.register
def _close_all() -> None:
    """A reader that is inside C++ when the interpreter ends would abort the process."""
    for each in _all_passes():
        each.close()
