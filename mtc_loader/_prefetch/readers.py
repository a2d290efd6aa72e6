"""The ways to fill a mailbox: on the consumer's thread, on one of ours, or by what is quicker."""

import contextlib
import math
import threading
from time import monotonic
from typing import Protocol

from .._extension import _C
from . import forks
from .disposal import PATIENCE
from .feed import Feed
from .thread_state import ThreadState

_NOTE = (
    "mtc_loader read this source on a thread of its own. If the source must run on the thread that "
    "iterates, pass background=False."
)

# About what a thread costs a step that is bound by its launches, for each batch.
_WAKING_SECONDS = 300e-6
# The thread takes over once slow rounds of pulls outnumber quick ones by so many.
_FIRST_LEAD, _MOST_LEAD = 6, 16


class Reader(Protocol):
    def fill(self) -> None:
        """Posts entries, or has a thread do so. The consumer calls it, from `next()`."""

    def stop(self) -> None:
        """Afterwards none of our code runs, but a thread may be left behind in the source."""


class CallerReader:
    def __init__(self, feed: Feed, longest_pull: float = math.inf) -> None:
        """Rounds of light pulls that are quicker than that, in seconds, need no `fill`."""
        self._feed = feed
        self._longest_pull = longest_pull

    def fill(self) -> None:
        feed = self._feed
        while not feed.is_dry and feed.mailbox.may_pull() and (entry := feed.pull()):
            feed.post(entry)
        if feed.is_light:
            feed.mailbox.coast(feed.tap(self._longest_pull))

    def stop(self) -> None:
        self._feed.mailbox.halt()


class ThreadReader:
    def __init__(self, feed: Feed, state: ThreadState) -> None:
        self.state = state
        self._feed = feed
        self._threads: list[threading.Thread] = []
        # Held by the one thread that reads. After an interrupt, `fill` may have started two.
        self._busy = threading.Lock()

    def fill(self) -> None:
        if self._feed.is_dry:
            return
        self._feed.mailbox.stream()
        # A thread that is just leaving halts the mailbox, and the consumer then calls again.
        if not self._busy.locked():
            thread = threading.Thread(target=self._run, name="mtc_loader reader", daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def stop(self) -> None:
        feed = self._feed
        feed.mailbox.halt()
        deadline = monotonic() + PATIENCE
        # The garbage collector can run on the reader's own thread.
        for thread in set(self._threads) - {threading.current_thread()}:
            while thread.is_alive() and not feed.mailbox.streaming:
                if feed.in_source and monotonic() > deadline:
                    return
                thread.join(0.02)

    def _run(self) -> None:
        if not self._busy.acquire(blocking=False):
            return
        try:
            with forks.reading(self._feed) as pulls:
                self.state.run(lambda: self._read(pulls))
        except BaseException as error:  # SystemExit from the source, for one.
            entry = _C.Entry()
            entry.error = error
            self._post(entry)
        finally:
            self._busy.release()
            self._feed.mailbox.halt()

    def _read(self, pulls: forks.Pulls) -> None:
        feed = self._feed
        while not feed.is_dry and feed.mailbox.await_turn():
            with pulls.lock:
                pulls.began = monotonic()
                entry = feed.pull()
            if entry is not None:
                self._post(entry)
            del entry

    def _post(self, entry: _C.Entry) -> None:
        if entry.copy is not None:
            entry.copy.prepare()
        elif entry.batch is None:  # It is the source's error, and not the copy's.
            _add_note(entry.error)
        if self._feed.closed:
            entry.drop_error()
        else:
            self._feed.post(entry)


class MeasuringReader(ThreadReader):
    """Reads on the consumer's thread for as long as that costs less than waking ours would.

    It is for a source that runs no code of its own, and so cannot tell the threads apart.
    """

    def __init__(self, feed: Feed, state: ThreadState) -> None:
        super().__init__(feed, state)
        self._inline = CallerReader(feed, _WAKING_SECONDS)
        self._totals = feed.mailbox.totals
        self._seen = self._totals.batches, self._totals.wait_seconds
        self._lead = _FIRST_LEAD

    def fill(self) -> None:
        if self._lead > 0:
            batches, waited = self._seen
            self._seen = self._totals.batches, self._totals.wait_seconds
            was_quick = self._seen[1] - waited <= (self._seen[0] - batches) * _WAKING_SECONDS
            self._lead = min(self._lead + 1, _MOST_LEAD) if was_quick else self._lead - 1
            if self._lead > 0 and self.state.is_like_this_threads():
                self._inline.fill()
                return
            self._lead = 0
        super().fill()


def _add_note(error: BaseException | None) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # Some errors are frozen.
        notes = getattr(error, "__notes__", [])
        if _NOTE not in notes:
            error.__notes__ = [*notes, _NOTE]  # type: ignore[union-attr]
