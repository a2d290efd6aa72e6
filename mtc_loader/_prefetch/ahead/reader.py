"""The thread that reads a source ahead."""

import contextlib
import threading
import weakref
from time import monotonic

from ..._extension import _C
from ..source import Source
from . import forks
from .disposal import MAX_WAIT_SECONDS
from .thread_state import ThreadState

_NOTE = (
    "mtc_loader read this source on a thread of its own. If the source must run on the thread that "
    "iterates, pass background=False."
)


class Reader:
    """Starts and stops the thread of one pass.

    The thread holds the queue only while it pulls, so the garbage collector can free a loop whose
    source refers back to it.
    """

    def __init__(self, queue: _C.BatchQueue, source: Source) -> None:
        self._queue = weakref.ref(queue)
        self._wakeup = queue.readers_wakeup
        self._source = weakref.ref(source)
        self._device = source.device
        self._state = ThreadState(source.device)
        self._threads: list[threading.Thread] = []
        # Held by the one thread that reads. After an interrupt, `start` may have started two.
        self._busy = threading.Lock()

    def take_thread_state(self) -> None:
        """Gives the calling thread's settings to the readers that start from now on."""
        self._state = ThreadState(self._device)

    def start(self) -> None:
        # A thread that is just leaving pauses the queue, and the consumer then calls again.
        if not self._busy.locked():
            thread = threading.Thread(target=self._run, name="mtc_loader reader", daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def stop(self, queue: _C.BatchQueue) -> None:
        """Ends the thread, or leaves it behind if it stays blocked in the source's code."""
        queue.pause()
        deadline = monotonic() + MAX_WAIT_SECONDS
        # The garbage collector can run on the reader's own thread.
        for thread in set(self._threads) - {threading.current_thread()}:
            while thread.is_alive() and not queue.is_read_by_thread:
                if queue.is_in_source and monotonic() > deadline:
                    return
                thread.join(0.02)

    def _run(self) -> None:
        if not self._busy.acquire(blocking=False):
            return
        try:
            with forks.reading(self._queue) as pulls:
                self._state.run(lambda: self._read(pulls))
        except BaseException as error:
            if (queue := self._queue()) is not None:
                queue.fail(error)
        finally:
            self._busy.release()
            if (queue := self._queue()) is not None:
                queue.pause()

    def _read(self, pulls: forks.Pulls) -> None:
        while self._fill(pulls):
            self._wakeup.wait()

    def _fill(self, pulls: forks.Pulls) -> bool:
        """Pulls until the queue is full, and returns whether the thread should stay."""
        if (queue := self._queue()) is None or (source := self._source()) is None:
            return False
        while queue.is_read_by_thread and queue.may_pull():
            with pulls.lock:
                pulls.began, pulls.iterable = monotonic(), source.iterable
                queue.pull(_add_note)
                pulls.iterable = None
        return queue.is_read_by_thread and not queue.has_ended


def _add_note(error: BaseException) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # Some errors are frozen.
        notes = getattr(error, "__notes__", [])
        if _NOTE not in notes:
            error.__notes__ = [*notes, _NOTE]
