"""Keeps a fork apart from work on the other side of a prefetcher.

A child inherits every lock as it is, and a worker begins by seeding its random generators. Without
a prefetcher, the source and the training step take turns, so neither holds a lock while the other
forks. These hooks restore that, but wait no longer than MAX_WAIT_SECONDS. The locks of the global
generators are safe even then.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy.random.mtrand import get_bit_generator

from ..._extension import _C
from .disposal import MAX_WAIT_SECONDS

_LONGEST_NUMPY_CALL = 60.0


@dataclass(eq=False)
class Pulls:
    """What one reader's thread is doing."""

    queue: "weakref.ref[_C.BatchQueue]"
    thread: threading.Thread = field(default_factory=threading.current_thread)
    #: The thread holds this lock during a pull.
    lock: Any = field(default_factory=threading.Lock)
    began: float = 0.0
    #: The user's source, during a pull.
    iterable: object = None

    def is_wanted(self) -> bool:
        """Whether the queue still wants this thread, and has not told it to leave."""
        return (queue := self.queue()) is not None and queue.is_read_by_thread

    def is_awaited(self) -> bool:
        return (queue := self.queue()) is not None and queue.is_starved


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks: list[Any] = []


_RUNNING: set[Pulls] = set()
_held = _Held()


@contextlib.contextmanager
def reading(queue: "weakref.ref[_C.BatchQueue]") -> Iterator[Pulls]:
    pulls = Pulls(queue)
    _RUNNING.add(pulls)
    try:
        yield pulls
    finally:
        _RUNNING.discard(pulls)


def join_readers_of(iterable: object, seconds: float = math.inf) -> bool:
    """Waits for the threads that were left behind in this source. Returns whether they ended."""
    deadline = time.monotonic() + seconds
    for pulls in _RUNNING.copy():
        if pulls.iterable is iterable and not _is_mine(pulls):
            while pulls in _RUNNING and not pulls.is_wanted():
                if time.monotonic() > deadline:
                    return False
                pulls.thread.join(0.1)
    return True


def _is_mine(pulls: Pulls) -> bool:
    return pulls.thread is threading.current_thread()


def _before_fork() -> None:
    running = _RUNNING.copy()
    for own in filter(_is_mine, running):
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while own.is_wanted() and not own.is_awaited() and time.monotonic() < deadline:
            time.sleep(0.001)
    for other in running:
        if not _is_mine(other):
            _hold(other.lock, other.began + MAX_WAIT_SECONDS - time.monotonic())
    if running:
        _hold(get_bit_generator().lock, _LONGEST_NUMPY_CALL)


def _hold(lock: Any, seconds: float) -> None:
    if lock.acquire(timeout=max(seconds, 0)):
        _held.locks.append(lock)


def _after_fork() -> None:
    while _held.locks:
        _held.locks.pop().release()


def _in_child() -> None:
    _after_fork()
    if _RUNNING:
        _C.unlock_default_generator()
        _RUNNING.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
