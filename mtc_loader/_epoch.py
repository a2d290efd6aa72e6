"""One pass over a source, with its batches in flight."""

import atexit
import multiprocessing.util  # noqa: F401  Its exit handler ends workers, so it must follow ours.
import os
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from ._feed import Entry, Feed, Snapshot
from ._reader import Reader, ThreadState
from ._stats import PrefetchStats

# How long a reader may be held by its source before it is left behind, in seconds.
PATIENCE = 1.0
# The longest that a reader with batches in hand lets the consumer go first, in seconds.
_LONGEST_HEAD_START = 0.002

_EPOCHS: "weakref.WeakSet[Epoch]" = weakref.WeakSet()


class Epoch:
    """The entries in the queue, the head and a pull under way are never more than `depth`."""

    def __init__(
        self,
        feed: Feed,
        depth: int,
        thread_state: ThreadState | None,
        stats: PrefetchStats,
        count_limit: Callable[[], float],
    ) -> None:
        """Without a `thread_state`, the consumer's own thread reads the source.

        `count_limit` says, at the first batch, how many the consumer will take. Past those the
        source is read on demand alone.
        """
        self.thread_state = thread_state
        self.closed = False
        #: The source's state after the last batch delivered. None while its own is right.
        self.snapshot: Snapshot | None = None
        self._feed = feed
        self._depth = depth
        self._stats = stats
        self._count_limit = count_limit
        self._limit: float | None = None
        self._entries: SimpleQueue[Entry | None] = SimpleQueue()
        # The next entry. It stays here if Ctrl-C interrupts its delivery.
        self._head: Entry | None = None
        self._reader: Reader | None = None
        self._halted = False
        self._delivered_at: float | None = None
        self._process = os.getpid()
        _EPOCHS.add(self)

    def next(self) -> Any:
        began = perf_counter()
        if self._process != os.getpid():
            raise RuntimeError("this iterator was made before a fork, and belongs to the parent")
        if self._limit is None:
            self._limit = self._feed.pulled + self._count_limit()
            self.snapshot = self.snapshot or self._feed.snapshot()
        if self._head is None and not self.closed:
            self._head = self._fetch()
        entry = self._head
        if entry is None or (entry.copy is None and entry.error is None):
            self.snapshot = None if entry else self.snapshot
            self.close()
            raise StopIteration
        head_start = self._head_start(began)
        try:
            batch = self._open(entry)
        except BaseException as error:
            if entry.error is not None or isinstance(error, Exception):
                self._pass(entry, 0.0)
            del entry  # It holds the error, whose traceback holds this frame.
            raise
        self._pass(entry, head_start)
        self._count(entry, began)
        return batch

    def pause(self, patience: float | None = PATIENCE) -> None:
        """Stops reading ahead. What has been read stays, and `next()` goes on from there."""
        reader = self._reader
        if reader is not None and self._process == os.getpid():
            reader.stop(patience)
        self._delivered_at = None

    def restart(self) -> None:
        """Forgets what was read ahead, for a source that is being rewound."""
        self.pause(None)
        self._discard()
        self._reader, self._limit, self.snapshot = None, None, None

    def renew_limit(self) -> None:
        self._limit = None

    def close(self) -> None:
        if self.closed or self._process != os.getpid():
            return
        self.closed = True
        self.pause()
        self._feed.close()
        self._discard()
        self._entries.put(None)  # Wakes a consumer on another thread.

    def _discard(self) -> None:
        self._head, self._halted = None, False
        while not self._entries.empty():
            self._entries.get()

    def _fetch(self) -> Entry | None:
        assert self._limit is not None
        if self.thread_state is None:
            if self._entries.empty():
                self._pull_here()
            return self._entries.get()
        while not self.closed:
            if self._reader is None:
                self._reader = Reader(
                    self._feed, self._entries, self.thread_state, self._depth, self._limit
                )
            if (entry := self._entries.get()) is not None:
                return entry
            self._reader = None
        return None

    def _pull_here(self) -> None:
        entry = self._feed.pull()
        self._halted = entry.copy is None
        try:
            if entry.error is not None and not isinstance(entry.error, Exception):
                self._halted = False
                raise entry.error  # Ctrl-C does not wait its turn.
            self._entries.put(entry)
        finally:
            del entry

    def _open(self, entry: Entry) -> Any:
        try:
            if entry.error is not None:
                raise entry.error
            assert entry.copy is not None
            assert self._limit is not None
            while self.thread_state is None and not self._halted:
                if self._entries.qsize() >= self._depth or self._feed.pulled >= self._limit:
                    break
                self._pull_here()
            return entry.copy.take()
        finally:
            del entry

    def _head_start(self, now: float) -> float:
        """The GPU may be idle until the step's first launch, which the reader would hold up."""
        delivered_at = self._delivered_at
        if delivered_at is None or self._entries.empty():
            return 0.0
        return min((now - delivered_at) / 8, _LONGEST_HEAD_START)

    def _pass(self, entry: Entry, head_start: float) -> None:
        self._head = None
        self.snapshot = entry.snapshot or self.snapshot
        if self._reader is not None:
            self._reader.permit(head_start)

    def _count(self, entry: Entry, began: float) -> None:
        assert entry.copy is not None
        stats = self._stats
        packed, large, own_to, size, background_seconds = entry.copy.report()
        stats.batches += 1
        stats.worker_batches += entry.from_worker
        stats.bytes += size
        stats.packed_tensors += packed
        stats.large_tensors += large
        stats.own_to_leaves += own_to
        stats.source_seconds += entry.source_seconds
        stats.staging_seconds += entry.start_seconds + background_seconds
        if (delivered_at := self._delivered_at) is not None:
            stats.consumer_seconds += began - delivered_at
        now = self._delivered_at = perf_counter()
        stats.wait_seconds += now - began


@atexit.register
def _close_all() -> None:
    """A reader that is inside C++ when the interpreter ends would abort the process."""
    for epoch in list(_EPOCHS):
        epoch.close()
