"""A prefetcher's passes over its source, one after another."""

import contextlib
import dataclasses
import math
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from time import perf_counter
from typing import Any

import torch

from .._containers import FrameworkRules
from .._devices import resolve_device
from .._extension import _C
from .._options import Settings
from .ahead import LostBatchWarning, ReadAheadPass, Snapshot, join_readers_of, passes_over
from .passes import PassIterator, PassReference
from .queues import attach, new_queue
from .read_plan import ReadPlan, plan_for
from .source import Source
from .stats import PrefetchStats

_OWN_TO = (
    "Leaves of type {} took their own .to(), one by one. Describe a class with "
    "register_container(). A Tensor must be dense, on the CPU and without a gradient to be packed."
)
_UNPACKED = (
    "{}: Most batches were not uploaded from the workers' memory. The loader's iterator is not "
    "PyTorch's own, its workers are threads or started earlier, or a batch had nothing to pack "
    "outside the dataset's shared memory. "
    "For workers that start earlier, make the loader with collate_fn=packed_collate(...) and "
    "pin_memory=False. For tensors inside a class of yours, call register_container() on import."
)
_REDONE = (
    "Pillow made images in the training process, because their files are damaged or decode "
    "unusually, or because one needs over 1 GiB."
)
_JOIN_SECONDS = 10.0
_STILL_READING = (
    "The thread that read this source ahead of an earlier loop is still blocked in it. If the "
    "source's iterators share one position, this loop may miss an item. To read on demand, remove "
    "depth and background."
)


class _WatchedIterator(PassIterator):
    def __next__(self) -> Any:
        batch = super().__next__()
        if self.pipeline.on_delivery is not None:
            self.pipeline.on_delivery(batch)
        return batch


class Pipeline:
    """Begins a prefetcher's passes, and keeps what they share."""

    def __init__(
        self,
        iterable: Iterable[Any],
        device: torch.device | None,
        settings: Settings,
        rules: FrameworkRules | None,
    ) -> None:
        #: The target as the user named it. Each loop resolves it anew.
        self.device = device
        self.settings = settings
        self.source = Source(iterable, settings, rules)
        self.totals = _C.Totals()
        #: An integration that has made the prefetcher sets this, to see each delivered batch.
        self.on_delivery: Callable[[Any], None] | None = None
        #: Whether the prefetcher is inside a framework, which has seen to the sharding.
        self.is_inner = rules is not None
        #: The loops of a framework's loader that this prefetcher stands inside.
        self.outer_loops: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._dropped = LostBatchWarning(self.source)
        # The queues of the passes that are read on demand. Only their iterators keep them alive.
        self._queues: set[weakref.ref[_C.BatchQueue]] = set()
        # The open passes that read ahead, or that keep their iterator for the next loop.
        self._ahead: list[ReadAheadPass] = []
        # The latest pass if it is a ReadAheadPass, and otherwise its plan.
        self._latest: ReadAheadPass | ReadPlan | None = None

    def __del__(self) -> None:
        for read_ahead in [] if sys.is_finalizing() else vars(self).get("_ahead", []):
            read_ahead.close()

    def begin(self) -> Iterator[Any]:
        began = perf_counter()
        try:
            return self._begin()
        finally:
            self.totals.add_wait(perf_counter() - began, True)

    def close(self) -> None:
        for loop in list(self.outer_loops):
            with contextlib.suppress(ValueError):  # Another thread is in it, and will find the end.
                loop.close()
        for read_ahead in self._ahead:
            read_ahead.close()
        for queue in self._open_queues():
            queue.close()
        if (channel := self.source.channel) is not None:
            channel.file.wants_images = False
            channel.file.trim()  # Persistent workers keep the channel.
        self.source.channel = None

    def stats(self) -> PrefetchStats:
        names = [field.name for field in dataclasses.fields(PrefetchStats)]
        totals = {name: getattr(self.totals, name) for name in names if hasattr(self.totals, name)}
        stats = PrefetchStats(**totals, staging_bytes=_C.staging_bytes())
        stats.plain_routes = tuple(map(_OWN_TO.format, sorted(self.totals.own_to_types)))
        # A few unpacked batches are normal, because the loader may have received them before it was
        # wrapped. Only a majority is reported.
        if self.source.expects_packets and stats.batches > 2 * stats.worker_batches:
            name = type(self.source.iterable).__name__
            stats.plain_routes = (_UNPACKED.format(name), *stats.plain_routes)
        notes = self.source.images.notes + Counter({_REDONE: self.totals.redone_images})
        stats.plain_routes += tuple(f"{why} Images: {n}." for why, n in notes.most_common())
        if plan := self._latest.plan if isinstance(self._latest, ReadAheadPass) else self._latest:
            stats.read_plan, stats.untried_options = plan.reason, plan.untried_options
        if channel := self.source.channel:
            stats.slot_bytes = channel.file.slot_bytes()
            stats.pinned_slot_bytes = channel.file.pinned_bytes()
        return stats

    @property
    def snapshot(self) -> Snapshot | None:
        """The state as of the last delivery, or None if that is the source's own state."""
        return self._latest.snapshot if isinstance(self._latest, ReadAheadPass) else None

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
        """Calls a method of the source such as `seek`, and drops what was read ahead.

        If the call fails, the batches stay. A generator that `continues` had kept is closed anyway.
        """
        iterable = self.source.iterable
        for read_ahead in passes_over(iterable):
            read_ahead.pause()
        join_readers_of(iterable)
        for read_ahead in self._ahead:
            read_ahead.close_kept_generator()
        result = getattr(iterable, method)(*args, **kwargs)
        for read_ahead in passes_over(iterable):
            read_ahead.follow_repositioning()
        self._dropped.forget()
        return result

    def _begin(self) -> Iterator[Any]:
        source = self.source
        source.device = resolve_device(self.device)
        for queue in self._open_queues():
            queue.stop_uploads()  # Persistent workers are about to serve the new pass.
        others = passes_over(source.iterable)
        for read_ahead in others:
            read_ahead.pause()
        latest = self._latest if isinstance(self._latest, ReadAheadPass) else None
        # The reference keeps an old iterator that dies meanwhile from closing the pass.
        reference = None if latest is None else PassReference(latest)
        if latest is not None and latest.can_go_on:
            self._dropped.forget()
            latest.go_on()
            return self._iterator_of(latest.queue, reference)
        self._dropped.warn(any(each.holds_batches for each in others))
        # Any other source may or may not give each iterator a position of its own.
        has_one_position = source.is_stateful or isinstance(source.iterable, Iterator)
        if not join_readers_of(source.iterable, math.inf if has_one_position else _JOIN_SECONDS):
            warnings.warn(_STILL_READING, stacklevel=4)
        iterator = source.start()
        # An iterator that is handed out twice has one position, so it gets one pass.
        if latest is not None and latest.is_open and latest.iterator is iterator:
            latest.begin_again()
            return self._iterator_of(latest.queue, reference)
        del reference
        return self._new_pass(iterator)

    def _new_pass(self, iterator: Iterator[Any]) -> Iterator[Any]:
        for earlier in self._ahead:
            earlier.retire()
        self._ahead = [each for each in self._ahead if each.is_open]
        plan = plan_for(self.source, iterator)
        if plan.lead > 0 or self.settings["continues"]:
            self._latest = ReadAheadPass(self.source, self.totals, self._dropped, iterator, plan)
            self._ahead.append(self._latest)
            return self._iterator_of(self._latest.queue, PassReference(self._latest))
        self._latest, queue = plan, new_queue(self.source, self.totals)
        attach(queue, self.source, iterator, plan)
        self._queues.add(weakref.ref(queue, self._queues.discard))
        return self._iterator_of(queue, None)

    def _iterator_of(self, queue: _C.BatchQueue, reference: PassReference | None) -> Iterator[Any]:
        iterator = (PassIterator if self.on_delivery is None else _WatchedIterator)(queue, self)
        iterator.reference = reference
        return iterator

    def _open_queues(self) -> list[_C.BatchQueue]:
        """The queues of on-demand passes, without those that a forked child has inherited."""
        queues = (reference() for reference in self._queues.copy())
        return [queue for queue in queues if queue is not None and not queue.inherited]
