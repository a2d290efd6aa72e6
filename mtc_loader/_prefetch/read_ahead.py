"""One pass over a source, as a state machine."""

import atexit
import enum
import multiprocessing.util  # noqa: F401  Its exit handler ends workers, so it must follow ours.
import warnings
import weakref
from collections.abc import Callable, Iterator
from inspect import GEN_CLOSED, getgeneratorstate
from types import GeneratorType
from typing import Any

from . import restarts
from .adapters import ADAPTERS
from .feed import Feed
from .history import Snapshot
from .readers import CallerReader, MeasuringReader, Reader, ThreadReader
from .thread_state import ThreadState


class State(enum.Enum):
    NEW = "A loop has begun, and has not asked for a batch."
    READING = "The source is read ahead."
    PAUSED = "The source is left alone, and what was read ahead is kept."
    EXHAUSTED = "The source has ended, and every batch has been delivered."
    CLOSED = "What was read ahead has been dropped."


class Event(enum.Enum):
    ASK = "The consumer calls next()."
    PAUSE = "The consumer leaves, or someone else needs the source."
    RENEW = "Another loop begins on this pass, or the source has been moved."
    END = "The consumer finds the mailbox empty, and the source has ended."
    CLOSE = "The pass is given up."


# An event that is not listed for a state does nothing there.
TRANSITIONS = {
    (State.NEW, Event.ASK): State.READING,
    (State.NEW, Event.PAUSE): State.NEW,
    (State.NEW, Event.RENEW): State.NEW,
    (State.NEW, Event.CLOSE): State.CLOSED,
    (State.READING, Event.PAUSE): State.PAUSED,
    (State.READING, Event.END): State.EXHAUSTED,
    (State.READING, Event.CLOSE): State.CLOSED,
    (State.PAUSED, Event.ASK): State.READING,
    (State.PAUSED, Event.RENEW): State.NEW,
    (State.PAUSED, Event.CLOSE): State.CLOSED,
}

_ENDED_EARLY = (
    "This loop's iterator had been read to its end before the source was moved, so the loop ends "
    "here. Begin a new loop, or pass continues=True if iter(source) keeps the source's position."
)
_MOVED = (
    "A loop was read on demand, because its source was moved in the middle of it, and the next "
    "loop would have lost what was read ahead. Move the source before you call iter()."
)

# Unlike a WeakSet, this can be copied while another thread adds to it.
_ALL: "set[weakref.ref[ReadAhead]]" = set()


class ReadAhead:
    """The mailbox owns the batches in flight, and holds the rule for how many there may be."""

    def __init__(
        self, feed: Feed, thread_state: ThreadState | None, count_limit: Callable[[], float]
    ) -> None:
        """Without a `thread_state`, the consumer's own thread reads the source.

        `count_limit` says, at a loop's first batch, how many the consumer will take. Past those the
        source is read on demand alone.
        """
        self.state = State.NEW
        self.feed = feed
        #: The consumer's iterator, while there is one.
        self.outlet: Callable[[], Iterator[Any] | None] = lambda: None
        #: The source has been moved for its next pass, so nobody will miss this one's batches.
        self.is_superseded = False
        self._was_moved = False
        self._count_limit = count_limit
        # If the iterator ends after just so many deliveries, the plain one would have had more.
        self._restarts_at: int | None = None
        threaded = MeasuringReader if feed.source.suits_any_thread else ThreadReader
        self._reader: Reader = (
            CallerReader(feed) if thread_state is None else threaded(feed, thread_state)
        )
        _ALL.add(weakref.ref(self, _ALL.discard))

    @property
    def is_over(self) -> bool:
        return self.state in (State.EXHAUSTED, State.CLOSED)

    @property
    def holds_batches(self) -> bool:
        """Counts the one that a thread which was left behind is about to get."""
        feed = self.feed
        return not self.is_superseded and (feed.mailbox.size > 0 or feed.unposted or feed.in_source)

    @property
    def can_go_on(self) -> bool:
        """Many a source applies a move only when `iter()` is called."""
        source = self.feed.source
        return source.continues and (not self._was_moved or restarts.goes_on(source.iterable))

    @property
    def snapshot(self) -> Snapshot | None:
        """None while the source's own state is the right one."""
        return None if self.state is State.EXHAUSTED else self.feed.history.as_delivered()

    def advance(self) -> None:
        """The mailbox calls this from `next()`, unless a thread is filling it."""
        feed, mailbox = self.feed, self.feed.mailbox
        if self.state is not State.READING and not self.is_over:
            # These steps come before the transition, so that they are repeated after an interrupt.
            if self.state is State.NEW:
                mailbox.set_limit(self._limit())
                feed.history.record_start()
            for draws in feed.draws:
                draws.redo()
            self._on(Event.ASK)
        if feed.ended and mailbox.size == 0 and self._restarts_at == mailbox.delivered:
            self._restart()
        if feed.ended and mailbox.size == 0 and self._on(Event.END):
            feed.draws = []  # The end has been delivered too, so nothing was drawn in vain.
            self._let_go()
        if self.is_over:
            raise StopIteration
        self._reader.fill()

    def pause(self) -> None:
        if self._on(Event.PAUSE):
            self._stop()

    def go_on(self, thread_state: ThreadState | None) -> None:
        """Begins another loop where the last one stopped. If that was the end, it begins anew."""
        self._renew(thread_state)
        if not restarts.goes_on(self.feed.source.iterable):
            self._restarts_at = self.feed.mailbox.delivered

    def begin_again(self, thread_state: ThreadState | None) -> None:
        """`iter(source)` has rewound this pass's iterator, and has handed it out again."""
        self._renew(thread_state)
        self._rewind()
        self.feed.history.is_current = True
        self.is_superseded = self._was_moved = False

    def follow_move(self, method: str) -> None:
        """A method such as `load_state_dict()` has moved the source."""
        feed, source = self.feed, self.feed.source
        self._was_moved = True
        if any(adapter.moves_only_next_pass(source.iterable, method) for adapter in ADAPTERS):
            self.is_superseded = True
            if source.is_loader:
                self.retire()
        elif self.is_over:
            feed.history.forget()
        elif source.has_workers:  # They have been given these batches, and the next ones too.
            self.is_superseded = True
            feed.history.forget()
            if feed.mailbox.size > 0:
                feed.history.record(feed.mailbox.delivered)
        else:
            # Without us, the iterator would not have met its end or a fatal error yet.
            iterator, delivered = feed.iterator, feed.mailbox.delivered
            died = isinstance(iterator, GeneratorType) and getgeneratorstate(iterator) == GEN_CLOSED
            ran_out = feed.ended or died or self._restarts_at == delivered
            self._on(Event.RENEW)
            self._rewind()
            if ran_out and iterator is not source.iterable:
                self._restarts_at = delivered

    def retire(self) -> None:
        """The source's state describes another pass from now on."""
        self.feed.history.is_current = False
        self.feed.history.forget()

    def close(self) -> bool:
        """Returns whether it has dropped a batch."""
        return self._on(Event.CLOSE) and self._let_go()

    def _on(self, event: Event) -> bool:
        """In a forked child nothing happens, as the thread and the copies are the parent's."""
        state = TRANSITIONS.get((self.state, event))
        if state is None or self.feed.mailbox.inherited:
            return False
        self.state = state
        return True

    def _limit(self) -> float:
        source = self.feed.source
        if source.continues and not self.can_go_on:
            source.plain_routes[_MOVED] = None
            return 0
        return 0 if self.feed.on_demand else self._count_limit()

    def _renew(self, thread_state: ThreadState | None) -> None:
        self._on(Event.RENEW)
        if isinstance(self._reader, ThreadReader) and thread_state is not None:
            self._reader.state = thread_state

    def _rewind(self) -> None:
        self.feed.forget()
        self.feed.history.forget()
        self.feed.ended, self._restarts_at = False, None

    def _restart(self) -> None:
        feed = self.feed
        if not feed.source.continues:
            warnings.warn(_ENDED_EARLY, stacklevel=3)
        elif self.state is State.READING:
            feed.forget()
            feed.attach(feed.source.start())
            feed.mailbox.set_limit(self._limit())
        self._restarts_at = None

    def _stop(self) -> None:
        self._reader.stop()
        self.feed.mailbox.forget_last_delivery()
        if self.feed.draws and not self.feed.source.keeps_its_order:
            for draws in self.feed.draws:
                draws.undo(self.feed.mailbox.delivered)

    def _let_go(self) -> bool:
        self.feed.closed = True
        self._stop()
        dropped = self.holds_batches
        self.feed.release()
        return dropped


def _all_passes() -> list[ReadAhead]:
    return [each for reference in _ALL.copy() if (each := reference()) is not None]


def passes_over(iterable: object) -> list[ReadAhead]:
    """Those of every prefetcher."""
    return [each for each in _all_passes() if each.feed.source.iterable is iterable]


_KEPT_AT_EXIT: list[object] = []


@atexit.register
def _close_all() -> None:
    """A reader that is inside C++ when the interpreter ends would abort the process."""
    for each in _all_passes():
        _KEPT_AT_EXIT.append(each.feed.iterator if each.feed.gate else None)  # See dispose().
        each.close()
